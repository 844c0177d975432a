"""The connector's half in each of vLLM's workers. It alone touches the cache, between steps."""

import logging
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue

from kvtransfer.handle import Handle, LeaseEnd, Transfer
from kvtransfer.vllm.agent_thread import AgentThread, Slots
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
    load: Load
    slots: Slots
    outcome: Future[Transfer]


class Worker:
    """Each step calls `begin` before its forward pass, and `save` and `report` after it.

    With a draft model, `report` may come first, and `save` once the draft has run too. A handle
    reaches nobody before the step ends, so it may be made before its blocks are filled.
    """

    def __init__(self, pool: WirePool, agent: AgentThread) -> None:
        self._parts = pool.parts
        self._agent = agent
        self._free = [list(range(len(part.tensor))) for part in pool.parts]
        self._report = Report()
        self._saves: list[tuple[Save, Slots]] = []  # Of this step.
        self._lent: dict[str, Handle] = {}
        self._finished: set[str] = set()
        self._ended: SimpleQueue[tuple[str, Slots, LeaseEnd]] = SimpleQueue()
        self._expected: dict[str, _Expected] = {}
        self._pulls: dict[str, _Pull] = {}

    def close(self) -> None:
        self._agent.close()

    def begin(self, operations: list[Operation]) -> None:
        self._report, self._saves = Report(), []
        for operation in operations:
            self._perform(operation)

    def save(self) -> None:
        failed = [save.request_id for save, slots in self._saves if not self._fill(save, slots)]
        self._offer()
        for request_id in failed:
            self._perform(Withdraw(request_id))
            self._report.offered[request_id] = None
        self._saves = []

    def report(self) -> Report:
        self._offer()
        self._collect_leases()
        self._collect_pulls()
        return self._report

    def _perform(self, operation: Operation) -> None:
        match operation:
            case Save():
                self._saves.append((operation, self._take(operation.num_tokens)))
            case Withdraw(request_id) if request_id in self._lent:
                self._agent.withdraw(self._lent[request_id])
            case Finish(request_id):
                self._finished.add(request_id)
            case Expect(request_id, remote):
                renewal = self._agent.keep_alive(remote.handles, remote.lease_seconds)
                self._expected[request_id] = _Expected(remote.handles, renewal)
            case Abandon(request_id, awaited) if request_id in self._expected:
                self._agent.release(self._stop_expecting(request_id))
                if awaited:
                    self._report.received.add(request_id)
            case Load(request_id, _, num_tokens, skip_tokens, content):
                handles = self._stop_expecting(request_id)
                slots = self._take(num_tokens, skip_tokens)
                outcome = self._agent.pull(handles, slots, content, skip_tokens)
                self._pulls[request_id] = _Pull(operation, slots, outcome)
            case Fail(request_id, reason):
                self._fail(request_id, reason)

    def _fill(self, save: Save, slots: Slots) -> bool:
        try:
            saturated = sum(
                part.fill(own, save.tables, save.num_tokens)
                for part, own in zip(self._parts, slots, strict=True)
            )
        except RuntimeError as error:  # No memory for the temporaries.
            log.error("cannot offer the KV of request %s: %s", save.request_id, error)
            return False
        remedy = "Raise wire_scale, or send a wider wire_dtype"
        _warn_of_clipping(save.request_id, saturated, remedy)
        return True

    def _offer(self) -> None:
        for save, slots in self._saves:
            if save.request_id not in self._report.offered:
                self._report.offered[save.request_id] = self._lend(save, slots)

    def _lend(self, save: Save, slots: Slots) -> Handle:
        def on_end(how: LeaseEnd) -> None:
            self._ended.put((save.request_id, slots, how))

        handle = self._agent.offer(slots, save.num_tokens, save.content, on_end)
        self._lent[save.request_id] = handle
        return handle

    def _stop_expecting(self, request_id: str) -> tuple[Handle, ...]:
        expected = self._expected.pop(request_id)
        expected.renewal.cancel()
        return expected.handles

    def _collect_leases(self) -> None:
        while not self._ended.empty():
            request_id, slots, how = self._ended.get()
            del self._lent[request_id]
            self._give_back(slots)
            self._report.expired += how is LeaseEnd.EXPIRED
        self._report.sent = self._finished - self._lent.keys()
        self._finished -= self._report.sent

    def _collect_pulls(self) -> None:
        for request_id in [key for key, pull in self._pulls.items() if pull.outcome.done()]:
            pull = self._pulls.pop(request_id)
            try:
                transfer = pull.outcome.result()
                self._report.first_blocks[request_id] = self._drain(pull, transfer)
            except Exception as error:  # Whatever a handle or a peer causes, the engine lives on.
                self._fail(request_id, f"{type(error).__name__}: {error}")
            else:
                self._report.received.add(request_id)
                self._report.transfers.append(transfer)
                _warn_of_clipping(request_id, transfer.saturated, "Check this server's KV scales")
            self._give_back(pull.slots)

    def _drain(self, pull: _Pull, transfer: Transfer) -> dict[int, int]:
        """Returns, by table, the place of the first block that arrived whole."""
        load = pull.load
        first_blocks: dict[int, int] = {}
        for part, slots, first in zip(self._parts, pull.slots, transfer.first_tokens, strict=True):
            places = part.places(load.num_tokens, load.skip_tokens)
            part.drain(slots, load.tables, places)
            if not part.format.draft:  # A draft's KV decides only the speed.
                whole = part.first_whole_block(load.num_tokens, first)
                first_blocks |= {key: max(whole, first_blocks.get(key, 0)) for key in part.tables}
        return first_blocks

    def _take(self, num_tokens: int, skip_tokens: int = 0) -> Slots:
        taken = []
        for part, free in zip(self._parts, self._free, strict=True):
            count = len(part.places(num_tokens, skip_tokens))
            free.sort()  # Neighbours merge into one read.
            taken.append(free[:count])
            del free[:count]
        return taken

    def _give_back(self, slots: Slots) -> None:
        for free, own in zip(self._free, slots, strict=True):
            free += own

    def _fail(self, request_id: str, reason: str) -> None:
        log.error("cannot load the KV of request %s: %s", request_id, reason)
        self._report.received.add(request_id)
        self._report.failed.add(request_id)


def _warn_of_clipping(request_id: str, saturated: int, remedy: str) -> None:
    if saturated:
        log.warning("%d KV values of request %s were clipped. %s", saturated, request_id, remedy)
