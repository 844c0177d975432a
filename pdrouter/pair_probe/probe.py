"""The runs of a probe: one prompt served whole, or split with a count of the KV that moved."""

import asyncio
import contextlib
import secrets
import time
from dataclasses import dataclass

from pdrouter.engines.base import Api, Body, Handoff, Message, NoHandoff
from pdrouter.engines.vllm_load import NAN_ERROR, TransferCounters, read_transfer_counters
from pdrouter.pair_probe import calls
from pdrouter.pair_probe.calls import CallFailed
from pdrouter.pair_probe.compare import ALTERNATIVES, Answer, NotANumber, read_answer
from pdrouter.pair_probe.findings import Finding, Verdict
from pdrouter.pair_probe.pairs import Pair, ProbedWorker
from pdrouter.pair_probe.prompts import ANSWER_TOKENS

RELEASE_SECONDS = 2.0
# vLLM updates its metrics after it has answered.
METRICS_DELAYS_SECONDS = (0.0, 0.1, 0.4, 1.5)
KEY_REFUSED = (401, 403)
BUSY = (429, 503)

KEY_REMEDY = (
    "The probe cannot use a client's key. Give the pool its `api_key`, or pass --worker-api-key, "
    "and list the clients' keys in `api_keys`"
)
LINK_REMEDY = (
    "Read the decode worker's log. It must reach the prefill worker's KV port "
    "(VLLM_NIXL_SIDE_CHANNEL_HOST, or --advertise-host), and both need the same engine version, "
    "model string, attention backend and transport"
)


class ProbeEnded(Exception):
    """The pair has not passed, and more prompts would not change that."""

    def __init__(self, finding: Finding, status: int | None = None) -> None:
        super().__init__(finding.detail)
        self.finding = finding
        self.status = status  # Of the reply that ended it.


@dataclass(frozen=True)
class Run:
    answer: Answer | None  # None if the model's output was NaN.
    seconds: float
    received: TransferCounters | None = None  # During a split run, if the decode worker tells.


def request_for(model: str | None, prompt: str, logprobs: bool = False) -> Body:
    """Each has its own salt, so no run finds the prompt in a cache or leaves it in a client's."""
    body: Body = {
        "prompt": prompt,
        "max_tokens": ANSWER_TOKENS,
        "temperature": 0,
        "ignore_eos": True,
        "cache_salt": secrets.token_hex(16),
    }
    if logprobs:
        body["logprobs"] = ALTERNATIVES
    return body if model is None else body | {"model": model}


async def run_whole(worker: ProbedWorker, body: Body, seconds: float) -> Run:
    message = worker.server.dialect.whole(Api.COMPLETIONS, body, _request_id(), worker.peer)
    began = time.monotonic()
    try:
        answer = await _answer(worker, message, seconds)
    except CallFailed as failure:
        detail = f"{worker.name}, asked to serve the prompt whole, {failure}"
        keyed = failure.status in KEY_REFUSED
        remedy = KEY_REMEDY if keyed else "It must serve /v1/completions. Read its log"
        raise ProbeEnded(Finding(Verdict.UNJUDGED, detail, remedy), failure.status) from None
    return Run(answer, time.monotonic() - began)


async def run_split(pair: Pair, body: Body, seconds: float) -> Run:
    prefill, decode = pair
    nonce = secrets.randbits(63)
    handoff = Handoff(Api.COMPLETIONS, body, _request_id(), nonce, prefill.peer, decode.peer)
    legs = _together if decode.spec.legs_together else _in_turn
    before = await _counters(decode, seconds)
    began = time.monotonic()
    answer = await legs(pair, handoff, seconds)
    took = time.monotonic() - began
    return Run(answer, took, answer and before and await _received_since(before, decode, seconds))


async def _in_turn(pair: Pair, handoff: Handoff, seconds: float) -> Answer | None:
    handle = await _prefill(pair.prefill, handoff, seconds)
    try:
        return await _decode(pair.decode, handoff, handle, seconds)
    except BaseException:
        # The decode worker may not have seen the handle, and a second release is harmless.
        await _release(pair.decode, handoff, handle)
        raise


