"""Whether this host can move KV over RDMA at the link's speed."""

import os
import resource
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pdrouter.doctor.checks import Check, Level
from pdrouter.host import numa
from pdrouter.host.devices import Gpu, RdmaPort, read_gpus, read_rdma_ports

# RoCE's largest packets carry 4,096 bytes, and their headers must fit the Ethernet MTU too.
FULL_ROCE_MTU = 4200
CAP_IPC_LOCK = 14


@dataclass(frozen=True)
class Host:
    ports: list[RdmaPort]
    gpus: list[Gpu]
    nodes: numa.Nodes
    # These two are this process's, which a worker started the same way would share.
    cores: frozenset[int]
    lockable_bytes: int | None  # None if there is no limit.


def read_host(root: Path) -> Host:
    nodes = numa.read_nodes(root / "sys")
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    unlimited = limit == resource.RLIM_INFINITY or _may_lock_any_amount(root)
    ports, gpus = read_rdma_ports(root), read_gpus(root)
    return Host(ports, gpus, nodes, frozenset(cores), None if unlimited else limit)


def _may_lock_any_amount(root: Path) -> bool:
    try:
        status = (root / "proc/self/status").read_text()
        return bool(int(status.partition("CapEff:")[2].split()[0], 16) >> CAP_IPC_LOCK & 1)
    except (OSError, ValueError, IndexError):
        return False


def check_host(host: Host, require_rdma: bool) -> list[Check]:
    """Without `require_rdma` nothing is a fault, since KV can also move over TCP."""
    unmet = Level.FAULT if require_rdma else Level.WARNING
    checks = [_check_port(port, host.ports) for port in host.ports]
    working = [port for port in host.ports if _obstacle(port) is None]
    if not working:
        checks.append(_no_rdma(host, require_rdma))
    if host.ports:
        checks.append(_check_locked_memory(host.lockable_bytes, unmet))
    return [*checks, *_check_alignment(host, working)]


def _no_rdma(host: Host, required: bool) -> Check:
    if host.ports:
        level = Level.FAULT if required else Level.WARNING
        return Check("rdma", level, "no RDMA port works", "Mend one of the ports above")
    if not required:
        return Check("rdma", Level.INFO, "no RDMA device, so KV leaves this host over TCP")
    remedy = "Load the NIC's RDMA driver. In Kubernetes, request its RDMA resource for the pod"
    return Check("rdma", Level.FAULT, "no RDMA device", remedy)


def _obstacle(port: RdmaPort) -> tuple[str, str] | None:
    if port.state != "ACTIVE":
        return f"is {port.state}", "Check its cable, its switch port and any subnet manager"
    if not port.usable:
        return (
            "has no device file that this process may open",
            "Load ib_uverbs. In a container, pass /dev/infiniband or request the RDMA resource",
        )
    if port.link_layer == "Ethernet" and port.routable_gid is None:
        return (
            "has no routable RoCE v2 address",
            "Give its network interface an IP address, in this network namespace",
        )
    return None


def _check_port(port: RdmaPort, ports: list[RdmaPort]) -> Check:
    subject = f"rdma {port.name}"
    if obstacle := _obstacle(port):
        # Hosts often have ports with no cable, and containers see ports that are not theirs.
        spare = (port.state != "ACTIVE" or not port.usable) and not all(map(_obstacle, ports))
        return Check(subject, Level.INFO if spare else Level.WARNING, *obstacle)
    if port.link_layer != "Ethernet":
        return Check(subject, Level.OK, f"{port.link_layer}, {port.rate}")
    detail = f"RoCE v2 on {port.interface}, GID index {port.routable_gid}, {port.rate}"
    if port.mtu is not None and port.mtu < FULL_ROCE_MTU:
        remedy = f"Raise the MTU to {FULL_ROCE_MTU} or more, on the hosts and on every switch"
        return Check(subject, Level.WARNING, f"{detail}, but an MTU of {port.mtu}", remedy)
    return Check(subject, Level.OK, detail)


def _check_locked_memory(limit: int | None, unmet: Level) -> Check:
    if limit is None:
        return Check("locked memory", Level.OK, "no limit")
    return Check(
        "locked memory",
        unmet,
        f"limited to {limit // 1024} KiB, and RDMA locks the whole KV pool",
        "Run `ulimit -l unlimited`, set LimitMEMLOCK=infinity, or add the capability IPC_LOCK",
    )


def _check_alignment(host: Host, ports: list[RdmaPort]) -> Iterator[Check]:
    gpus = [gpu for gpu in host.gpus if gpu.node is not None]
    nic_nodes = {port.node for port in ports if port.node is not None}
    if len(host.nodes) < 2 or not (gpus or nic_nodes):
        return
    core_nodes = {node for node, cores in host.nodes.items() if cores & host.cores}
    warnings = [_check_gpu(gpu, nic_nodes, core_nodes) for gpu in gpus]
    device_nodes = {gpu.node for gpu in gpus if gpu.node is not None} or nic_nodes
    if not any(warnings) and not core_nodes <= device_nodes:
        what = "GPU" if gpus else "RDMA NIC"
        detail = f"this process may run on {_nodes(core_nodes - device_nodes)}, with no {what}"
        warnings.append(Check("numa", Level.WARNING, detail, _pin_remedy(min(device_nodes))))
    aligned = Check("numa", Level.OK, f"devices and cores are together on {_nodes(core_nodes)}")
    yield from list(filter(None, warnings)) or [aligned]


def _check_gpu(gpu: Gpu, nic_nodes: set[int], core_nodes: set[int]) -> Check | None:
    assert gpu.node is not None
    place = f"GPU {gpu.address} is on node {gpu.node}"
    if nic_nodes and gpu.node not in nic_nodes:
        remedy = (
            "Use a GPU and a NIC of one node (UCX_NET_DEVICES picks the NIC). "
            "In Kubernetes, set the topology manager's policy to single-numa-node"
        )
        return Check("numa", Level.WARNING, f"{place}, and RDMA on {_nodes(nic_nodes)}", remedy)
    if gpu.node not in core_nodes:
        detail = f"{place}, and this process's cores on {_nodes(core_nodes)}"
        return Check("numa", Level.WARNING, detail, _pin_remedy(gpu.node))
    return None


def _pin_remedy(node: int) -> str:
    return f"Start the worker with --numa-node {node}, or under `numactl -N {node} -m {node}`"


def _nodes(numbers: Iterable[int]) -> str:
    return " and ".join(f"node {number}" for number in sorted(numbers)) or "no known node"
