"""What one request can make a worker hold or do at once."""

import asyncio
import json
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdrouter.worker.emulated.language import expected_answer
from pdrouter.worker.engine.choice import ENTRIES_A_TURN, MAX_UNSENT_ENTRIES, Delta, OutputQueue
from pdrouter.worker.engine.sampling import Sample
from pdrouter.worker.engine.scheduler import Scheduler, Sequence
from pdrouter.worker.engine.tokens import SharedTokens
from pdrouter.worker.errors import ApiError
from tests.support.processes import wait_until
from tests.worker.support import Worker

MIB = 1 << 20
LONG_PROMPT = " abc" * 120_000


@pytest.fixture(scope="module")
def worker():
    with Worker("--emulate", "instant") as worker:
        yield worker
        worker.wait_idle()
        assert "Traceback" not in worker.log


def peak_memory(worker):
    status = Path(f"/proc/{worker.process.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


def test_the_queue_limit_counts_choices_that_have_not_started(slow_profile):
    flags = "--emulate", slow_profile, "--max-num-seqs", 1, "--max-num-queued-reqs", 256
    body = {"prompt": "x", "max_tokens": 100_000}
    with Worker(*flags) as worker:
        for rounds in (1, 2):  # The second finds any place that the first did not give back.
            with ExitStack() as clients:
                clients.enter_context(worker.send(body))
                worker.wait_for("vllm:num_requests_running", 1)
                for _ in range(40):
                    clients.enter_context(worker.send(body | {"n": 128}))
                worker.wait_for("vllm:admission_rejections_total", 38 * rounds)
                worker.wait_for("vllm:num_requests_waiting", 2)
            worker.wait_idle()


def test_choices_share_a_long_prompt(worker):
    body = {"prompt": LONG_PROMPT, "max_tokens": 2}
    worker.answer(body)
    before = peak_memory(worker)
    choices = worker.answer(body | {"n": 128})["choices"]
    assert [choice["text"] for choice in choices] == [expected_answer(LONG_PROMPT, 2)] * 128
    assert peak_memory(worker) - before < 32 * MIB  # Copies of the prompt would take 117.


@pytest.mark.parametrize(
    "body",
    [
        {
            "messages": [{"role": "user", "content": "x"}],
            "max_tokens": 4000,
            "logprobs": True,
            "top_logprobs": 20,
        },
        {"prompt": LONG_PROMPT, "max_tokens": 1, "return_token_ids": True},
    ],
    ids=["logprobs", "prompt-ids"],
)
def test_a_reply_has_a_limit(worker, body):
    before = peak_memory(worker)
    reply = worker.post(body | {"n": 128})
    assert reply.status_code == 400
    assert "over the limit of 33554432 bytes" in reply.json()["error"]["message"]
    assert peak_memory(worker) - before < 96 * MIB
    worker.wait_idle()


def test_a_stream_that_falls_behind_ends_with_an_error_after_an_unbroken_start(worker):
    body = {"prompt": "x", "max_tokens": 100_000, "n": 128, "stream": True, "logprobs": 1}

    def failed():
        return worker.metric("vllm:request_success_total", finished_reason="error")

    before, text = failed(), ""
    with worker.http.stream("POST", "/v1/completions", json=body) as reply:
        wait_until(lambda: failed() == before + 128, 120)
        *events, error, _ = (line[6:] for line in reply.read().split(b"\n\n")[:-1])
    assert "fell 131072" in json.loads(error)["error"]["message"]
    for event in events:
        if b'"index":5,' in event:
            text += json.loads(event)["choices"][0]["text"]
    assert text == expected_answer("x", len(text) // 4) != ""


async def test_a_backlog_is_sent_in_turns():
    queue, turns = OutputQueue(), []
    while queue.put(Delta(0, Sample(1), "")):
        pass
    taken = 0
    while taken < MAX_UNSENT_ENTRIES:
        asyncio.get_running_loop().call_soon(turns.append, None)
        taken += len(await queue.take())
        assert taken == len(turns) * ENTRIES_A_TURN
    with pytest.raises(ApiError, match="behind"):
        await queue.take()


def test_long_prompts_are_admitted_over_several_steps():
    """Each is walked on the event loop, which must also answer /health."""
    scheduler, prompt = Scheduler(1 << 16, 16, 1024, 8192), [1] * 120_000
    for _ in range(6):
        scheduler.add(Sequence(SharedTokens(prompt), expects_kv=True))
    assert [len(scheduler.plan().admitted) for _ in range(4)] == [2, 2, 2, 0]


@given(st.integers(0, 4), st.integers(0, 4), st.slices(8), st.integers(-8, 7))
def test_shared_tokens_read_as_one_list(prompt, answer, part, at):
    whole = list(range(prompt + answer))
    shared, part = SharedTokens(whole[:prompt]), slice(part.start, part.stop)
    for token in whole[prompt:]:
        shared.append(token)
    assert (len(shared), shared[part]) == (len(whole), whole[part])
    if -len(whole) <= at < len(whole):
        assert shared[at] == whole[at]
