"""NUMA nodes: their cores, a division of cores that respects them, and pinning to one."""

import contextlib
import ctypes
import logging
import os
import platform
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from pathlib import Path

from pdrouter.errors import UsageError

SYSFS = Path("/sys")
MPOL_PREFERRED = 1
# The C library has no wrapper for set_mempolicy, and its number differs by architecture.
SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237, "riscv64": 237, "ppc64le": 261, "s390x": 270}

Nodes = Mapping[int, frozenset[int]]

log = logging.getLogger(__name__)


def read_nodes(sysfs: Path = SYSFS) -> dict[int, frozenset[int]]:
    """The cores of each node that has any. Empty where the system does not tell."""
    nodes = {}
    for path in sysfs.glob("devices/system/node/node[0-9]*/cpulist"):
        with contextlib.suppress(OSError, ValueError):
            if cores := parse_cores(path.read_text()):
                nodes[int(path.parent.name.removeprefix("node"))] = cores
    return dict(sorted(nodes.items()))


def parse_cores(text: str) -> frozenset[int]:
    """From the kernel's notation, such as `0-3,8`."""
    spans = [part.split("-") for part in text.strip().split(",") if part]
    return frozenset(core for span in spans for core in range(int(span[0]), int(span[-1]) + 1))


def node_of(cores: Collection[int], nodes: Nodes) -> int | None:
    """The node that holds all of these cores, if one does."""
    return next((node for node, own in nodes.items() if cores and own.issuperset(cores)), None)


def divide(cores: Collection[int], workers: int, nodes: Nodes) -> list[tuple[int, ...]]:
    """Disjoint shares, each within one node, for at most as many workers as there are cores.

    With fewer workers than nodes, some nodes stay idle: a worker that spans two would read much of
    its model across the link between them.
    """
    if not 0 < workers <= len(cores):
        raise ValueError(f"cannot divide {len(cores)} cores among {workers} workers")
    by_node: dict[int | None, list[int]] = {}
    for core in sorted(cores):
        by_node.setdefault(node_of([core], nodes), []).append(core)
    placed = dict.fromkeys(by_node, 0)
    for _ in range(workers):  # Each joins the node where it would get the most cores.
        placed[max(placed, key=lambda n: (len(by_node[n]) / (placed[n] + 1), -placed[n]))] += 1
    return [share for n, count in placed.items() if count for share in _cut(by_node[n], count)]


def _cut(cores: Sequence[int], parts: int) -> list[tuple[int, ...]]:
    edges = [index * len(cores) // parts for index in range(parts + 1)]
    return [tuple(cores[a:b]) for a, b in pairwise(edges)]


def pin_to_node(node: int, sysfs: Path = SYSFS) -> frozenset[int]:
    """Keep this thread, and those that it starts later, on one node. Returns its cores.

    Call it before the model is loaded. Raises UsageError if this process has no core on that node.
    If the system refuses the pinning itself, that is logged and the process runs on.
    """
    nodes = read_nodes(sysfs)
    if not nodes:
        log.warning("not pinned to NUMA node %d: this system lists no nodes", node)
        return frozenset()
    allowed = os.sched_getaffinity(0)
    cores = nodes.get(node, frozenset()) & allowed
    if not cores:
        usable = ", ".join(str(number) for number, own in nodes.items() if own & allowed)
        raise UsageError(f"this process has no core on NUMA node {node}. Choose from: {usable}.")
    pin_cores(cores)
    prefer_memory_of(node)
    return cores


def pin_cores(cores: Collection[int]) -> None:
    try:
        os.sched_setaffinity(0, cores)
    except OSError as error:
        log.warning("cores are not pinned: the system refused (%s)", error.strerror)


def prefer_memory_of(node: int) -> bool:
    """Whether the system agreed. A full node spills over, where a strict binding would kill."""
    call = SET_MEMPOLICY.get(platform.machine()) if platform.system() == "Linux" else None
    if call is None:
        log.warning("memory is not pinned to NUMA node %d: not supported on this system", node)
        return False
    word_bits = 8 * ctypes.sizeof(ctypes.c_ulong)
    mask = (ctypes.c_ulong * (node // word_bits + 1))()
    mask[-1] = 1 << node % word_bits
    mask_bits = ctypes.c_ulong(len(mask) * word_bits + 1)  # The kernel reads one bit fewer.
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.syscall(ctypes.c_long(call), ctypes.c_long(MPOL_PREFERRED), mask, mask_bits) == 0:
        return True
    log.warning(
        "memory is not pinned to NUMA node %d: set_mempolicy was refused (%s), so it follows the "
        "cores that first touch it. A container may need the capability SYS_NICE",
        node,
        os.strerror(ctypes.get_errno()),
    )
    return False
