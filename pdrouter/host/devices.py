"""A host's RDMA ports and GPUs, read from `sys`, `dev` and `proc` under a root folder."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

# PCI classes: VGA, 3D and other display controllers, and processing accelerators.
GPU_CLASSES = ("0x0300", "0x0302", "0x0380", "0x1200")
NVIDIA, AMD = "0x10de", "0x1002"


@dataclass(frozen=True)
class RdmaPort:
    device: str
    number: str
    state: str  # Such as ACTIVE or DOWN.
    link_layer: str  # Ethernet, for RoCE, or InfiniBand.
    rate: str
    node: int | None
    usable: bool  # Whether this process may open its device file.
    routable_gid: int | None  # The index of a RoCE v2 address that is not link-local.
    interface: str | None
    mtu: int | None

    @property
    def name(self) -> str:
        return f"{self.device}:{self.number}"


@dataclass(frozen=True)
class Gpu:
    address: str
    node: int | None


def read_rdma_ports(root: Path) -> list[RdmaPort]:
    return [_port(root, port) for port in sorted(root.glob("sys/class/infiniband/*/ports/*"))]


def _port(root: Path, port: Path) -> RdmaPort:
    device = port.parent.parent
    verbs = [entry.name for entry in device.glob("device/infiniband_verbs/*")]
    if not verbs:  # A software device has no PCI parent.
        listed = root.glob("sys/class/infiniband_verbs/*/ibdev")
        verbs = [path.parent.name for path in listed if text_of(path) == device.name]
    gid = _routable_gid(port)
    interface = text_of(port / f"gid_attrs/ndevs/{gid or 0}") or None
    return RdmaPort(
        device=device.name,
        number=port.name,
        state=text_of(port / "state").rpartition(" ")[2] or "unknown",
        link_layer=text_of(port / "link_layer"),
        rate=text_of(port / "rate"),
        node=_number(device / "device/numa_node"),
        usable=any(os.access(root / "dev/infiniband" / v, os.R_OK | os.W_OK) for v in verbs),
        routable_gid=gid,
        interface=interface,
        mtu=_number(root / "sys/class/net" / interface / "mtu") if interface else None,
    )


def _routable_gid(port: Path) -> int | None:
    for index in sorted(int(p.name) for p in port.glob("gids/*") if p.name.isdecimal()):
        gid = text_of(port / f"gids/{index}")
        routable = gid.strip("0:") and not gid.startswith("fe80")
        if routable and text_of(port / f"gid_attrs/types/{index}") == "RoCE v2":
            return index
    return None


def read_gpus(root: Path) -> list[Gpu]:
    """Those that have a device file here, since a container's sysfs lists all of the host's."""
    return [
        Gpu(device.name, _number(device / "numa_node"))
        for device in sorted(root.glob("sys/bus/pci/devices/*"))
        if text_of(device / "class").startswith(GPU_CLASSES) and _has_device_file(root, device)
    ]


def _has_device_file(root: Path, device: Path) -> bool:
    vendor = text_of(device / "vendor")
    if vendor == NVIDIA:
        facts = text_of(root / "proc/driver/nvidia/gpus" / device.name / "information")
        minor = re.search(r"Device Minor:\s*(\d+)", facts)
        return minor is not None and (root / f"dev/nvidia{minor[1]}").exists()
    renders = (root / "dev/dri" / entry.name for entry in device.glob("drm/renderD*"))
    return vendor == AMD and any(render.exists() for render in renders)


def text_of(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:  # The kernel also refuses to read an unused GID's attributes.
        return ""


def _number(path: Path) -> int | None:
    """None also for -1, which is how the kernel says that a device has no node."""
    text = text_of(path)
    return int(text) if text.isdecimal() else None
