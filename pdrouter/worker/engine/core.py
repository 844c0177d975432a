"""Drives the scheduler: runs its steps, starts its transfers, and posts the tokens."""

import asyncio
import logging
import time
from functools import partial

from kvtransfer import Handle
from pdrouter.worker.engine.choice import Choice, Finish
from pdrouter.worker.engine.kv_connector import KvConnector
from pdrouter.worker.engine.metrics import Metrics
from pdrouter.worker.engine.model import Runner
from pdrouter.worker.engine.sampling import Sample
from pdrouter.worker.engine.scheduler import Chunk, Phase, Scheduler, Sequence
from pdrouter.worker.errors import ApiError

log = logging.getLogger(__name__)


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        connector: KvConnector,
        metrics: Metrics,
        max_queued: int,
        request_seconds: float = 0.0,
    ) -> None:
        self.connector = connector
        self.failure: str | None = None  # Why nothing more will be served.
        self._scheduler = scheduler
        self._runner = runner
        self._metrics = metrics
        self._max_queued = max_queued
        self._request_seconds = request_seconds
        self._reserved = 0
        self._choices: dict[Sequence, Choice] = {}
        self._heartbeats: dict[Sequence, asyncio.Task[None]] = {}
        self._pulls: dict[Sequence, asyncio.Task[None]] = {}
        self._work = asyncio.Event()
        self._loop_task = asyncio.create_task(self._run())

    def reserve(self, sequences: int) -> None:
        """Takes places in the queue. `submit` uses one, and `unreserve` gives the rest back."""
        if self.failure:
            raise ApiError(503, self.failure)
        limit = f"--max-num-queued-reqs is {self._max_queued}"
        if sequences > self._max_queued:
            raise ApiError(400, f"{sequences} choices can never wait here: {limit}.", "n")
        if self._scheduler.queued + self._reserved + sequences > self._max_queued:
            self._metrics.rejections.inc()
            raise ApiError(
                503, f"the queue is full ({limit}). Try again later, or on another worker."
            )
        self._reserved += sequences

    def unreserve(self, sequences: int) -> None:
        self._reserved -= sequences

    def submit(self, choice: Choice) -> None:
        """Whoever submits a choice calls `discard` on every exit, unless `offer` took it over."""
        if self.failure:
            self._reserved -= 1
            raise ApiError(503, self.failure)
        sequence = choice.sequence
        self._choices[sequence] = choice
        if choice.incoming:
            heartbeat = asyncio.create_task(
                self.connector.keep_alive(choice.incoming, self._stalled)
            )
            heartbeat.add_done_callback(partial(self._heartbeat_ended, choice))
            self._heartbeats[sequence] = heartbeat
        if self._request_seconds:
            asyncio.get_running_loop().call_later(self._request_seconds, self._enter, sequence)
        else:
            self._enter(sequence)

    def _enter(self, sequence: Sequence) -> None:
        self._reserved -= 1
        if sequence in self._choices:
            self._scheduler.add(sequence)
            self._work.set()

    def discard(self, choice: Choice, reason: Finish = Finish.ABORT) -> None:
        sequence = choice.sequence
        if self._choices.pop(sequence, None):
            self._metrics.finished[reason].inc()
        self._stop_heartbeat(sequence)
        if pull := self._pulls.get(sequence):
            pull.cancel()  # The blocks are freed once it has stopped writing to them.
        else:
            self._free(sequence)

    def offer(self, choice: Choice) -> Handle:
        """Lease a finished prefill's blocks. The end of the lease frees them."""
        return self.connector.offer(choice.sequence, partial(self._free, choice.sequence))

    def stop(self, reason: str) -> None:
        self.failure = self.failure or reason
        self._loop_task.cancel()
        self._runner.close()
        for choice in list(self._choices.values()):
            self._fail(choice, ApiError(503, reason))

    async def _run(self) -> None:
        try:
            while True:
                self._work.clear()
                plan = self._scheduler.plan()
                for sequence in plan.admitted:
                    self._admitted(self._choices[sequence])
                if plan.chunks:
                    self._deliver(plan.chunks, await self._runner.run(plan.chunks))
                elif plan.admitted:
                    await asyncio.sleep(0)  # There may be more to admit.
                else:
                    await self._work.wait()
        except Exception as error:
            log.exception("The engine died")
            self.stop(f"the engine died ({type(error).__name__}). Restart this worker.")

    def _deliver(self, chunks: list[Chunk], samples: list[Sample]) -> None:
        self._scheduler.computed(chunks)
        now = time.monotonic()
        sampled = (chunk.sequence for chunk in chunks if chunk.samples)
        for sequence, sample in zip(sampled, samples, strict=True):
            if (choice := self._choices.get(sequence)) is None:
                continue  # Discarded while the step ran.
            if sample.failure:
                self._fail(choice, ApiError(400, sample.failure))
                continue
            delta = choice.accept(sample)
            self._metrics.token(choice, now)
            if delta.finish:
                del self._choices[sequence]
                self._metrics.completed(choice, delta.finish)
                (self._scheduler.hold if choice.holds_kv else self._scheduler.finish)(sequence)
            if not choice.outputs.put(delta):
                self.discard(choice, Finish.ERROR)
        self._metrics.generation_tokens.inc(len(samples))

    def _admitted(self, choice: Choice) -> None:
        sequence = choice.sequence
        choice.admitted_at = choice.admitted_at or time.monotonic()
        if choice.incoming and sequence.phase is Phase.RECEIVING:
            self._stop_heartbeat(sequence)
            pull = asyncio.create_task(self.connector.pull(choice.incoming, sequence))
            # A callback, not a `finally`: it runs even if the task is cancelled before it starts.
            pull.add_done_callback(partial(self._pull_ended, choice))
            self._pulls[sequence] = pull

    def _pull_ended(self, choice: Choice, pull: asyncio.Task[None]) -> None:
        sequence = choice.sequence
        del self._pulls[sequence]
        error = asyncio.CancelledError() if pull.cancelled() else pull.exception()
        if sequence not in self._choices:
            self._free(sequence)
        elif error:
            self._do_without_kv(choice, self.connector.judge(error))
        else:
            self._scheduler.received(sequence)
            self._work.set()

    def _stalled(self) -> bool:
        """Only the end of a lease can make room: two full workers may be waiting for each other."""
        return not (self._scheduler.running or self._scheduler.receiving)

    def _heartbeat_ended(self, choice: Choice, heartbeat: asyncio.Task[None]) -> None:
        error = None if heartbeat.cancelled() else heartbeat.exception()
        if self._heartbeats.pop(choice.sequence, None) is None:
            return
        if error is None:
            log.warning("Giving a handle back, as leases have filled this worker's own pool")
            self._metrics.recomputed_prompts.inc()
        self._do_without_kv(choice, self.connector.judge(error) if error else None)

    def _stop_heartbeat(self, sequence: Sequence) -> None:
        if heartbeat := self._heartbeats.pop(sequence, None):
            heartbeat.cancel()

    def _do_without_kv(self, choice: Choice, refusal: ApiError | None) -> None:
        if choice.incoming:
            self.connector.release(choice.incoming)
        if refusal:
            self._fail(choice, refusal)
        else:
            self._scheduler.compute_locally(choice.sequence)
            self._work.set()

    def _fail(self, choice: Choice, error: ApiError) -> None:
        self.discard(choice, Finish.ERROR)
        choice.outputs.fail(error)

    def _free(self, sequence: Sequence) -> None:
        self._scheduler.finish(sequence)
        self._work.set()
