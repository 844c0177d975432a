"""A gateway for the peers' rules, which stands in for the dispatcher in a simulation.

It keeps only the counts that the rules read, and places each request as it comes. So a baseline
costs little to simulate, and no change to pdrouter's routing can move it.
"""

from collections.abc import Callable, Sequence
from typing import Any, Final

from bench.peer_rules import peer_rules
from pdrouter.routing import events as m
from pdrouter.routing.types import Job, Leg, Phase, Placement, Refusal, Role, Slo, Why, WorkerSpec

RULES: Final[dict[str, Callable[[Slo], peer_rules.Rule]]] = {
    "dynamo": peer_rules.Dynamo,
    "llm-d": peer_rules.LlmD,
    "vllm-router": peer_rules.VllmRouter,
    "sglang-gateway": peer_rules.SglangGateway,
    "conductor": peer_rules.Conductor,
    "lmetric": peer_rules.LMetric,
    "smg": peer_rules.Smg,
}
PREFILL: Final = Phase.PREFILL
DECODE: Final = Phase.DECODE
WHOLE: Final = Phase.WHOLE


class Books:
    """What a rule reads of a worker, under the names of `routing.worker.Worker`."""

    def __init__(self, spec: WorkerSpec) -> None:
        self.spec = spec
        self.name: str = spec.name
        self.report = m.WorkerReport(spec.name, m.Probe.HEALTHY)
        self.kv_usage = 0.0
        self.kv_tokens = 0
        self.legs: dict[Leg, int] = {}  # To the prompt tokens that each has yet to compute.
        self.queued_tokens = 0
        self.decoding_tokens = 0
        self.last_pick = 0
        # The blocks that it has yet to compute, of which its KV events do not tell.
        self._coming: set[int] = set()
        self._coming_for: dict[int, list[int]] = {}  # By job.

    def cached_tokens(self, job: Job) -> int:
        if job.held is None:
            return 0
        held: int = job.held[self.name]
        if self._coming:
            hashes = job.prefix_hashes
            shared = held // hashes[0][1]
            while shared < len(hashes) and hashes[shared][0] in self._coming:
                held = hashes[shared][1]
                shared += 1
        return min(held, job.tokens - 1)

    def uncached_tokens(self, job: Job) -> int:
        return max(1, job.tokens - self.cached_tokens(job))

    def reserve(self, leg: Leg, job: Job, pick: int) -> None:
        self.last_pick = pick
        self.legs[leg] = tokens = 0 if leg.phase is DECODE else self.uncached_tokens(job)
        self.queued_tokens += tokens
        if tokens and (hashes := job.prefix_hashes):
            fresh = [digest for digest, _ in hashes[(job.tokens - tokens) // hashes[0][1] :]]
            self._coming_for[job.id] = fresh
            self._coming.update(fresh)
        if leg.phase is not PREFILL:
            self.decoding_tokens += job.tokens

    def note_progress(self, leg: Leg) -> None:
        self.queued_tokens -= self.legs[leg]
        self.legs[leg] = 0
        if fresh := self._coming_for.pop(leg.job, None):
            self._coming.difference_update(fresh)

    def release(self, leg: Leg, job: Job) -> None:
        self.note_progress(leg)
        del self.legs[leg]
        if leg.phase is not PREFILL:
            self.decoding_tokens -= job.tokens


class PeerGateway:
    """It splits every request if some workers have the role `prefill`. It knows of no faults."""

    def __init__(self, rule: peer_rules.Rule) -> None:
        self.watched: Sequence[Leg] = ()
        self.workers: dict[str, Books] = {}
        self._rule = rule
        self._prefillers: list[Any] = []
        self._decoders: list[Any] = []
        self._jobs: dict[int, Job] = {}
        self._reserved: dict[int, m.StartLeg] = {}
        self._picks = 0

    def handle(self, event: object, now: float) -> list[m.Action]:
        if isinstance(event, m.Arrived):
            return self.arrive(event.job, now)
        if isinstance(event, m.FirstToken):
            self.workers[event.leg.worker].note_progress(event.leg)
        elif isinstance(event, m.Finished):
            job = self._jobs.pop(event.leg.job)
            self.workers[event.leg.worker].release(event.leg, job)
            self.finish(job, event.tokens or 0)
        elif isinstance(event, m.Prefilled):
            self.workers[event.leg.worker].release(event.leg, self._jobs[event.leg.job])
            return [self._reserved.pop(event.leg.job)]
        elif isinstance(event, m.WorkerReport):
            worker = self.workers[event.worker]
            worker.report = event
            worker.kv_usage, worker.kv_tokens = event.kv_usage or 0.0, event.kv_tokens or 0
        elif isinstance(event, m.WorkerListed):
            worker = self.workers[event.spec.name] = Books(event.spec)
            (self._prefillers if event.spec.role is Role.PREFILL else self._decoders).append(worker)
        else:
            assert isinstance(event, m.Tick), event
            return self.tick(now)
        return []

    def arrive(self, job: Job, now: float) -> list[m.Action]:
        decoder: Any = self._rule.pick(self._decoders, job, DECODE if self._prefillers else WHOLE)
        if decoder is None:
            return [m.Refuse(job.id, Refusal.LATE)]
        if not self._prefillers:
            return [self.start_whole(job, decoder)]
        prefiller: Any = self._rule.pick(self._prefillers, job, PREFILL)
        if prefiller is None:
            return [m.Refuse(job.id, Refusal.LATE)]
        placement = Placement(prefiller.name, decoder.name, Why.PAIR_AVAILABLE)
        first = self._reserve(job, PREFILL, prefiller, placement)
        self._reserved[job.id] = self._reserve(job, DECODE, decoder, placement)
        return [first]

    def finish(self, job: Job, tokens: int) -> None:
        return

    def tick(self, now: float) -> list[m.Action]:
        return []

    def start_whole(self, job: Job, worker: Books) -> m.StartLeg:
        return self._reserve(job, WHOLE, worker, Placement(None, worker.name, Why.WHOLE_PREFERRED))

    def _reserve(self, job: Job, phase: Phase, worker: Books, placement: Placement) -> m.StartLeg:
        leg = Leg(job.id, 1, phase, worker.name)
        self._jobs[job.id] = job
        self._picks += 1
        worker.reserve(leg, job, self._picks)
        return m.StartLeg(leg, placement)
