"""Probes one pair of workers until there is a verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random
from statistics import median

from pdrouter.pair_probe.compare import Answer, Comparison, compare_answers
from pdrouter.pair_probe.findings import Finding, ProbeTimes, Verdict
from pdrouter.pair_probe.pairs import Pair, ProbedWorker, references_for
from pdrouter.pair_probe.probe import (
    LINK_REMEDY,
    ProbeEnded,
    Run,
    request_for,
    run_split,
    run_whole,
)
from pdrouter.pair_probe.prompts import SHORT_WORDS, Recall, long_words, recall

# docs/doctor.md has the measurements behind these. A pair's noise is the distance between its two
# workers' whole answers. A sound split answer lies between those, so within half of it from one.
LEAST_TOLERANCE = 0.04
NOISE_SHARE = 0.5
NOISE_SHARE_IF_UNLIKE = 2.5  # KV that is rounded again, or read by other weights, lies farther.
MOST_TOLERANCE = 0.25
MOST_TOLERANCE_FOR_UNLIKE_WEIGHTS = 0.5
MOST_NOISE = 0.5  # Beyond it, the prefill worker does not run the decode worker's model.

# A pass needs more than one position, because SGLang's first token comes from the prefill worker.
MIN_POSITIONS = 3
PASSES_PER_ALARM = 2  # For each length of prompt, on top of the first.
ALARMS_FOR_WRONG = 3
MAX_PROBES = 10
MOST_TOKENS_PER_WORD = 3

WRONG_REMEDY = (
    "Give both the same weights, KV dtype and KV scales. `fp8` is e4m3fn on NVIDIA and MI350X but "
    "e4m3fnuz on MI300X, and stock engines do not convert. If the weights are quantized "
    "differently on purpose, give the pools different `weights` labels"
)
KNOWN_ANSWER_REMEDY = (
    "Give both the same weights, KV dtype and KV scales. If the model cannot repeat a list of "
    "words, add a server of it that serves whole, with the role `both`, to compare with"
)


@dataclass(frozen=True)
class Probe:
    """One prompt."""

    task: Recall
    split: Run
    whole: Run | None  # None if it was judged by its known answer.
    comparison: Comparison
    tolerance: float
    noise: float | None = None

    @property
    def is_alarm(self) -> bool:
        return self.comparison.distance > self.tolerance


async def judge(
    pair: Pair, others: Sequence[ProbedWorker], rng: Random, seconds: float, was_wrong: bool = False
) -> Finding:
    """`seconds` limits each call to a worker. One of the `others` may serve as the reference."""
    trial = Trial(pair, references_for(pair, others), seconds)
    try:
        try:
            return await trial.run(rng, was_wrong)
        except ProbeEnded as stop:
            if stop.status != 400 or not trial.references:
                raise
            # An engine may be set to refuse log-probabilities.
            return await replace(trial, logprobs=False).run(rng, was_wrong)
    except ProbeEnded as stop:
        return stop.finding


@dataclass(frozen=True)
class Trial:
    pair: Pair
    references: Sequence[ProbedWorker]
    seconds: float
    logprobs: bool = True

    async def run(self, rng: Random, was_wrong: bool) -> Finding:
        contexts = (worker.context_tokens for worker in (*self.pair, *self.references))
        wanted = long_words(self.pair.prefill.kv.windows)
        longest = min([wanted, *(n // MOST_TOKENS_PER_WORD for n in contexts if n)])
        passes = []
        for words in sorted({SHORT_WORDS, max(SHORT_WORDS, longest)}):
            passes += await self._pass(words, rng, was_wrong)
        known = "whole ones" if self.references else "the known ones"
        return _measured(Verdict.OK, f"split answers match {known}", None, passes)

    async def _pass(self, words: int, rng: Random, was_wrong: bool) -> list[Probe]:
        """The probes that passed, once there are enough. An earlier verdict counts as an alarm."""
        passes: list[Probe] = []
        alarms: list[Probe] = []
        remedy = WRONG_REMEDY if self.references else KNOWN_ANSWER_REMEDY
        for _ in range(MAX_PROBES):
            latest = await self.probe(recall(rng, words))
            if latest.is_alarm:
                alarms.append(latest)
            else:
                _require_kv_moved(self.pair.decode, latest.split)
                if latest.comparison.positions >= MIN_POSITIONS:
                    passes.append(latest)
            if len(passes) > PASSES_PER_ALARM * (len(alarms) + was_wrong):
                return passes
            if len(alarms) >= ALARMS_FOR_WRONG:
                await self._require_steady(latest)
                known = "whole ones" if self.references else "the known ones"
                detail = (
                    f"split answers differ from {known} on {len(alarms)} prompts of {words} words"
                )
                raise ProbeEnded(_measured(Verdict.WRONG, detail, remedy, alarms))
        detail = f"of {MAX_PROBES} prompts, {len(passes)} passed and {len(alarms)} were alarms"
        raise ProbeEnded(Finding(Verdict.UNJUDGED, detail, f"If this stays: {remedy}"))

    async def probe(self, task: Recall) -> Probe:
        """Whole goes first. An engine that ignores salts then moves no KV, which shows; the other
        way round it would answer both from the same bad KV, and agree with itself."""
        body = request_for(self.pair.model, task.prompt, self.logprobs and bool(self.references))
        if not self.references:
            split = await run_split(self.pair, body, self.seconds)
            said = split.answer.text.split()[:MIN_POSITIONS] if split.answer else None
            distance = float(said != task.answer[:MIN_POSITIONS])
            return Probe(task, split, None, Comparison(distance, MIN_POSITIONS), 0.0)
        whole = await self._whole(task)
        split = await run_split(self.pair, body, self.seconds)
        comparison = compare_answers(whole.answer, split.answer)
        probe = Probe(task, split, whole, comparison, self._most_tolerance)
        # Rounding on the wire shows in neither whole answer, so their noise would leave it out.
        if len(self.references) == 1 or self.pair.prefill.kv.rounds:
            return probe
        if comparison.distance <= LEAST_TOLERANCE:
            return replace(probe, tolerance=LEAST_TOLERANCE)
        # Under the split run's salt, the prefill worker answers from the very KV that it sent.
        other = await run_whole(self.references[1], body, self.seconds)
        return self._allow_for_noise(probe, whole.answer, other.answer)

    def _allow_for_noise(self, probe: Probe, one: Answer | None, other: Answer | None) -> Probe:
        noise, comparison = compare_answers(one, other).distance, probe.comparison
        if noise <= MOST_NOISE:
            comparison = min(comparison, compare_answers(other, probe.split.answer))
        forms = {(w.kv.dtype, w.kv.scales_digest, w.server.pool.weights) for w in self.pair}
        share = NOISE_SHARE if len(forms) == 1 else NOISE_SHARE_IF_UNLIKE
        tolerance = min(LEAST_TOLERANCE + share * noise, self._most_tolerance)
        return replace(probe, comparison=comparison, tolerance=tolerance, noise=noise)

    @property
    def _most_tolerance(self) -> float:
        weights = {worker.server.pool.weights for worker in (*self.pair, *self.references)}
        return MOST_TOLERANCE if len(weights) == 1 else MOST_TOLERANCE_FOR_UNLIKE_WEIGHTS

    async def _whole(self, task: Recall) -> Run:
        body = request_for(self.pair.model, task.prompt, self.logprobs)
        return await run_whole(self.references[0], body, self.seconds)

    async def _require_steady(self, alarm: Probe) -> None:
        """The handoff is to blame only if the reference agrees with itself."""
        if alarm.whole is None:
            return
        again = await self._whole(alarm.task)
        distance, positions = compare_answers(alarm.whole.answer, again.answer)
        if distance > self._most_tolerance or not positions:
            name = self.references[0].name
            detail = f"{name} does not repeat its own answer to a prompt served whole"
            remedy = "Check that worker alone, at temperature 0"
            raise ProbeEnded(Finding(Verdict.UNJUDGED, detail, remedy))


def _require_kv_moved(decode: ProbedWorker, split: Run) -> None:
    """A decode worker that computes the prompt itself answers correctly, and proves nothing."""
    assert split.answer is not None
    # An engine may compute the last, partial block itself.
    received, enough = split.received, max(1, split.answer.prompt_tokens / 2)
    if received is None:
        # Under a new salt, whatever it found in its cache came from the prefill worker.
        if decode.spec.serves_whole and split.answer.cached_tokens < enough:
            detail = f"neither the metrics nor the usage of {decode.name} show whether KV moved"
            remedy = "Let it serve /metrics (in vLLM, drop --disable-log-stats)"
            raise ProbeEnded(Finding(Verdict.UNJUDGED, detail, remedy))
    elif received.failures > 0:
        detail = f"{decode.name} answered, but counted a failed KV transfer"
        raise ProbeEnded(Finding(Verdict.FAILED, detail, LINK_REMEDY))
    elif received.tokens < enough:
        detail = f"no KV moved: {decode.name} computed the prompt itself"
        remedy = "Start it with the prefill worker's KV connector (in vLLM, --kv-transfer-config)"
        raise ProbeEnded(Finding(Verdict.FAILED, detail, remedy))


def _measured(verdict: Verdict, detail: str, remedy: str | None, probes: list[Probe]) -> Finding:
    last = probes[-1]  # The first also pays for the workers' handshake.
    received = last.split.received
    transfer_seconds = transfer_bytes = None
    if received and received.transfers > 0:
        transfer_seconds = received.seconds / received.transfers
        transfer_bytes = received.size / received.transfers
    whole_seconds = last.whole.seconds if last.whole else None
    times = ProbeTimes(whole_seconds, last.split.seconds, transfer_seconds, transfer_bytes)
    if last.whole is None:
        return Finding(verdict, detail, remedy, timing=times)
    distance = median(probed.comparison.distance for probed in probes)
    tolerance = median(probed.tolerance for probed in probes)
    detail = f"{detail} (distance {distance:.2f}, tolerance {tolerance:.2f})"
    return Finding(verdict, detail, remedy, distance, tolerance, times)
