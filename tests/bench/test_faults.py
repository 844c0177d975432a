import asyncio
import json
from contextlib import closing

import pytest

from bench import faults
from bench.harness.fleet import Kind, schedule
from bench.harness.link import Link
from bench.harness.questions import Question, Verdict, ask, judge
from pdrouter.engines.base import Api
from pdrouter.worker.emulated.language import expected_answer
from tests.bench.support import linux_only, report_of
from tests.engines.calls import QUIET

pytestmark = [linux_only, QUIET]
QUESTION = Question("q", "text", Api.COMPLETIONS, {"prompt": "one two"})
ANSWER = expected_answer("one two", 3)
USAGE = {"prompt_tokens": 2, "completion_tokens": 3, "total_tokens": 5}


def test_fault_run():
    size = "--requests 40 --rate 20 --faults 1 --prefill 1 --decode 2 --client-seconds 120"
    report = report_of("faults", f"--routers pdrouter {size}")
    run = report["routers"]["pdrouter"]
    assert run["verdicts"] == {"right": 40}
    assert (run["bills"]["billed"], run["bills"]["wrong_lines"]) == (
        run["bills"]["undisturbed"],
        [],
    )
    assert [own["requests"] for own in run["bills"]["billed"].values()] == [8] * 5
    assert len(run["right_by_kind"]) == 6
    assert [strike["kind"] for strike in run["strikes"]] == ["kill"]
    assert set(run["counts_at_rest"].values()) == {0}
    assert any("answers: right" in line for line in faults.render(report))


def test_a_schedule_is_seeded_and_has_every_kind_for_each_role():
    planned = schedule(1, 60, 100)
    assert planned == schedule(1, 60, 100) != schedule(2, 60, 100)
    assert len({(fault.kind, fault.role) for fault in planned}) == 2 * len(Kind)


def stream(text=ANSWER, last_id="a" * 16, finish="length", usage=USAGE, end="[DONE]"):
    events = [
        {"id": "a" * 16, "choices": [{"text": text[:4]}]},
        {"id": last_id, "choices": [{"text": text[4:], "finish_reason": finish}]},
        {"id": "a" * 16, "choices": [], "usage": usage},
    ]
    return "".join(f"data: {data}\n\n" for data in [*map(json.dumps, events), end] if data).encode()


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ({}, Verdict.RIGHT),
        ({"text": ANSWER[:-1]}, Verdict.WRONG_TEXT),
        ({"text": ANSWER[:-1] + "!"}, Verdict.WRONG_TEXT),
        ({"text": ANSWER[:4] + ANSWER}, Verdict.WRONG_TEXT),
        ({"last_id": "b" * 16}, Verdict.MALFORMED),
        ({"finish": None}, Verdict.WRONG_FINISH),
        ({"usage": None}, Verdict.WRONG_USAGE),
        ({"usage": USAGE | {"prompt_tokens": 3, "total_tokens": 6}}, Verdict.WRONG_USAGE),
        ({"end": None}, Verdict.CUT_SHORT),
        ({"end": '{"error": {"message": "died"}}'}, Verdict.ERROR_EVENT),
        ({"end": '{"id": "a", "cho'}, Verdict.MALFORMED),
    ],
)
def test_verdicts(change, verdict):
    assert judge(Api.COMPLETIONS, stream(**change), stream()).verdict is verdict


@pytest.mark.parametrize(
    ("change", "passes"),
    [
        ({}, True),
        ({"verdicts": {"right": 9, "timed_out": 1}}, False),
        ({"counts_at_rest": {"kvtransfer_leases": 1}}, False),
        ({"strikes": [{"live_requests": 0}]}, False),
        ({"strikes": []}, False),
        ({"bills": {"billed": {"a": 1}, "undisturbed": {"a": 2}, "wrong_lines": []}}, False),
        ({"bills": {"billed": {}, "undisturbed": {}, "wrong_lines": ["q1"]}}, False),
    ],
)
def test_what_fails_a_run(change, passes):
    run = {
        "verdicts": {"right": 10},
        "counts_at_rest": {"kvtransfer_leases": 0},
        "strikes": [{"live_requests": 2}],
        "bills": {"billed": {"a": 1}, "undisturbed": {"a": 1}, "wrong_lines": []},
    }
    assert faults.passes(run | change, faults=1) is passes


@pytest.mark.parametrize(
    ("cut", "seconds", "verdict"),
    [(Link.reset, 60, Verdict.CUT_SHORT), (Link.swallow, 0.2, Verdict.TIMED_OUT)],
)
async def test_a_cut_link_loses_answers_until_it_is_mended(cut, seconds, verdict):
    async def answer(reader, writer):
        with closing(writer):
            await reader.readuntil(QUESTION.request())
            writer.write(
                b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % len(stream()) + stream()
            )

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        with closing(Link(server.sockets[0].getsockname()[1])) as link:
            await link.mend()
            cut(link)
            assert (await ask(link.port, QUESTION, seconds)).verdict is verdict
            await link.mend()
            assert await ask(link.port, QUESTION, 60) == stream()
