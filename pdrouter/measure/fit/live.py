"""Asks a live worker about its memory, times bursts of requests on it, and fits a profile."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from msgspec import structs

from kvtransfer.format import KvClaim, KvDtype
from pdrouter.engines.models import context_tokens
from pdrouter.engines.vllm_nixl import NixlPull
from pdrouter.errors import UsageError
from pdrouter.hardware.profile import Profile, Stated
from pdrouter.measure.client.endpoint import Client, Endpoint, connect
from pdrouter.measure.client.loops import open_loop
from pdrouter.measure.client.sender import Options
from pdrouter.measure.fit.profile import Burst, Timed, bursts_for, fit
from pdrouter.measure.fit.report import Fitted, report_of
from pdrouter.simulate.setup import Machine

LEAST_INPUT_TOKENS = 64
USUAL_INPUT_TOKENS = 2048
CONTEXT_MARGIN = 0.9  # A prompt's length is only known roughly before it is sent.
MAX_METRICS_BYTES = 16 << 20
MOST_KV_TOKENS = 1 << 32
MOST_KV_BYTES_PER_TOKEN = 10**9

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FitSettings:
    name: str
    base: Profile
    stated: Stated  # By the user. It outranks what the worker tells.
    input_tokens: int | None
    output_tokens: int
    concurrency: int
    repeats: int
    prefill_budget: int


async def fit_worker(endpoint: Endpoint, settings: FitSettings) -> Fitted:
    async with connect(endpoint) as client:
        metrics = await client.get(NixlPull.load_path, MAX_METRICS_BYTES)
        base = _described(client, metrics, settings)
        room = min(base.context_tokens, base.kv_tokens)
        room = int(room * CONTEXT_MARGIN) - settings.output_tokens
        longest = settings.input_tokens or min(USUAL_INPUT_TOKENS, room)
        if not LEAST_INPUT_TOKENS <= longest <= room:
            raise UsageError(
                f"the worker has room for prompts of about {max(0, room):,} tokens. "
                "Lower --input-tokens or --output-tokens."
            )
        bursts = bursts_for(longest, settings.output_tokens, settings.concurrency)
        observed, warnings = await _time_bursts(client, bursts, settings.repeats)
    worker = Machine("worker", base, prefill_budget=settings.prefill_budget)
    is_built_in = b"\npdrouter_worker_info{" in metrics
    profile, predicted = fit(replace(worker, samples_with_prefill=not is_built_in), observed)
    basis = "emulated" if client.emulated else "measured"
    return report_of(basis, profile, observed, predicted, warnings)


def _described(client: Client, metrics: bytes, settings: FitSettings) -> Profile:
    """A server that is not vLLM's kind may tell nothing."""
    base, given = settings.base, settings.stated
    loads = list(NixlPull().read_load(metrics).values())
    if len(loads) > 1:
        raise _not_one_worker(client)
    tokens, size = (loads[0].kv_tokens, _bytes_per_token(loads[0].kv)) if loads else (None, None)
    stated = Stated(
        given.kv_tokens or (tokens and min(tokens, MOST_KV_TOKENS)),
        given.kv_bytes_per_token or (None if base.model else size),
        context_tokens(client.card),
        given.watts,
    )
    source = (
        f"Fitted by `pdrouter bench fit` on {datetime.now(UTC):%Y-%m-%d} to "
        f"{'an emulated' if client.emulated else 'a live'} worker of {(client.model or '?')[:200]}"
        f"{f', starting from {base.name}' if base.model else ''}."
    )
    return structs.replace(base, name=settings.name, basis="fitted", source=source, stated=stated)


def _bytes_per_token(kv: KvClaim | None) -> float | None:
    if not (kv and kv.layers and kv.kv_heads and kv.head_size and kv.dtype):
        return None
    size = 2 * kv.layers * kv.kv_heads * kv.head_size * KvDtype(kv.dtype).itemsize
    return min(size, MOST_KV_BYTES_PER_TOKEN)


async def _time_bursts(
    client: Client, bursts: Sequence[Burst], repeats: int
) -> tuple[list[Timed], list[str]]:
    """The middle one of each burst's repeats, and the load generator's warnings."""
    await _time(client, bursts[0], {})  # An engine's first request is slow.
    runs: list[list[Timed]] = [[] for _ in bursts]
    warnings: dict[str, str] = {}
    for repeat in range(1, repeats + 1):
        for burst, timed in zip(bursts, runs, strict=True):
            timed.append(await _time(client, burst, warnings))
            log.info("pass %d of %d: %s took %.3g s", repeat, repeats, burst, timed[-1].last_token)
    middle = (repeats - 1) // 2
    return [sorted(each, key=lambda t: t.last_token)[middle] for each in runs], [*warnings.values()]


async def _time(client: Client, burst: Burst, warnings: dict[str, str]) -> Timed:
    outcome = await open_loop(client, burst.requests, Options(label="fit"))
    warnings.update({text.partition(":")[0]: text for text in outcome.warnings})  # One a kind.
    if error := next((timing.error for timing in outcome.timings if timing.error), None):
        raise UsageError(
            f"{client.url} failed in a burst of {burst}: {error}. "
            "Read its log, or lower --input-tokens or --concurrency."
        )
    if len({name for t in outcome.timings for name in (t.prefill, t.decode) if name}) > 1:
        raise _not_one_worker(client)
    return Timed.of(outcome.timings)


def _not_one_worker(client: Client) -> UsageError:
    return UsageError(
        f"{client.url} spreads requests over several workers, and a profile describes one. "
        "Give one worker's own URL."
    )
