"""The transports, and what each name that a user can give stands for."""

import logging
from concurrent.futures import Executor

from kvtransfer.errors import TransportUnavailable
from kvtransfer.memory import Memory
from kvtransfer.transports.base import Transport
from kvtransfer.transports.lanes import has_rdma_device
from kvtransfer.transports.nixl import NixlTransport
from kvtransfer.transports.tcp import TcpTransport
from kvtransfer.transports.ucxx import UcxxTransport
from kvtransfer.transports.verbs import why_unusable

log = logging.getLogger("kvtransfer")

TRANSPORTS = ("auto", "ucx", "ucxx", "uccl", "tcp")


async def start_transports(
    name: str, pool: Memory, executor: Executor, *, loopback: bool, require_rdma: bool
) -> list[Transport]:
    """The transports that `name` allows, best first."""
    if require_rdma and name == "tcp":
        raise TransportUnavailable("RDMA is required, but the transport is tcp. Use ucx")
    if require_rdma and not has_rdma_device():
        raise TransportUnavailable(
            "RDMA is required, but /sys/class/infiniband lists no device. "
            "Give this host or container one, or drop the requirement"
        )
    tcp = TcpTransport(pool, executor)
    if name == "tcp":
        return [tcp]
    best: Transport
    # Keeping UCX to the loopback interface would also hide the RDMA devices from it.
    loopback = loopback and not require_rdma
    if name == "ucxx":
        best = UcxxTransport(pool, executor, require_rdma=require_rdma)
    else:
        # UCX's TCP port checks no token, so it is opened only for those who name `ucx`.
        named = name != "auto"
        best = NixlTransport(name if named else "ucx", pool, executor, loopback=loopback, tcp=named)
    may_fall_back = name == "auto" and not require_rdma
    try:
        await best.start()
        if not loopback and (cause := why_unusable()):
            if require_rdma:
                raise TransportUnavailable(f"RDMA is required, but {cause}")
            log.warning("KV cannot go over RDMA: %s", cause)
    except BaseException as error:
        await best.close()
        if not (may_fall_back and isinstance(error, TransportUnavailable)):
            raise
        log.warning("KV goes over plain TCP, because UCX is not available: %s", error)
        return [tcp]
    return [best, tcp] if may_fall_back else [best]
