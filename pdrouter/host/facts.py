"""This machine in words, for the record of a measurement, and how busy it is."""

import os
import platform
import re
import time
from collections import Counter
from collections.abc import Collection
from itertools import groupby
from pathlib import Path

from pdrouter.host import numa
from pdrouter.host.devices import read_gpus, read_rdma_ports, text_of

ROOT = Path("/")
UNKNOWN = "not shown by this system"
COPY_BYTES = 128 << 20  # Twice this is more than most last-level caches hold.
CPUS = "sys/devices/system/cpu"


def host_facts(root: Path = ROOT) -> dict[str, str]:
    nodes = numa.read_nodes(root / "sys")
    allowed = frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ())
    parts = [f"node {node}: cores {spans(cores)}" for node, cores in nodes.items()]
    parts += [f"GPU {gpu.address}{_on(gpu.node)}" for gpu in read_gpus(root)]
    parts += [f"RDMA {port.name}, {port.rate}{_on(port.node)}" for port in read_rdma_ports(root)]
    used = [node for node, cores in nodes.items() if cores & allowed]
    memory_kib = _field(root / "proc/meminfo", "MemTotal").removesuffix(" kB")
    return {
        "system": f"{platform.system()} {platform.release()}, {platform.machine()}",
        "processor": f"{processor_name(root)}, {os.cpu_count()} cores",
        "memory": f"{int(memory_kib) / 2**20:.1f} GiB" if memory_kib.isdecimal() else UNKNOWN,
        "topology": "; ".join(parts) or UNKNOWN,
        "NUMA placement": (
            f"cores {spans(allowed)}" + (f", on node {spans(used)}" if used else "")
            if allowed
            else UNKNOWN
        ),
        "reserved cores": _reserved(root, allowed),
        "idle-state policy": _idle_policy(root),
    }


def processor_name(root: Path = ROOT) -> str:
    return _field(root / "proc/cpuinfo", "model name") or "unnamed"


def processor_ticks(root: Path = ROOT) -> tuple[int, int]:
    """Idle and all, or zeros where the system does not say."""
    ticks = [int(word) for word in text_of(root / "proc/stat").partition("\n")[0].split()[1:9]]
    return sum(ticks[3:5]), sum(ticks)


def spans(numbers: Collection[int]) -> str:
    """In the kernel's notation, such as `0-3,8`."""
    runs = groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0])
    groups = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{g[0]}-{g[-1]}" if len(g) > 1 else str(g[0]) for g in groups)


def _on(node: int | None) -> str:
    return "" if node is None else f" on node {node}"


def _field(path: Path, name: str) -> str:
    found = re.search(rf"^{name}\s*:\s*(.*)", text_of(path), re.MULTILINE)
    return found[1] if found else ""


def _reserved(root: Path, allowed: frozenset[int]) -> str:
    isolated = text_of(root / CPUS / "isolated")
    barred = numa.parse_cores(text_of(root / CPUS / "online")) - allowed if allowed else ()
    parts = [f"{isolated} isolated by the kernel"] if isolated else []
    parts += [f"{spans(barred)} closed to this process"] if barred else []
    return "; ".join(parts) or "none"


def _idle_policy(root: Path) -> str:
    cpus = root / CPUS
    driver = text_of(cpus / "cpuidle/current_driver")
    governor = text_of(cpus / "cpuidle/current_governor_ro") or text_of(
        cpus / "cpuidle/current_governor"
    )
    states = sorted(cpus.glob("cpu0/cpuidle/state[0-9]*"))
    enabled = [text_of(state / "name") for state in states if text_of(state / "disable") != "1"]
    speeds = Counter(map(text_of, cpus.glob("cpu[0-9]*/cpufreq/scaling_governor")))
    parts = {
        "driver": driver,
        "governor": governor,
        "states enabled": (", ".join(enabled) or "none") if states else "",
        "frequency governor": ", ".join(sorted(speeds)),
    }
    return "; ".join(f"{name} {value}" for name, value in parts.items() if value) or UNKNOWN


def copy_speed() -> str:
    source, target = memoryview(b"x" * COPY_BYTES), memoryview(bytearray(COPY_BYTES))
    times = []
    for _ in range(3):  # The first also maps the pages.
        start = time.perf_counter()
        target[:] = source
        times.append(time.perf_counter() - start)
    return f"{COPY_BYTES / min(times) / 1e9:.1f} GB/s copied by one core"
