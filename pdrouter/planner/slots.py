"""Which host, GPUs and ports each worker takes."""

from collections import Counter
from dataclasses import dataclass

from pdrouter.net import authority
from pdrouter.planner.arrangement import Arrangement, Group

FIRST_HTTP_PORT = 8100
FIRST_SIDE_CHANNEL_PORT = 5600
FIRST_BOOTSTRAP_PORT = 8998


@dataclass(frozen=True)
class Seat:
    group: Group
    host: str
    first_gpu: int  # On its host. Each port is offset by it, so no two workers share one.

    @property
    def gpus(self) -> range:
        return range(self.first_gpu, self.first_gpu + self.group.width)

    @property
    def port(self) -> int:
        return FIRST_HTTP_PORT + self.first_gpu

    @property
    def side_channel_port(self) -> int:
        return FIRST_SIDE_CHANNEL_PORT + self.first_gpu

    @property
    def bootstrap_port(self) -> int:
        return FIRST_BOOTSTRAP_PORT + self.first_gpu

    @property
    def url(self) -> str:
        return f"http://{authority(self.host, self.port)}"


def seats_of(arrangement: Arrangement) -> list[Seat]:
    """Wide workers are seated first, so that none lies across two hosts."""
    used: Counter[str] = Counter()
    seats = []
    for group in sorted(arrangement.groups, key=lambda group: -group.width):
        stock = group.stock
        for _ in range(group.workers):
            index, first_gpu = divmod(used[stock.name], stock.per_host)
            host = stock.hosts[index] if stock.hosts else f"{stock.name}-host-{index}"
            seats.append(Seat(group, host, first_gpu))
            used[stock.name] += group.width
    return seats
