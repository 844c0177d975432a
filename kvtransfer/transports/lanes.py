"""Asks UCX which of its transports carries an endpoint's bulk data.

Neither NIXL nor UCXX says, so this calls the UCX that they loaded. `ucp_ep_print_info` lists an
endpoint's lanes, and UCX's in-process object tree (its VFS) lists the endpoints of a named context.
Where either is missing the lane is unknown, never guessed.
"""

import ctypes
import re
from pathlib import Path

from kvtransfer.transports.base import Lane

_KINDS = (
    (r"(rc|dc|ud)(_\w+)?|srd|gga_mlx5", Lane.RDMA),
    (r"(cuda|rocm|ze)_ipc", Lane.DEVICE_IPC),
    (r"cma|knem|xpmem|posix|sysv|self", Lane.SHARED_MEMORY),
    (r"tcp", Lane.TCP),
)
# lane[1]:  4:cma/memory.0 md[4]  -> md[4]/cma/sysdev[255] seg 4294967295 rma_bw#0
_LANE = re.compile(r"lane\[\d+\]: +\d+:(?P<transport>\w+)/.*->(?P<uses>.*)")
_LISTER = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p)


def lane_in(description: str, *, gpu_ends: int) -> Lane:
    """The best-ranked bulk lane that can reach both ends' memory, else the message lane."""
    # These two join only memory of one kind.
    unusable = {Lane.SHARED_MEMORY: gpu_ends != 0, Lane.DEVICE_IPC: gpu_ends != 2}
    ranked: list[tuple[float, Lane]] = []
    for found in _LANE.finditer(description):
        name, uses = found["transport"], found["uses"]
        lane = next((lane for names, lane in _KINDS if re.fullmatch(names, name)), Lane.UNKNOWN)
        bulk = re.search(r"\brma_bw#(\d+)", uses)
        if bulk and not unusable.get(lane) and not name.endswith("_copy"):
            ranked.append((int(bulk[1]), lane))
        elif "am" in uses.split():
            ranked.append((float("inf"), Lane.SHARED_QUEUE if lane is Lane.SHARED_MEMORY else lane))
    return min(ranked)[1] if ranked else Lane.UNKNOWN


def endpoint_lane(ucp: ctypes.CDLL | None, endpoint: int, *, gpu_ends: int) -> Lane:
    """`endpoint` is the address of a live ucp_ep of that copy of UCX, which no thread may close."""
    if ucp is None or not hasattr(ucp, "ucp_ep_print_info"):
        return Lane.UNKNOWN
    return lane_in(_describe(ucp, endpoint), gpu_ends=gpu_ends)


def owner_of(context: str) -> ctypes.CDLL | None:
    """Wheels bundle their own UCX, so a process may hold several copies."""
    try:
        maps = Path("/proc/self/maps").read_text(errors="replace")
        paths = set(re.findall(r" (/.*/libucp(?:-\w+)?\.so[.\d]*)$", maps, re.MULTILINE))
        copies = [ctypes.CDLL(path) for path in sorted(paths)]
    except OSError:
        return None
    listable = (ucp for ucp in copies if hasattr(ucp, "ucs_vfs_path_list_dir"))
    return next((ucp for ucp in listable if _list(ucp, f"/ucp/context/{context}")), None)


def endpoints(ucp: ctypes.CDLL | None, context: str) -> set[int]:
    if ucp is None:
        return set()
    workers = f"/ucp/context/{context}/worker"
    return {
        int(name, 16)
        for worker in _list(ucp, workers)
        if "ep" in _list(ucp, f"{workers}/{worker}")  # Listing a worker is what refreshes it.
        for name in _list(ucp, f"{workers}/{worker}/ep")
        if re.fullmatch(r"0x[0-9a-f]+", name)
    }


def _describe(ucp: ctypes.CDLL, endpoint: int) -> str:
    libc = ctypes.CDLL(None)
    libc.open_memstream.restype = ctypes.c_void_p
    text, size = ctypes.c_void_p(), ctypes.c_size_t()
    stream = ctypes.c_void_p(libc.open_memstream(ctypes.byref(text), ctypes.byref(size)))
    if not stream:
        return ""
    ucp.ucp_ep_print_info(ctypes.c_void_p(endpoint), stream)
    libc.fclose(stream)
    try:
        return ctypes.string_at(text, size.value).decode(errors="replace")
    finally:
        libc.free(text)


def has_rdma_device() -> bool:
    return any(Path("/sys/class/infiniband").glob("*"))


def _list(ucp: ctypes.CDLL, path: str) -> list[str]:
    names: list[bytes] = []
    ucp.ucs_vfs_path_list_dir(path.encode(), _LISTER(lambda name, _: names.append(name)), None)
    return [name.decode(errors="replace") for name in names]
