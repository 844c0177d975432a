"""Runs the benchmarks and words their figures."""

import asyncio
import os
import platform
import re
from pathlib import Path
from typing import Any

from kvtransfer.bench.conversion import measure_conversions
from kvtransfer.bench.links import measure_links
from kvtransfer.bench.workload import Workload
from kvtransfer.transports.lanes import has_rdma_device


def hardware() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    rdma = "an RDMA device" if has_rdma_device() else "no RDMA device"
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores of {found[1] if found else platform.machine()}, {rdma}"


def measure(transport: str, mib: int, block_kib: int, repeats: int) -> dict[str, Any]:
    workload = Workload(mib, block_kib)
    return {
        "version": 1,
        "kind": "measured",
        "hardware": hardware(),
        "load_average": os.getloadavg()[0],
        "bytes": workload.size,
        "block_bytes": workload.format.block_bytes,
        "repeats": repeats,
        "links": asyncio.run(measure_links(workload, transport, repeats)),
        "conversions": measure_conversions(mib, repeats),
    }


def as_text(report: dict[str, Any]) -> str:
    lines = [
        f"Measured on {report['hardware']}; load average {report['load_average']:.1f}.",
        f"Medians. {report['bytes'] / 2**20:.0f} MiB of host memory between two processes, in "
        f"scattered blocks of {report['block_bytes'] // 1024} KiB.",
        "",
    ]
    for link in report["links"]:
        lines.append(_row(f"{link['transport']}, lane {link['lane']}", link))
        lines.append(
            f"  a pull of one block takes {link['one_block_seconds'] * 1e3:.2f} ms, "
            f"{link['one_block_added_seconds'] * 1e3:.2f} ms more than the baseline"
        )
        lines.append(
            f"  first pull {link['first_pull_seconds'] * 1e3:.0f} ms; the reader's peak memory "
            f"grew by {link['peak_memory_growth_bytes'] / 2**20:.1f} MiB"
        )
    lines.append("")
    lines += [_row(case["conversion"], case) for case in report["conversions"]]
    return "\n".join(lines)


def _row(name: str, row: dict[str, Any]) -> str:
    return (
        f"{name:<34}{row['gb_per_s']:6.2f} GB/s {row['share_of_baseline']:5.0%} of "
        f"{row['baseline']} ({row['baseline_gb_per_s']:.2f} GB/s)"
    )
