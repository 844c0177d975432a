"""Divides this machine's cores among workers."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pdrouter.host import numa

CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


class Share(NamedTuple):
    cores: tuple[int, ...]  # Empty to leave the process unpinned.
    threads: int


def shares_of_this_machine(workers: int) -> list[Share]:
    if not hasattr(os, "sched_getaffinity"):
        return unpinned(os.cpu_count() or 1, workers)
    cores = sorted(os.sched_getaffinity(0))
    quota = _container_quota()
    if quota < len(cores):
        return unpinned(int(quota), workers)
    return divide(cores, workers, numa.read_nodes())


def divide(cores: Sequence[int], workers: int, nodes: numa.Nodes) -> list[Share]:
    if workers > len(cores):  # Pinning would leave a core idle while two workers share another.
        return unpinned(len(cores), workers)
    return [Share(share, len(share)) for share in numa.divide(cores, workers, nodes)]


def unpinned(cores: int, workers: int) -> list[Share]:
    return [Share((), max(1, cores // workers))] * workers


def _container_quota() -> float:
    try:
        allowed, period = CPU_QUOTA.read_text().split()
        return int(allowed) / int(period)
    except (OSError, ValueError):  # No such file, or "max".
        return math.inf
