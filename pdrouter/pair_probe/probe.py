"""One probe: one prompt served whole and then split, with proof that its KV moved."""

import asyncio
import contextlib
import re
import secrets
import time
from dataclasses import dataclass

from pdrouter.engines.base import Api, Body, Handoff, Message, NoHandoff
from pdrouter.pair_probe import calls
from pdrouter.pair_probe.calls import CallFailed
from pdrouter.pair_probe.compare import ALTERNATIVES, Answer, NotANumber, read_answer
from pdrouter.pair_probe.findings import Finding, Verdict
from pdrouter.pair_probe.pairs import Endpoint, Pair
from pdrouter.pair_probe.prompts import ANSWER_TOKENS
from pdrouter.pair_probe.transfer_counters import Receipts, read_receipts

RELEASE_SECONDS = 2.0
# vLLM updates its metrics after it has answered.
METRICS_DELAYS_SECONDS = (0.0, 0.1, 0.4, 1.5)
# vLLM cannot write a NaN as JSON, and answers with this error instead.
NAN_ERROR = re.compile(r"float values are not JSON compliant")
NO_FAULT_OF_THE_PAIR = (401, 403, 429, 503)

KEY_REMEDY = "Give the pool its `api_key`, or pass --worker-api-key"
LINK_REMEDY = (
    "Read the decode worker's log. It must reach the prefill worker's KV port "
    "(VLLM_NIXL_SIDE_CHANNEL_HOST, or --advertise-host), and both need the same engine version, "
    "model string, attention backend and transport"
)


class Inconclusive(Exception):
    """The probe ended before there were two answers to compare."""

    def __init__(self, verdict: Verdict, detail: str, remedy: str) -> None:
        super().__init__(detail)
        self.finding = Finding(verdict, detail, remedy)


@dataclass(frozen=True)
class Run:
    answer: Answer | None  # None if the model's output was NaN.
    seconds: float
    received: Receipts | None = None  # During a split run, if the decode worker tells.


def request_for(model: str | None, prompt: str) -> Body:
    """Each has its own salt, so no run finds the prompt in a cache or leaves it in a client's."""
    body: Body = {
        "prompt": prompt,
        "max_tokens": ANSWER_TOKENS,
        "temperature": 0,
        "ignore_eos": True,
        "logprobs": ALTERNATIVES,
        "cache_salt": secrets.token_hex(16),
    }
    return body if model is None else body | {"model": model}


async def run_whole(worker: Endpoint, body: Body, seconds: float) -> Run:
    message = worker.server.dialect.whole(Api.COMPLETIONS, body, _request_id(), worker.peer)
    began = time.monotonic()
    try:
        answer = await _answer(worker, message, seconds)
    except CallFailed as failure:
        remedy = "It must serve /v1/completions with `logprobs`. Read its log"
        raise Inconclusive(
            Verdict.UNJUDGED,
            f"{worker.name}, asked to serve the prompt whole, {failure}",
            KEY_REMEDY if failure.status in (401, 403) else remedy,
        ) from None
    return Run(answer, time.monotonic() - began)


async def run_split(pair: Pair, body: Body, seconds: float) -> Run:
    prefill, decode = pair
    nonce = secrets.randbits(63)
    handoff = Handoff(Api.COMPLETIONS, body, _request_id(), nonce, prefill.peer, decode.peer)
    legs = _together if decode.spec.legs_together else _in_turn
    before = await _receipts(decode, seconds)
    began = time.monotonic()
    answer = await legs(pair, handoff, seconds)
    took = time.monotonic() - began
    return Run(answer, took, before and await _received_since(before, decode, seconds))


async def _in_turn(pair: Pair, handoff: Handoff, seconds: float) -> Answer | None:
    handle = await _prefill(pair.prefill, handoff, seconds)
    try:
        return await _decode(pair.decode, handoff, handle, seconds)
    except BaseException:
        # The decode worker may not have seen the handle, and a second release is harmless.
        await _release(pair.decode, handoff, handle)
        raise


async def _release(via: Endpoint, handoff: Handoff, handle: object) -> None:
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
        return None if failure.status in (None, 429, 503) else False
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


async def _prefill(worker: Endpoint, handoff: Handoff, seconds: float) -> object:
    dialect = worker.server.dialect
    try:
        reply = await calls.post(worker.server, handoff.api, dialect.prefill(handoff), seconds)
        return dialect.read_prefill(handoff, reply).handle
    except CallFailed as failure:
        remedy = "Read its log, and check that the fleet names the connector that it runs"
        raise _leg_failed(f"the prefill worker {worker.name}", failure, remedy) from None
    except NoHandoff as error:
        cause, _, remedy = str(error).partition(". ")
        raise Inconclusive(Verdict.FAILED, cause, remedy or f"Read {worker.name}'s log") from None


async def _decode(
    worker: Endpoint, handoff: Handoff, handle: object, seconds: float
) -> Answer | None:
    try:
        return await _answer(worker, worker.server.dialect.decode(handoff, handle), seconds)
    except CallFailed as failure:
        raise _leg_failed(f"the decode worker {worker.name}", failure, LINK_REMEDY) from None


def _leg_failed(who: str, failure: CallFailed, remedy: str) -> Inconclusive:
    if failure.status not in NO_FAULT_OF_THE_PAIR:
        return Inconclusive(Verdict.FAILED, f"{who} {failure}", remedy)
    remedy = KEY_REMEDY if failure.status in (401, 403) else "Try again when it is less busy"
    return Inconclusive(Verdict.UNJUDGED, f"{who} {failure}", remedy)


async def _answer(worker: Endpoint, message: Message, seconds: float) -> Answer | None:
    try:
        return read_answer(await calls.post(worker.server, Api.COMPLETIONS, message, seconds))
    except NotANumber:
        return None
    except ValueError:
        raise CallFailed("answered 200 with something that is not a completion") from None
    except CallFailed as failure:
        if NAN_ERROR.search(str(failure)):
            return None
        raise


async def _receipts(worker: Endpoint, seconds: float) -> Receipts | None:
    try:
        return read_receipts(await calls.get(worker.server, "/metrics", seconds), worker.peer.rank)
    except CallFailed:
        return None


async def _received_since(before: Receipts, worker: Endpoint, seconds: float) -> Receipts | None:
    gained = None
    for delay in METRICS_DELAYS_SECONDS:
        await asyncio.sleep(delay)
        after = await _receipts(worker, seconds)
        gained = after and after.since(before)
        if gained is None or gained.tokens or gained.failures:
            break
    return gained


def _request_id() -> str:
    return f"pdrouter-probe-{secrets.token_hex(8)}"
