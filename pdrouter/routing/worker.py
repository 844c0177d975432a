"""What routing believes about one worker: its health, its load and its cache."""

from dataclasses import fields, replace
from enum import StrEnum
from math import inf

from kvtransfer.format import KvClaim
from pdrouter.routing import tuning
from pdrouter.routing.events import Probe, WorkerReport
from pdrouter.routing.latency.intake import Intake
from pdrouter.routing.latency.model import LatencyModel
from pdrouter.routing.latency.prefill import STEP_TOKENS
from pdrouter.routing.prefix.approximate import NO_LIMIT, PrefixIndex, Span
from pdrouter.routing.types import DECODE, Fault, Intent, Job, Leg, Role, WorkerSpec

MISSED_PROBES_TO_DOWN = 3
FAILURES_TO_TRIP = 5
TRIPPED_SECONDS = 5.0
BUSY_SECONDS = 0.25
NO_HANDOFF_SECONDS = 60.0


class Health(StrEnum):
    STARTING = "starting"
    HEALTHY = "healthy"
    DOWN = "down"


HEALTHY, DOWN, SERVE = Health.HEALTHY, Health.DOWN, Intent.SERVE  # Quicker, as in `types.py`.


class Breaker:
    """Steers requests away from a worker that passes its probes but fails its requests."""

    def __init__(self) -> None:
        self.tripped = False
        self._failures = 0
        self.shut_until = float("-inf")

    def admits(self, now: float) -> bool:
        return now >= self.shut_until

    def note_start(self, now: float) -> None:
        if self.tripped:  # One trial for each cool-down.
            self.shut_until = now + TRIPPED_SECONDS

    def note_success(self) -> None:
        if self.tripped:
            self.shut_until = float("-inf")
        self._failures, self.tripped = 0, False

    def note_failure(self, now: float) -> None:
        self._failures += 1
        self.tripped = self._failures >= FAILURES_TO_TRIP
        if self.tripped:
            self.shut_until = now + TRIPPED_SECONDS

    def note_busy(self, now: float) -> None:
        # A worker that refuses at once looks idle, and would draw every request.
        self.shut_until = max(self.shut_until, now + BUSY_SECONDS)


