"""The connector's half in each of vLLM's workers. It alone touches the cache, between steps."""

import logging
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue

from kvtransfer.handle import Handle, LeaseEnd, Transfer
from kvtransfer.vllm.agent_thread import AgentThread
from kvtransfer.vllm.metadata import (
    Abandon,
    Expect,
    Fail,
    Finish,
    Load,
    Operation,
    Report,
    Save,
    Withdraw,
)
from kvtransfer.vllm.pages import WirePool

log = logging.getLogger("kvtransfer")


@dataclass(frozen=True)
class _Expected:
    handles: tuple[Handle, ...]
    renewal: Future[None]


@dataclass(frozen=True)
class _Pull:
    slots: list[int]
    blocks: list[int]
    outcome: Future[Transfer]


class Worker:
    def __init__(self, pool: WirePool, agent: AgentThread, rank: int, ranks: int) -> None:
        self._pool = pool
        self._agent = agent
        self._rank, self._ranks = rank, ranks
        self._free = list(range(len(pool.tensor)))
        self._lent: dict[str, Handle] = {}
        self._finished: set[str] = set()
        self._ended: SimpleQueue[tuple[str, LeaseEnd]] = SimpleQueue()
        self._expected: dict[str, _Expected] = {}
        self._pulls: dict[str, _Pull] = {}

    def close(self) -> None:
        self._agent.close()

    def step(self, operations: list[Operation]) -> Report:
        """Call it after the step's forward pass."""
        report = Report()
        for operation in operations:
            self._perform(operation, report)
        self._collect_leases(report)
        self._collect_pulls(report)
        return report

    def _perform(self, operation: Operation, report: Report) -> None:
        match operation:
            case Save():
                report.offered[operation.request_id] = self._save(operation)
            case Withdraw(request_id) if request_id in self._lent:
                self._agent.withdraw(self._lent[request_id])
            case Finish(request_id):
                self._finished.add(request_id)
            case Expect(request_id, remote):
                # With unequal widths nothing is read, but each lease is still someone's to release.
                handles = remote.handles[self._rank :: self._ranks]
                renewal = self._agent.keep_alive(handles, remote.lease_seconds)
                self._expected[request_id] = _Expected(handles, renewal)
            case Abandon(request_id) if request_id in self._expected:
                self._agent.release(self._stop_expecting(request_id))
            case Load(request_id, blocks, skip_tokens, content):
                (handle,), slots = self._stop_expecting(request_id), self._take(len(blocks))
                outcome = self._agent.pull(handle, slots, content, skip_tokens)
                self._pulls[request_id] = _Pull(slots, blocks, outcome)
            case Fail(request_id, reason):
                _fail(report, request_id, reason)

    def _save(self, operation: Save) -> Handle | None:
        request_id, slots = operation.request_id, self._take(len(operation.blocks))
        try:
            saturated = self._pool.fill(slots, operation.blocks, operation.num_tokens)
        except RuntimeError as error:  # No memory for the temporaries.
            log.error("cannot offer the KV of request %s: %s", request_id, error)
            self._free += slots
            return None
        _warn_of_clipping(request_id, saturated, "Raise wire_scale, or send a wider wire_dtype")
        self._lent[request_id] = self._agent.offer(
            slots,
            operation.num_tokens,
            operation.content,
            lambda how: self._ended.put((request_id, how)),
        )
        return self._lent[request_id]

    def _stop_expecting(self, request_id: str) -> tuple[Handle, ...]:
        expected = self._expected.pop(request_id)
        expected.renewal.cancel()
        return expected.handles

    def _collect_leases(self, report: Report) -> None:
        while not self._ended.empty():
            request_id, how = self._ended.get()
            self._free += self._lent.pop(request_id).block_ids
            report.expired += how is LeaseEnd.EXPIRED
        report.sent = self._finished - self._lent.keys()
        self._finished -= report.sent

    def _collect_pulls(self, report: Report) -> None:
        for request_id in [key for key, pull in self._pulls.items() if pull.outcome.done()]:
            pull = self._pulls.pop(request_id)
            try:
                transfer = pull.outcome.result()
                self._pool.drain(pull.slots, pull.blocks)
            except Exception as error:  # Whatever a handle or a peer causes, the engine lives on.
                _fail(report, request_id, f"{type(error).__name__}: {error}")
            else:
                report.received.add(request_id)
                report.transfers.append(transfer)
                _warn_of_clipping(request_id, transfer.saturated, "Check this server's KV scales")
            self._free += pull.slots

    def _take(self, count: int) -> list[int]:
        self._free.sort()  # Neighbours merge into one read.
        taken, self._free = self._free[:count], self._free[count:]
        return taken


def _fail(report: Report, request_id: str, reason: str) -> None:
    log.error("cannot load the KV of request %s: %s", request_id, reason)
    report.received.add(request_id)
    report.failed.add(request_id)


def _warn_of_clipping(request_id: str, saturated: int, remedy: str) -> None:
    if saturated:
        log.warning("%d KV values of request %s were clipped. %s", saturated, request_id, remedy)