async def _release(via: ProbedWorker, handoff: Handoff, handle: object) -> None:
    if via.spec.can_release:
        api, message = via.server.dialect.release(handoff, handle)
        with contextlib.suppress(CallFailed):  # Success is a 404.
            await calls.post(via.server, api, message, RELEASE_SECONDS)


async def has_connector(pair: Pair, prompt: str, seconds: float) -> bool | None:
    """Whether the first worker hands KV over, which a plain replica does not. None if unsure."""
    worker, other = pair
    if worker.spec.legs_together:  # No such connector is a default, so the operator named it.
        return True
    body, nonce = request_for(pair.model, prompt), secrets.randbits(63)
    handoff = Handoff(Api.COMPLETIONS, body, _request_id(), nonce, worker.peer, other.peer)
    dialect = worker.server.dialect
    try:
        reply = await calls.post(worker.server, handoff.api, dialect.prefill(handoff), seconds)
        handle = dialect.read_prefill(handoff, reply).handle
    except NoHandoff:
        return False
    except CallFailed as failure:
        return False if failure.status in (400, 404) else None  # 404: it generates no text.
    await _release(other, handoff, handle)
    return True


async def _together(pair: Pair, handoff: Handoff, seconds: float) -> Answer | None:
    """If one leg fails the other is closed, or it would wait for minutes."""
    try:
        async with asyncio.TaskGroup() as legs:
            legs.create_task(_prefill(pair.prefill, handoff, seconds))
            decoding = legs.create_task(_decode(pair.decode, handoff, None, seconds))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return decoding.result()


async def _prefill(worker: ProbedWorker, handoff: Handoff, seconds: float) -> object:
    dialect = worker.server.dialect
    try:
        reply = await calls.post(worker.server, handoff.api, dialect.prefill(handoff), seconds)
        return dialect.read_prefill(handoff, reply).handle
    except CallFailed as failure:
        remedy = "Read its log, and check that the fleet names the connector that it runs"
        raise _leg_failed(f"the prefill worker {worker.name}", failure, remedy) from None
    except NoHandoff as error:
        cause, _, remedy = str(error).partition(". ")
        remedy = remedy or f"Read {worker.name}'s log"
        raise ProbeEnded(Finding(Verdict.FAILED, cause, remedy)) from None


async def _decode(
    worker: ProbedWorker, handoff: Handoff, handle: object, seconds: float
) -> Answer | None:
    try:
        return await _answer(worker, worker.server.dialect.decode(handoff, handle), seconds)
    except CallFailed as failure:
        raise _leg_failed(f"the decode worker {worker.name}", failure, LINK_REMEDY) from None


def _leg_failed(who: str, failure: CallFailed, remedy: str) -> ProbeEnded:
    verdict = Verdict.FAILED
    if failure.status in KEY_REFUSED:
        verdict, remedy = Verdict.UNJUDGED, KEY_REMEDY
    elif failure.status in BUSY:
        verdict, remedy = Verdict.UNJUDGED, "Try again when it is less busy"
    return ProbeEnded(Finding(verdict, f"{who} {failure}", remedy), failure.status)


async def _answer(worker: ProbedWorker, message: Message, seconds: float) -> Answer | None:
    try:
        return read_answer(await calls.post(worker.server, Api.COMPLETIONS, message, seconds))
    except NotANumber:
        return None
    except ValueError:
        raise CallFailed("answered 200 with something that is not a completion") from None
    except CallFailed as failure:
        if NAN_ERROR in str(failure):
            return None
        raise


async def _counters(worker: ProbedWorker, seconds: float) -> TransferCounters | None:
    """A worker that cannot compute a prompt needs no proof that it did not."""
    if not worker.spec.serves_whole:
        return None
    try:
        metrics = await calls.get_load(worker.server, seconds)
    except CallFailed:
        return None
    return read_transfer_counters(metrics, worker.peer.rank)


async def _received_since(
    before: TransferCounters, worker: ProbedWorker, seconds: float
) -> TransferCounters | None:
    gained = None
    for delay in METRICS_DELAYS_SECONDS:
        await asyncio.sleep(delay)
        after = await _counters(worker, seconds)
        gained = after and after.since(before)
        if gained is None or gained.tokens or gained.failures:
            break
    return gained


def _request_id() -> str:
    return f"pdrouter-probe-{secrets.token_hex(8)}"
