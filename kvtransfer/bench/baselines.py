"""What the same bytes cost with no kvtransfer in the way."""

import secrets
import socket
from typing import Any

from kvtransfer.bench.workload import Pool, Workload
from kvtransfer.transports.nixl_agent import load_bindings


def serve_bare_socket(listener: socket.socket, pool: Pool) -> None:
    connection, _ = listener.accept()
    with connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while blocks := int.from_bytes(connection.recv(4, socket.MSG_WAITALL)):
            connection.sendall(pool[:blocks].data.cast("B"))


def read_bare_socket(connection: socket.socket, pool: Pool, blocks: int) -> None:
    """The socket's best case: an open connection, and one contiguous buffer at each end."""
    connection.sendall(blocks.to_bytes(4))
    view = pool[:blocks].data.cast("B")
    while view:
        if not (received := connection.recv_into(view, 0, socket.MSG_WAITALL)):
            raise ConnectionError("the benchmark's sender has gone")
        view = view[received:]


class RawNixl:
    """A bare NIXL agent on the loopback interface: one READ for all blocks, polled flat out."""

    def __init__(self, backend: str, pool: Pool, *, serves: bool) -> None:
        self._nixl = nixl = load_bindings()
        config = nixl.nixlAgentConfig()
        config.useProgThread = serves
        config.pthrDelay = 10_000  # At 0 it would take a core from every path that is measured.
        self._agent = nixl.nixlAgent(secrets.token_hex(8), config)
        self._agent.createBackend(backend, {"engine_config": "NET_DEVICES=lo"})
        self.base = pool.ctypes.data
        self._agent.registerMem(
            nixl.nixlRegDList(nixl.DRAM_SEG, [(self.base, pool.nbytes, 0, "")]), []
        )
        self.metadata = self._agent.getLocalMD()

    def connect(self, metadata: bytes, base: int, workload: Workload) -> None:
        def descriptors(start: int, blocks: list[int]) -> Any:
            size = workload.format.block_bytes
            entries = [(start + block * size, size, 0) for block in blocks]
            return self._nixl.nixlXferDList(self._nixl.DRAM_SEG, entries)

        self._peer = self._agent.loadRemoteMD(metadata)
        self._lists = {
            count: (
                descriptors(self.base, workload.destination_blocks[:count]),
                descriptors(base, workload.source_blocks[:count]),
            )
            for count in (1, workload.blocks)
        }

    def read(self, blocks: int) -> None:
        """Of one block or of all. The descriptors were made beforehand."""
        nixl, agent = self._nixl, self._agent
        request = agent.createXferReq(nixl.NIXL_READ, *self._lists[blocks], self._peer, b"", [])
        status = agent.postXferReq(request, b"")
        while status == nixl.NIXL_IN_PROG:
            status = agent.getXferStatus(request)
        agent.releaseXferReq(request)
