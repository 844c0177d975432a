"""Pools of built-in workers on this machine."""

import asyncio
import secrets
from collections.abc import Mapping, Sequence

from pdrouter import net
from pdrouter.config.settings import Limits, PoolSettings, Settings, WorkerEntry
from pdrouter.host.cores import Share, shares_of_this_machine
from pdrouter.host.facts import spans
from pdrouter.local.supervisor import LocalWorker

# In Offline, a prefilled request can wait this long for its turn to decode.
LEASE_SECONDS = 3600.0
LIMITS = Limits(first_token_seconds=1800, between_tokens_seconds=600, probe_timeout_seconds=30)


class LocalPools:
    """Every worker stays up from the first arm to the last. Any of them can take any role."""

    def __init__(self, flags_by_pool: Mapping[str, Sequence[str]], size: int, pinned: bool) -> None:
        """Pinned workers run a model, on cores of their own. The others are emulated."""
        count = len(flags_by_pool) * size
        shares = iter(shares_of_this_machine(count) if pinned else [Share((), 1)] * count)
        ports = iter(net.free_ports(2 * count))
        self.facts: dict[str, str] = {}
        self.second_processes: frozenset[str] = frozenset()
        self.shares_cores = False
        self._workers: list[LocalWorker] = []
        pools, key = [], secrets.token_hex(16)  # Any user of this machine can reach loopback.
        for name, flags in flags_by_pool.items():
            own = [next(shares) for _ in range(size)]
            cores = [core for share in own for core in share.cores]
            doubled = pinned and size == 1
            workers = [
                LocalWorker(
                    f"{name}-{index}",
                    next(ports),
                    [f"--lease-seconds={LEASE_SECONDS}", *flags],
                    share,
                    key,
                )
                for index, share in enumerate(own * 2 if doubled else own)
            ]
            if doubled:
                self.second_processes |= {workers[1].url}
            self.shares_cores |= pinned and not cores
            self._workers += workers
            entries = [WorkerEntry(worker.url, worker.name) for worker in workers]
            pools.append(
                PoolSettings(name, list(entries), lease_seconds=LEASE_SECONDS, api_key=key)
            )
            where = f"pinned to cores {spans(cores)}" if cores else "not pinned"
            self.facts[f"pool {name}"] = f"{size} x built-in worker, {where}, {' '.join(flags)}"
        self.settings = Settings(pools=pools, limits=LIMITS)

    async def start(self) -> None:
        tasks = [asyncio.create_task(worker.start()) for worker in self._workers]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def stop(self) -> None:
        await asyncio.gather(*(worker.stop() for worker in self._workers))
