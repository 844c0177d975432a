"""The set-up that a result records: versions, and the machine that ran the command."""

import contextlib
import os
import platform
import re
import time
from collections import Counter
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from itertools import groupby
from pathlib import Path

from pdrouter.doctor.host import read_host
from pdrouter.host import numa
from pdrouter.measure.results.schema import SetupRecord

PACKAGES = ("pdrouter", "mlcommons-loadgen", "torch", "transformers", "nixl-cu12", "ucxx-cu12")
UNKNOWN = "not shown by this system"
COPY_BYTES = 128 << 20  # Twice this is more than most last-level caches hold.
CPUS = "sys/devices/system/cpu"


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def record_setup(fleet: Mapping[str, str] | None = None, *, host: bool = True) -> SetupRecord:
    """Call it before the load: it copies memory for a moment. A simulation needs no `host`."""
    versions = {"python": platform.python_version()}
    for package in PACKAGES if host else PACKAGES[:1]:
        with contextlib.suppress(PackageNotFoundError):
            versions[package] = version(package)
    facts = host_facts() | {"memory bandwidth": _copy_speed()} if host else {}
    return SetupRecord(versions, facts, dict(fleet or {}))


def host_facts(root: Path = Path("/")) -> dict[str, str]:
    host = read_host(root)
    nodes = [f"node {node}: cores {spans(cores)}" for node, cores in host.nodes.items()]
    devices = [f"GPU {gpu.address}{_on(gpu.node)}" for gpu in host.gpus]
    devices += [f"RDMA {port.name}, {port.rate}{_on(port.node)}" for port in host.ports]
    used = [node for node, cores in host.nodes.items() if cores & host.cores]
    memory_kib = _field(root / "proc/meminfo", "MemTotal").removesuffix(" kB")
    return {
        "system": f"{platform.system()} {platform.release()}, {platform.machine()}",
        "processor": f"{_field(root / 'proc/cpuinfo', 'model name') or 'unnamed'}, "
        f"{os.cpu_count()} cores",
        "memory": f"{int(memory_kib) / 2**20:.1f} GiB" if memory_kib.isdecimal() else UNKNOWN,
        "topology": "; ".join(nodes + devices) or UNKNOWN,
        "NUMA placement": (
            f"cores {spans(host.cores)}" + (f", on node {spans(used)}" if used else "")
            if host.cores
            else UNKNOWN
        ),
        "reserved cores": _reserved(root, host.cores),
        "idle-state policy": _idle_policy(root),
    }


def spans(numbers: Collection[int]) -> str:
    """In the kernel's notation, such as `0-3,8`."""
    runs = groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0])
    groups = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{g[0]}-{g[-1]}" if len(g) > 1 else str(g[0]) for g in groups)


def _on(node: int | None) -> str:
    return "" if node is None else f" on node {node}"


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _field(path: Path, name: str) -> str:
    found = re.search(rf"^{name}\s*:\s*(.*)", _read(path), re.MULTILINE)
    return found[1] if found else ""


def _reserved(root: Path, allowed: frozenset[int]) -> str:
    isolated = _read(root / CPUS / "isolated")
    barred = numa.parse_cores(_read(root / CPUS / "online")) - allowed if allowed else ()
    parts = [f"{isolated} isolated by the kernel"] if isolated else []
    parts += [f"{spans(barred)} closed to this process"] if barred else []
    return "; ".join(parts) or "none"


def _idle_policy(root: Path) -> str:
    cpus = root / CPUS
    driver = _read(cpus / "cpuidle/current_driver")
    governor = _read(cpus / "cpuidle/current_governor_ro") or _read(
        cpus / "cpuidle/current_governor"
    )
    states = sorted(cpus.glob("cpu0/cpuidle/state[0-9]*"))
    enabled = [_read(state / "name") for state in states if _read(state / "disable") != "1"]
    speeds = Counter(map(_read, cpus.glob("cpu[0-9]*/cpufreq/scaling_governor")))
    parts = {
        "driver": driver,
        "governor": governor,
        "states enabled": (", ".join(enabled) or "none") if states else "",
        "frequency governor": ", ".join(sorted(speeds)),
    }
    return "; ".join(f"{name} {value}" for name, value in parts.items() if value) or UNKNOWN


def _copy_speed() -> str:
    source, target = memoryview(b"x" * COPY_BYTES), memoryview(bytearray(COPY_BYTES))
    times = []
    for _ in range(3):  # The first also maps the pages.
        start = time.perf_counter()
        target[:] = source
        times.append(time.perf_counter() - start)
    return f"{COPY_BYTES / min(times) / 1e9:.1f} GB/s copied by one core"