class Worker:
    def __init__(self, spec: WorkerSpec) -> None:
        self.spec = spec
        self.name = spec.name
        self.health = Health.STARTING
        self.has_reported = False  # Whether any health probe has ended, well or not.
        self.intent = Intent.SERVE
        self.breaker = Breaker()
        self.last_fault: Fault | None = None  # That counted against it. None for an empty answer.
        self.prefixes = PrefixIndex()
        self.models: frozenset[str] | None = None
        self.context_tokens = inf
        self.restarts = 0  # That its reports have shown.
        self.generated_at = -inf  # When its count of output tokens last rose.
        self.is_stalled = False  # By its last report.
        self.kv = spec.kv or KvClaim()
        self.latency = LatencyModel()
        self.intake = Intake(self.latency.prompts)
        self.report = WorkerReport(spec.name, Probe.SILENT)  # The last of a healthy probe.
        self.kv_usage = 0.0
        self.kv_tokens = NO_LIMIT
        self.kv_room = NO_LIMIT  # Tokens of memory for prefixes, in use or not.
        self.kv_headroom = 0  # Of those, what is left for its sessions to grow into.
        self.legs: dict[Leg, int] = {}  # To the prompt tokens that each has yet to compute.
        self.queued_tokens = 0
        self.foreign_requests = 0  # Other gateways' work, as last reported.
        self.last_pick = 0
        self.whole_only_until: float | None = None  # After it gave no KV handle.
        self._held: dict[Leg, tuple[Span | None, int]] = {}  # Its prefix, and its other tokens.
        self._reserved: set[Leg] = set()  # Those that it has not been sent yet.
        self._private_tokens = 0
        self._unbooked_tokens = 0  # In use by its reports, such as those of answers.
        self._booked_at_report = 0
        self._last_was_empty = False
        self._reported_kv = KvClaim()
        self._peak_inflight = self._peak_unstarted = 0
        self._missed_probes = 0
        self._started: float | None = None

    @property
    def takes_work(self) -> bool:
        return self.health is HEALTHY and self.intent is SERVE

    @property
    def takes_legs(self) -> bool:
        return self.spec.takes_legs and self.whole_only_until is None

    @property
    def eligibility(self) -> tuple[object, ...]:
        """All that reports and faults change of which jobs it is a candidate for."""
        up = (self.takes_work, self.has_reported, self.takes_legs)
        return up, self.models, self.kv, self.kv_tokens, self.report.revision

    @property
    def state(self) -> str:
        return self.health if self.intent is Intent.SERVE else "draining"

    @property
    def depth(self) -> int:
        return len(self.legs) + self.foreign_requests

    @property
    def decoding_tokens(self) -> int:
        """Of the prompts whose answers it gives, or is reserved for."""
        return self.latency.batch.tokens

    @property
    def has_room(self) -> bool:
        return len(self.legs) < self.spec.max_inflight

    @property
    def stopped_answering(self) -> bool:
        return self._missed_probes >= MISSED_PROBES_TO_DOWN

    def learned(self) -> dict[str, float | None]:
        """None for what has not been timed."""
        prefill, batch = self.latency.prompts.speed, self.latency.batch
        step = prefill.at(STEP_TOKENS, STEP_TOKENS**2 / 2) - prefill.a
        link = max(self.latency.links, key=lambda each: each.timed_at)
        moved = max(1.0, link.usual_x)
        return {
            "prefill_tokens_per_s": STEP_TOKENS / step if prefill.timed else None,
            "step_seconds": batch.step if batch.speed.timed else None,
            "link_tokens_per_s": moved / link.at(moved, 0.0) if link.timed else None,
        }

    def is_trusted(self, now: float) -> bool:
        return not self._missed_probes and self.breaker.admits(now)

    def serves(self, model: str | None) -> bool:
        if model is None or self.models is None or model in self.models:
            return True
        return self.spec.takes_adapter_suffix and model.partition(":")[0] in self.models

    def distance_to(self, other: "Worker") -> int:
        """0 on one node, 1 under one leaf, 2 in one zone and 3 beyond. Unlabelled counts as 1."""
        here, there = self.spec.topology, other.spec.topology
        if not (here and there):
            return 1
        for distance, label in ((3, "zone"), (2, "leaf")):
            if label in here and label in there and here[label] != there[label]:
                return distance
        return 0 if "node" in here and here["node"] == there.get("node") else 1

    def cached_tokens(self, job: Job) -> int:
        """The last token is always computed."""
        if job.held is None or (exact := job.held.get(self.name)) is None:
            held = self.prefixes.held_tokens(job.prefix_hashes)
        elif self.queued_tokens:  # Its events do not yet tell of the prompts in its line.
            held = max(exact, self.prefixes.in_use(job.prefix_hashes)[0])
        else:
            held = exact
        return held if held < job.tokens else max(0, job.tokens - 1)

    def uncached_tokens(self, job: Job) -> int:
        return max(1, job.tokens - self.cached_tokens(job))

    def reserve(
        self, leg: Leg, job: Job, prefiller: "Worker | None", pick: int, now: float
    ) -> None:
        """A decode leg is reserved after its prefill on `prefiller`."""
        cached = self.cached_tokens(job)
        tokens = (job.tokens - cached or 1) if job.runs_model and leg.phase is not DECODE else 0
        self.legs[leg] = tokens
        self.queued_tokens += tokens
        if len(self.legs) > self._peak_inflight:
            self._peak_inflight = len(self.legs)
        self.last_pick = pick
        self.breaker.note_start(now)
        if prefiller is not None:
            self.latency.expect(leg, job, cached, self.distance_to(prefiller))
            self._reserved.add(leg)
            self._hold(leg, None, job.tokens - self.prefixes.in_use(job.prefix_hashes)[0])
        elif job.runs_model:
            self.latency.add_prompt(leg, job, cached, now)
            self._take_prefix(leg, job, computes=True)
        self.intake.add(leg, job)

    def hand_over(self, leg: Leg, job: Job, now: float) -> None:
        """Only now does it get the prefix. A prompt sent to it before would be computed afresh."""
        self._let_go(leg, now)
        self.latency.hand_over(leg, job, now)
        self._take_prefix(leg, job, computes=False)

    def _take_prefix(self, leg: Leg, job: Job, computes: bool) -> None:
        hashes, latency = job.prefix_hashes, self.latency
        self._hold(leg, None, max(0, job.tokens - hashes[-1][1]) if hashes else job.context_tokens)
        if hashes:
            memory = self.kv_tokens - self._private_tokens - self._unbooked_tokens
            span = self.prefixes.acquire(hashes, computes, max(0, memory))
            self._held[leg] = span, self._held[leg][1]
        unstarted = latency.prompts.unstarted + len(latency.batch.handed)
        if unstarted > self._peak_unstarted:
            self._peak_unstarted = unstarted

    def _hold(self, leg: Leg, span: Span | None, tokens: int) -> None:
        self._held[leg] = span, tokens
        self._private_tokens += tokens
        self.kv_room -= tokens

    def _let_go(self, leg: Leg, now: float) -> None:
        span, tokens = self._held.pop(leg, (None, 0))
        self._reserved.discard(leg)
        self._private_tokens -= tokens
        self.kv_room += tokens
        if span is not None:
            self.prefixes.release(span, now)

    def note_progress(self, leg: Leg) -> None:
        self.queued_tokens -= self.legs[leg]
        self.legs[leg] = 0
        if not self._last_was_empty:
            self.breaker.note_success()

    def note_end(self, empty: bool, now: float) -> None:
        """A worker that answers at once with nothing would else look the fastest."""
        self._last_was_empty = empty
        self.latency.note_outcome(failed=empty)
        if empty:
            self.last_fault = None
            self.breaker.note_failure(now)
        else:
            self.breaker.note_success()

    def release(self, leg: Leg, now: float) -> None:
        self.queued_tokens -= self.legs.pop(leg)
        self.latency.release(leg, now)
        self.intake.flex.discard(leg)
        self._let_go(leg, now)

    def tick(self, seconds: float, now: float) -> None:
        self.latency.tick(seconds, now)
        if self.latency.batch.running:
            memory = max(self.kv_usage / tuning.KV_SHARE, len(self.legs) / self.spec.max_inflight)
            self.latency.note_fill(memory, now)
        if self.prefixes.recent.spans:
            # Memory is worth keeping for about as long as it would take to fill again.
            refill = self.kv_tokens * self.latency.prompts.speed.b
            away = 0.0 if self.latency.batch.count else self.latency.answer_seconds
            self.prefixes.age(now - (away + refill * tuning.KEPT_SHARE) * self.prefixes.reuse)

    def note_fault(self, fault: Fault, now: float) -> None:
        if fault is Fault.UNREACHABLE:
            self._go_down()
        elif fault is Fault.BUSY:
            self.breaker.note_busy(now)
        elif fault is Fault.NO_HANDOFF and self.spec.role is Role.BOTH:
            self.whole_only_until = now + NO_HANDOFF_SECONDS  # It may have no KV connector.
        elif fault not in (Fault.REJECTED, Fault.DECLINED, Fault.TOO_LONG, Fault.STALE):
            self.breaker.note_failure(now)
            self.latency.note_outcome(failed=True)
            self.last_fault = fault

    def note_report(self, report: WorkerReport, now: float) -> None:
        self.has_reported, self.is_stalled = True, report.probe is Probe.STALLED
        if report.probe is Probe.HEALTHY:
            self._come_up(report, now)
        elif report.probe is Probe.REFUSED:
            self._go_down()
        elif report.probe is Probe.BUSY:
            self._missed_probes = 0
        else:
            self._missed_probes += MISSED_PROBES_TO_DOWN if report.probe is Probe.STALLED else 1
            if self.stopped_answering:
                self._go_down()

    def _go_down(self) -> None:
        if self.health is Health.HEALTHY:
            self.health = Health.DOWN
        self.foreign_requests = 0  # No later report would take them off.

    def is_replaced_in(self, report: WorkerReport) -> bool:
        """Whether this healthy report is of another process or revision than the last."""
        if self.report.revision and report.revision not in ("", self.report.revision):
            return True
        if report.started is None and report.output_tokens is not None:
            # vLLM with several API servers tells no start time.
            return report.output_tokens < (self.report.output_tokens or 0)
        return report.started is not None and self._started not in (None, report.started)

    def _come_up(self, report: WorkerReport, now: float) -> None:
        self._missed_probes = 0
        restarted = self.is_replaced_in(report)
        self.restarts += restarted
        if restarted or self.health is Health.DOWN:
            self.prefixes.clear()
            self._held = {leg: (None, tokens) for leg, (_, tokens) in self._held.items()}
            self.latency.retries = self.latency.failed_in_a_row = 0
            self.breaker = Breaker()
            self.whole_only_until = None
        self.report = report
        self.health = HEALTHY
        self._started = report.started or self._started
        if report.models is not None:
            self.models, self.context_tokens = report.models, report.context_tokens or inf
        self._reported_kv = report.kv or self._reported_kv
        self.kv = _overlay(self._reported_kv, self.spec.kv)
        self._note_load(report, now)

    def _note_load(self, report: WorkerReport, now: float) -> None:
        self.kv_tokens = report.kv_tokens or self.kv_tokens
        prompts, batch = self.latency.prompts, self.latency.batch
        # A report tells of some moment since the one before it.
        booked = self.prefixes.pinned + self._private_tokens
        booked -= sum([self._held[leg][1] for leg in self._reserved])
        least, self._booked_at_report = min(booked, self._booked_at_report), booked
        if report.kv_usage is not None:
            self.kv_usage = report.kv_usage
        if report.kv_usage is not None and report.kv_tokens:
            unbooked = report.kv_usage * report.kv_tokens - least
            self._unbooked_tokens += int((unbooked - self._unbooked_tokens) * tuning.NOISE)
        usable = int(self.kv_tokens * tuning.KV_SHARE)
        self.kv_headroom = int(self.kv_tokens * self.prefixes.reuse * tuning.GROWTH_SHARE)
        self.kv_room = usable - self._private_tokens - self._unbooked_tokens
        # So it may count our own requests that have since ended, or begun.
        self.foreign_requests = batch.foreign = max(0, (report.requests or 0) - self._peak_inflight)
        batch.update()
        waiting = report.waiting or 0
        unseen = max(0, waiting - self._peak_unstarted)
        self.latency.note_report(unseen, waiting, report.prompt_tokens, now)
        self._peak_inflight = len(self.legs)
        self._peak_unstarted = prompts.unstarted + len(batch.handed)


def _overlay(reported: KvClaim, declared: KvClaim | None) -> KvClaim:
    """The operator's word wins: an engine's metrics cannot tell e4m3fn from e4m3fnuz."""
    if declared is None:
        return reported
    stated = {f.name: value for f in fields(declared) if (value := getattr(declared, f.name))}
    return replace(reported, **stated)
