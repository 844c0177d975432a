import asyncio
from contextlib import closing

import pytest

from bench import relay_cost, relay_memory
from bench.harness.answers import KINDS
from bench.harness.client import Outcome
from bench.harness.pacer import LAST_CHUNK, chunk
from bench.harness.rig import Rig, rig_for
from bench.harness.routers import Launcher, Router
from tests.bench.support import linux_only, report_of, run

pytestmark = linux_only
TOKENS = 5


def test_cost_run():
    cases = "--only answers --only streams-64 --only prompt-1k --only prompt-10k --only latency"
    report = report_of("relay_cost", f"--routers none,pdrouter {cases} --size 0.02 --load 4000")
    figures = {name: case["figures"]["pdrouter"] for name, case in report["cases"].items()}
    assert report["passed"]
    assert figures["answers"]["cpu_us_per_token"] > 0
    assert figures["streams-64"]["cpu_us_per_token"] > 0
    assert figures["prompt-1k"]["cpu_us_per_request"] > 0
    assert "added_ttft_p99_ms" in figures["latency"]
    assert len(report["tenfold"]) == 1
    assert "Every byte arrived." in relay_cost.render(report)


async def test_every_kind_of_answer_arrives_as_the_worker_wrote_it(tmp_path):
    async with rig_for(Launcher(tmp_path), Router.PDROUTER) as rig:
        await rig.ask_all([rig.calls.new(10, 20, kind) for kind in KINDS], len(KINDS))
    assert rig.tally.outcomes == {Outcome.OK: 6}, (tmp_path / "pdrouter.log").read_text()


def test_memory_run():
    report = report_of("relay_memory", "--streams 40 --requests 100 --stalled 2")
    runs = {name: case["pdrouter"] for name, case in report["cases"].items()}
    assert [run["failures"] for run in runs.values()] == [{}, {}, {}]
    assert runs["streams"]["figures"]["open streams"] == 40
    assert runs["requests"]["figures"]["abandoned"] > 0
    assert runs["stalled"]["figures"]["streams pushed back"] == 2
    assert any("MiB at the peak" in line for line in relay_memory.render(report))


def test_a_missing_peer_is_a_usage_error():
    done = run("relay_cost", "--peer /no/such/router")
    assert done.returncode == 2
    assert "Pass --peer PATH" in done.stderr


@pytest.mark.parametrize(
    ("samples", "flat"),
    [
        pytest.param([50, 70] + [80] * 18, True, id="caches-fill-then-level"),
        pytest.param([80 + n for n in range(20)], False, id="steady-leak"),
    ],
)
def test_flatness(samples, flat):
    assert relay_memory.is_flat(samples) is flat


def framed(events):
    return b"".join(map(chunk, events)) + LAST_CHUNK


def replaced(old, new):
    return lambda events: framed(event.replace(old, new) for event in events)


@pytest.mark.parametrize(
    ("relay", "outcome"),
    [
        pytest.param(framed, Outcome.OK, id="untouched"),
        pytest.param(lambda e: framed([b"".join(e)]), Outcome.OK, id="merged"),
        pytest.param(lambda e: framed(bytes([b]) for b in b"".join(e)), Outcome.OK, id="bytewise"),
        pytest.param(replaced(b" w3", b" x3"), Outcome.WRONG_BYTES, id="wrong-byte"),
        pytest.param(replaced(b" w3", b"w3"), Outcome.WRONG_BYTES, id="missing-byte"),
        pytest.param(replaced(b"]\n\n", b"]\n"), Outcome.CUT_SHORT, id="missing-last-byte"),
        pytest.param(lambda e: framed(e[:2] + e[3:]), Outcome.WRONG_BYTES, id="lost-token"),
        pytest.param(lambda e: framed(e[:3] + e[2:]), Outcome.WRONG_BYTES, id="repeated-token"),
        pytest.param(lambda e: framed([*e, b"\n"]), Outcome.WRONG_BYTES, id="extra-byte"),
        pytest.param(lambda e: framed(e)[:-5], Outcome.CUT_SHORT, id="unfinished-body"),
    ],
)
async def test_the_client_checks_every_byte(relay, outcome):
    rig = Rig()
    call = rig.calls.new(10, TOKENS)

    async def answer(reader, writer):
        with closing(writer):
            await reader.readuntil(call.body())
            writer.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")
            writer.write(relay([call.event(index) for index in range(call.events)]))

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        with closing(rig):
            rig.port = server.sockets[0].getsockname()[1]
            await rig.ask(call)
    assert rig.tally.outcomes == {outcome: 1}


async def test_the_upstream_refuses_a_damaged_prompt():
    with closing(Rig()) as rig:
        rig.port = await rig.add_worker()
        call = rig.calls.new(10, TOKENS)
        damaged = call.body().replace(call.filler, call.filler[:-1])
        call.body = lambda: damaged
        await rig.ask(call)
    assert rig.tally.failures == {"refused": 1}


async def test_an_answer_with_no_handoff_is_a_failure_behind_a_router():
    with closing(Rig()) as rig:
        rig.port, rig.router = await rig.add_worker(), object()
        await rig.ask(rig.calls.new(10, TOKENS))
    assert rig.tally.failures == {"not_split": 1}
