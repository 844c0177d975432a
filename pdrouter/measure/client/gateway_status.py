"""What a pdrouter gateway's status tells a load generator. It is read as any client would."""

import msgspec
from msgspec import Struct

PATH = "/admin/status"
MAX_BYTES = 16 << 20


class _Worker(Struct):
    pass


class _Pool(Struct):
    name: str
    roles: list[str]
    workers: list[_Worker]


class _Pairs(Struct):
    verdicts: dict[str, int]


class GatewayStatus(Struct):
    placement: str
    prefill_policy: str
    decode_policy: str
    pools: list[_Pool]
    pairs: _Pairs

    @property
    def pending_pairs(self) -> int:
        return self.pairs.verdicts.get("pending", 0)

    @property
    def unproven_pairs(self) -> int:
        """Those that routing would split over, had they passed their probe."""
        settled = ("ok", "incompatible")
        return sum(count for name, count in self.pairs.verdicts.items() if name not in settled)

    @property
    def facts(self) -> dict[str, str]:
        pools = (f"{len(p.workers)} x {p.name} {'/'.join(sorted(p.roles))}" for p in self.pools)
        return {
            "placement": self.placement,
            "policy": f"{self.prefill_policy} / {self.decode_policy}",
            "fleet": ", ".join(sorted(pools)),
        }


def read(reply: bytes) -> GatewayStatus | None:
    try:
        return msgspec.json.decode(reply, type=GatewayStatus)
    except (ValueError, RecursionError):
        return None
