"""A request's timeline, and the stages of its first token."""

import pytest

from pdrouter.engines.base import Api
from pdrouter.gateway.protocol.errors import Outcome
from pdrouter.gateway.telemetry.record import STAGES, AttemptRecord, Record
from pdrouter.routing.events import StartLeg
from pdrouter.routing.types import Fault, Leg, Phase, Placement, Why

NOW = 200


def attempt(prefill, decode, queued, started, failed_on=None, **times):
    leg = Leg(1, 1, Phase.WHOLE, failed_on or prefill or decode)
    choice = StartLeg(leg, Placement(prefill, decode, Why.PAIR_AVAILABLE))
    failure = failed_on and (leg, Fault.TIMEOUT)
    return AttemptRecord(choice, prefill, decode, queued, started, 1, failure=failure, **times)


def record(*attempts, streamed=True, **fields):
    first = next((it.first_output for it in attempts if it.first_output), None)
    return Record(
        "r", Api.CHAT, 100, streamed=streamed, attempts=attempts, first_output=first, **fields
    )


HUNG = attempt("p", "d", 100, 101, "p", ended=131)
SECOND = attempt("q", "d", 131, 133, prefilled=136, first_output=140)


@pytest.mark.parametrize(
    ("request_", "want"),
    [
        pytest.param(record(), "queue 200", id="waiting"),
        pytest.param(record(ended=103), "queue 103", id="refused"),
        pytest.param(record(attempt("p", "d", 100, 101)), "queue 101, prefill p 200", id="running"),
        pytest.param(record(HUNG), "queue 101, prefill p timeout 131, queue 200", id="between"),
        pytest.param(
            record(HUNG, SECOND, ended=150),
            "queue 101, prefill p timeout 131, queue 133, prefill q 136, handoff d 140, "
            "decode d 150",
            id="failed-over",
        ),
        pytest.param(
            record(attempt(None, "w", 100, 101, first_output=102), ended=105),
            "queue 101, prefill w 102, decode w 105",
            id="whole-stream",
        ),
        pytest.param(
            record(attempt(None, "w", 100, 101), streamed=False, ended=105),
            "queue 101, whole w 105",
            id="whole-unstreamed",
        ),
        pytest.param(
            record(attempt("p", "d", 100, 101, prefilled=102), streamed=False, ended=105),
            "queue 101, prefill p 102, decode d 105",
            id="split-unstreamed",
        ),
        pytest.param(
            record(attempt("p", "d", 100, 101, prefilled=104, first_output=103), ended=105),
            "queue 101, prefill p 103, handoff d 103, decode d 105",
            id="output-before-the-prefills-reply",
        ),
    ],
)
def test_a_timeline_has_no_gap(request_, want):
    spans = [span for _, spans in request_.timeline(NOW) for span in spans]
    words = ((it.step, it.worker, it.fault, str(it.end)) for it in spans)
    assert ", ".join(" ".join(filter(None, each)) for each in words) == want
    assert [span.start for span in spans] == [100, *(span.end for span in spans[:-1])]


PREFILLED = attempt("p", "d", 100, 101, prefilled=102)
ANSWERING = attempt(None, "w", 100, 101, first_output=102)


@pytest.mark.parametrize(
    ("request_", "wait", "least_ttft"),
    [
        pytest.param(record(), 100, 100, id="queued"),
        pytest.param(record(HUNG, streamed=False), 100, 100, id="queued-again"),
        pytest.param(record(PREFILLED), 100, 100, id="handed-off"),
        pytest.param(record(PREFILLED, streamed=False), None, 2, id="unstreamed-is-silent"),
        pytest.param(record(ANSWERING, last_output=190), 10, 2, id="since-its-last-output"),
        pytest.param(record(PREFILLED, ended=130), 30, 30, id="its-client-gave-up"),
        pytest.param(record(ANSWERING, ended=130, outcome=Outcome.OK), None, 2, id="answered"),
    ],
)
def test_how_long_it_has_waited(request_, wait, least_ttft):
    assert (request_.wait(NOW), request_.least_ttft(NOW)) == (wait, least_ttft)


def test_time_on_a_hung_worker_is_not_queueing():
    stages = dict(zip(STAGES, record(HUNG, SECOND).stages(), strict=True))
    assert stages == {
        "queue": 3,
        "failed_attempts": 30,
        "prefill": 3,
        "handoff": 1,
        "first_token": 3,
    }


def test_a_continued_stream_keeps_the_stages_of_its_first_token():
    cut = attempt(None, "w", 100, 101, "w", first_output=102, ended=131)
    assert record(cut, SECOND).stages() == (1, 0, 1, 0, 0)
