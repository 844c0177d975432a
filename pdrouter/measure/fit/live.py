"""Times bursts of requests on a live worker, and asks it about its memory."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import msgspec

from kvtransfer.format import KvClaim, KvDtype
from pdrouter.config.settings import PoolSettings, WorkerEntry
from pdrouter.config.workers import resolve
from pdrouter.errors import UsageError
from pdrouter.hardware.profile import Stated
from pdrouter.measure.client.endpoint import Client
from pdrouter.measure.client.loops import open_loop
from pdrouter.measure.client.sender import Options
from pdrouter.measure.fit.profile import Burst, Timed
from pdrouter.pair_probe import calls

ASK_SECONDS = 10.0
MOST_KV_TOKENS = 1 << 32
MOST_KV_BYTES_PER_TOKEN = 10**9

log = logging.getLogger(__name__)


class _Card(msgspec.Struct):
    id: str
    max_model_len: Annotated[int, msgspec.Meta(ge=1, le=1 << 24)] | None = None


class _Cards(msgspec.Struct):
    data: list[_Card]


@dataclass(frozen=True)
class Facts:
    """What an endpoint tells. A server that is not vLLM's kind may tell nothing."""

    stated: Stated
    is_built_in: bool


async def read_facts(client: Client) -> Facts:
    pool = PoolSettings("fit", api_key=client.endpoint.api_key, tls=client.endpoint.tls)
    server = resolve(pool, WorkerEntry(client.url), [])
    metrics, context = b"", None
    with contextlib.suppress(calls.CallFailed):
        metrics = await calls.get(server, server.dialect.load_path, ASK_SECONDS)
    with contextlib.suppress(calls.CallFailed, ValueError, RecursionError):
        cards = msgspec.json.decode(await calls.get(server, "/v1/models", ASK_SECONDS), type=_Cards)
        context = next((card.max_model_len for card in cards.data if card.id == client.model), None)
    loads = list(server.dialect.read_load(metrics).values())
    if len(loads) > 1:
        raise _not_one_worker(client)
    tokens, size = (loads[0].kv_tokens, _bytes_per_token(loads[0].kv)) if loads else (None, None)
    stated = Stated(tokens and min(tokens, MOST_KV_TOKENS), size, context)
    return Facts(stated, b"\npdrouter_worker_info{" in metrics)


def _bytes_per_token(kv: KvClaim | None) -> float | None:
    if not (kv and kv.layers and kv.kv_heads and kv.head_size and kv.dtype):
        return None
    size = 2 * kv.layers * kv.kv_heads * kv.head_size * KvDtype(kv.dtype).itemsize
    return min(size, MOST_KV_BYTES_PER_TOKEN)


async def time_bursts(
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
