"""Probes one pair of workers until there is a verdict."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from statistics import median

from pdrouter.pair_probe.compare import Comparison, compare
from pdrouter.pair_probe.findings import Finding, Timing, Verdict
from pdrouter.pair_probe.pairs import Endpoint, Pair, reference_for
from pdrouter.pair_probe.probe import (
    LINK_REMEDY,
    Inconclusive,
    Run,
    request_for,
    run_split,
    run_whole,
)
from pdrouter.pair_probe.prompts import recall_prompt

TOLERANCE = 0.25  # docs/doctor.md has the measurements behind it.
TOLERANCE_FOR_UNLIKE_WEIGHTS = 0.5
# A pass needs more than one position, because SGLang's first token comes from the prefill worker.
MIN_POSITIONS = 3
PASSES_FOR_OK = 2  # And as many again for each alarm.
ALARMS_FOR_WRONG = 3
MAX_PROBES = 6

WRONG_REMEDY = (
    "Give both the same weights, KV dtype and KV scales. `fp8` is e4m3fn on NVIDIA and MI350X but "
    "e4m3fnuz on MI300X, and stock engines do not convert. If the weights are quantized "
    "differently on purpose, give the pools different `weights` labels"
)


@dataclass(frozen=True)
class Probe:
    prompt: str
    whole: Run
    split: Run

    @property
    def comparison(self) -> Comparison:
        if self.whole.answer is None or self.split.answer is None:
            return Comparison(1.0, 1)
        return compare(self.whole.answer.steps, self.split.answer.steps)


def tolerance_for(*workers: Endpoint) -> float:
    alike = len({worker.server.pool.weights for worker in workers}) == 1
    return TOLERANCE if alike else TOLERANCE_FOR_UNLIKE_WEIGHTS


async def probe(pair: Pair, reference: Endpoint, prompt: str, seconds: float) -> Probe:
    """Whole goes first. An engine that ignores salts then moves no KV, which shows; the other
    way round it would answer both from the same bad KV, and agree with itself."""
    whole = await run_whole(reference, request_for(pair.model, prompt), seconds)
    return Probe(prompt, whole, await run_split(pair, request_for(pair.model, prompt), seconds))


async def judge(pair: Pair, fleet: Sequence[Endpoint], rng: Random, seconds: float) -> Finding:
    """`seconds` limits each call to a worker."""
    reference = reference_for(pair, fleet)
    try:
        if reference is not None:
            return await _judge_against(reference, pair, rng, seconds)
        split = await run_split(pair, request_for(pair.model, recall_prompt(rng)), seconds)
        _require_kv_moved(pair, split)
    except Inconclusive as stop:
        return stop.finding
    return Finding(
        Verdict.UNJUDGED,
        "the handoff works, but no worker can serve the prompt whole to compare with",
        "List one server of this model that is not in prefill or decode mode, with the role `both`",
    )


async def _judge_against(reference: Endpoint, pair: Pair, rng: Random, seconds: float) -> Finding:
    tolerance = tolerance_for(reference, *pair)
    passes: list[Probe] = []
    alarms: list[Probe] = []
    for _ in range(MAX_PROBES):
        latest = await probe(pair, reference, recall_prompt(rng), seconds)
        distance, positions = latest.comparison
        if distance > tolerance:
            alarms.append(latest)
        else:
            _require_kv_moved(pair, latest.split)
            _require_logprobs(latest)
            if positions >= MIN_POSITIONS:
                passes.append(latest)
        if len(passes) >= PASSES_FOR_OK * (1 + len(alarms)):
            return _measured(Verdict.OK, "split answers match whole ones", None, passes, tolerance)
        if len(alarms) >= ALARMS_FOR_WRONG:
            await _require_steady(reference, pair, latest, tolerance, seconds)
            detail = f"split answers differ from whole ones on {len(alarms)} prompts"
            return _measured(Verdict.WRONG, detail, WRONG_REMEDY, alarms, tolerance)
    return Finding(
        Verdict.UNJUDGED,
        f"of {MAX_PROBES} prompts, {len(passes)} passed and {len(alarms)} were over the tolerance",
        f"Run it again. If this stays: {WRONG_REMEDY}",
    )


def _require_logprobs(probed: Probe) -> None:
    if not probed.comparison.positions:
        raise Inconclusive(
            Verdict.UNJUDGED,
            "the handoff works, but the answers have no log-probabilities to compare",
            "Let the workers return `logprobs` (in vLLM, --max-logprobs 5 or more)",
        )


def _require_kv_moved(pair: Pair, split: Run) -> None:
    """A decode worker that computes the prompt itself answers correctly, and proves nothing."""
    decode, received = pair.decode, split.received
    if received is None:
        if (
            decode.spec.serves_whole
        ):  # Otherwise it cannot compute a prompt, so its answer is proof.
            raise Inconclusive(
                Verdict.UNJUDGED,
                f"the metrics of {decode.name} do not show whether KV moved",
                "Let it serve /metrics (in vLLM, drop --disable-log-stats)",
            )
    elif received.failures > 0:
        detail = f"{decode.name} answered, but counted a failed KV transfer"
        raise Inconclusive(Verdict.FAILED, detail, LINK_REMEDY)
    # An engine may compute the last, partial block itself.
    elif received.tokens < max(1, split.answer.prompt_tokens / 2 if split.answer else 0):
        raise Inconclusive(
            Verdict.FAILED,
            f"no KV moved: {decode.name} computed the prompt itself",
            "Start it with the prefill worker's KV connector (in vLLM, --kv-transfer-config)",
        )


async def _require_steady(
    reference: Endpoint, pair: Pair, alarm: Probe, tolerance: float, seconds: float
) -> None:
    """The handoff is to blame only if the reference agrees with itself."""
    again = await run_whole(reference, request_for(pair.model, alarm.prompt), seconds)
    distance, positions = Probe(alarm.prompt, alarm.whole, again).comparison
    if distance > tolerance or not positions:
        raise Inconclusive(
            Verdict.UNJUDGED,
            f"{reference.name} does not repeat its own answer to a prompt served whole",
            "Check that worker alone, at temperature 0",
        )


def _measured(
    verdict: Verdict, detail: str, remedy: str | None, probes: list[Probe], tolerance: float
) -> Finding:
    distance = median(probed.comparison.distance for probed in probes)
    last = probes[-1]  # The first also pays for the workers' handshake.
    received = last.split.received
    transfer_seconds = transfer_bytes = None
    if received and received.transfers > 0:
        transfer_seconds = received.seconds / received.transfers
        transfer_bytes = received.size / received.transfers
    timing = Timing(last.whole.seconds, last.split.seconds, transfer_seconds, transfer_bytes)
    detail = f"{detail} (distance {distance:.2f}, tolerance {tolerance:g})"
    return Finding(verdict, detail, remedy, distance, tolerance, timing)
