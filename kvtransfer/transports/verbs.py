"""What UCX needs of a host before it can use an RDMA device, and does not check well itself."""

import ctypes
import mmap
import os
import re
import resource
from pathlib import Path

from kvtransfer.errors import TransportUnavailable

BUFFER_BYTES_PER_DEVICE = 128 << 20  # UCX's own queues for one agent, with room to spare.
_MAP_LOCKED = 0x2000
_VERBS_TRANSPORTS = re.compile(r"(^|,)\\?(all|ib|rc|ud|dc|srd)")


def require_lockable(pool_bytes: int, loopback: bool) -> None:
    """UCX retries for ever, inside a call that cannot be stopped, if it cannot lock its queues."""
    if not (devices := _devices_for_ucx(loopback)):
        return
    found = re.search(r"VmPin:\s*(\d+) kB", Path("/proc/self/status").read_text())
    needed = (int(found[1]) << 10 if found else 0) + pool_bytes + devices * BUFFER_BYTES_PER_DEVICE
    try:
        # The kernel judges this as it would a registration, capabilities included. No page is used.
        mmap.mmap(-1, needed, mmap.MAP_PRIVATE | _MAP_LOCKED, prot=0).close()
    except (BlockingIOError, PermissionError):
        limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
        raise TransportUnavailable(
            f"RDMA needs to lock {needed >> 10:,} KiB, and `ulimit -l` allows {limit >> 10:,}. "
            "Run `ulimit -l unlimited`, set LimitMEMLOCK=infinity, or add the capability IPC_LOCK"
        ) from None


def why_unusable() -> str | None:
    """Why the libibverbs that UCX has loaded finds none of this host's devices, if so."""
    devices = sorted(path.name for path in Path("/sys/class/infiniband").glob("*"))
    if not devices:
        return None
    if not _device_files():
        return f"this process may not open /dev/infiniband, so it cannot use {devices[0]}"
    maps = Path("/proc/self/maps").read_text(errors="replace")
    module = re.search(r" (/.*/libuct_ib\.so[.\d]*)$", maps, re.MULTILINE)
    if module is None or _finds_a_device(module[1]):
        return None
    return (
        f"UCX's libibverbs has no provider for {devices[0]}. Install the system's "
        "(ibverbs-providers or rdma-core), and for NIXL's wheel set LD_PRELOAD=libibverbs.so.1"
    )


def _finds_a_device(module: str) -> bool:
    """Several copies may be loaded. A preloaded one comes before the module's own."""
    verbs, count = ctypes.CDLL(None), ctypes.c_int()
    if not hasattr(verbs, "ibv_get_device_list"):
        verbs = ctypes.CDLL(module)
    verbs.ibv_get_device_list.restype = ctypes.c_void_p
    if devices := verbs.ibv_get_device_list(ctypes.byref(count)):
        verbs.ibv_free_device_list(ctypes.c_void_p(devices))
    return count.value > 0


def _device_files() -> int:
    files = Path("/dev/infiniband").glob("uverbs*")
    return sum(os.access(file, os.R_OK | os.W_OK) for file in files)


def _devices_for_ucx(loopback: bool) -> int:
    """At most. A device is named with its port, as in mlx5_0:1, and an interface has none."""
    transports = os.environ.get("UCX_TLS", "all")
    if transports.startswith("^"):
        if "ib" in transports[1:].split(","):
            return 0
    elif not _VERBS_TRANSPORTS.search(transports):
        return 0
    names = os.environ.get("UCX_NET_DEVICES", "lo" if loopback else "all")
    present = _device_files()
    return present if names == "all" or "^" in names else min(present, names.count(":"))
