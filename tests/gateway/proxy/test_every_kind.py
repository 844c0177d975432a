"""Every kind of stream from an emulated worker, cut all along its length."""

import json
import re
import threading
from types import SimpleNamespace

import anthropic
import httpx
import pytest

from bench.harness.reading import read
from pdrouter.engines.base import Api
from tests.engines.recording import Cut, Reply, stand_in
from tests.support.rig import events_in, pool
from tests.worker.api import test_apis as apis
from tests.worker.support import workers

APIS = (Api.CHAT, Api.RESPONSES, Api.MESSAGES)
STRIDE = 7
WITH_USAGE = {"stream_options": {"include_usage": True}}
AT_ONCE = threading.Event()
AT_ONCE.set()


def body_of(api, kind, **fields):
    limit = {"max_output_tokens" if api is Api.RESPONSES else "max_tokens": 26}
    usage = WITH_USAGE if api is Api.CHAT else {}
    ends = kind in ("offered", "reasoning")
    body = apis.bodies(kind)[APIS.index(api)] | (limit if ends else {})
    return body | usage | {"stream": True, **fields}


class Cutter:
    """Stands before a worker, and cuts its next streams after so many events each."""

    def __init__(self, http):
        self.http, self.cuts, self.asked = http, [], []
        self.edit = lambda body: body

    def answer(self, method, path, headers, raw):
        body = self.edit(json.loads(raw)) if raw else None
        got = self.http.request(method, path, json=body)
        reply = Reply(got.status_code, got.headers.get("content-type", "text/plain"), got.text)
        if not (body and body.get("stream")):
            return reply
        self.asked.append(body)
        if not self.cuts:
            return reply
        events = re.split(r"(?<=\n\n)", reply.body)[:-2]
        return Cut(reply._replace(body="".join(events[: self.cuts.pop(0)])), AT_ONCE)

    def ask(self, api, body, *cuts):
        self.cuts, self.asked = list(cuts), []
        return self.front.post(body, api).raise_for_status().content

    def whole(self, api, body):
        return self.http.post(api, json=body).raise_for_status().content


@pytest.fixture(scope="module")
def worker():
    flags = "--emulate", "instant", "--served-model-name", "m", "--max-model-len", 4096
    with workers(flags) as (started,), httpx.Client(base_url=started.url, timeout=60) as http:
        yield http


@pytest.fixture
def cutter(rig, worker):
    cutter = Cutter(worker)
    with stand_in(cutter.answer) as url:
        cutter.front = rig.gateway(pool("both", SimpleNamespace(url=url, sglang_role=None)))
        yield cutter
        cutter.front.assert_idle()


def check_everywhere(cutter, api, body, *later_cuts):
    whole = cutter.whole(api, body)
    want, events = read(api, whole), whole.count(b"\n\n")
    used = want.usage or read(api, cutter.whole(api, body | WITH_USAGE)).usage
    for point in {*range(2, events, STRIDE), events - 2, events - 1, events}:
        assert read(api, cutter.ask(api, body, point, *later_cuts)) == want, point
        billed = cutter.front.records()[-1].usage
        assert (billed.prompt_tokens, billed.completion_tokens) == used, point


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("kind", ["offered", "reasoning", "required", "reasoned schema"])
def test_it_reads_as_it_does_undisturbed(cutter, api, kind):
    check_everywhere(cutter, api, body_of(api, kind))


@pytest.mark.parametrize(
    ("api", "kind", "fields"),
    [
        (Api.CHAT, "reasoning", {"stop": ["never said"]}),
        (Api.CHAT, "reasoning", {"include_reasoning": False}),
        (Api.CHAT, "named", {"temperature": 0}),
        (Api.CHAT, "offered", {"stream_options": None}),
    ],
)
def test_so_it_does_when_the_engine_holds_text_back_or_something_is_hidden(
    cutter, api, kind, fields
):
    check_everywhere(cutter, api, body_of(api, kind, **fields))


@pytest.mark.parametrize(("api", "kind"), [(Api.CHAT, "required"), (Api.RESPONSES, "reasoning")])
def test_the_continuation_may_be_cut_too(cutter, api, kind):
    check_everywhere(cutter, api, body_of(api, kind), 4)


@pytest.mark.parametrize("kind", ["offered", "required"])
def test_a_server_that_ignores_the_ids_never_starts_the_answer_again(cutter, kind):
    cutter.edit = lambda body: body | {"kv_transfer_params": None}
    check_everywhere(cutter, Api.CHAT, body_of(Api.CHAT, kind))


@pytest.mark.parametrize("kind", ["offered", "reasoning"])
def test_text_and_reasoning_go_on_from_the_very_token(cutter, kind):
    body = body_of(Api.CHAT, kind)
    first, *chunks = events_in(cutter.whole(Api.CHAT, body | {"return_token_ids": True}).decode())
    cutter.ask(Api.CHAT, body, 5)
    ids = [token for chunk in chunks[:4] for token in chunk["choices"][0]["token_ids"]]
    _, rest = cutter.asked
    assert rest["kv_transfer_params"] == {"prompt_token_ids": first["prompt_token_ids"] + ids}
    assert rest["max_tokens"] == body["max_tokens"] - len(ids)


@pytest.mark.parametrize("api", [*APIS, Api.COMPLETIONS])
def test_a_healthy_stream_is_the_engines_own_byte_for_byte(cutter, api):
    body = {"model": "m", "prompt": "a", "stream": True}
    body = body if api is Api.COMPLETIONS else body_of(api, "required")

    def without_names(stream):
        return re.sub(rb'"(\w*id|created\w*|signature|\w+_tokens)":("[^"]*"|\d+)', rb"\1", stream)

    assert without_names(cutter.ask(api, body)) == without_names(cutter.whole(api, body))


def other_answer(body):
    if "messages" in body and "return_token_ids" in body:
        return body | {"messages": [{"role": "user", "content": "Or in Bergen?"}]}
    return body


def test_a_responses_stream_that_cannot_go_on_ends_in_the_next_numbered_events(cutter):
    cutter.edit = other_answer
    events = events_in(cutter.ask(Api.RESPONSES, body_of(Api.RESPONSES, "schema"), 9).decode())
    assert [event["sequence_number"] for event in events] == list(range(11))
    assert [event["type"] for event in events[-2:]] == ["error", "response.failed"]
    failed = events[-1]["response"]
    assert (failed["id"], failed["status"]) == (events[0]["response"]["id"], "failed")
    assert failed["error"] == {"code": "server_error", "message": events[-2]["message"]}


def test_a_messages_stream_that_cannot_go_on_raises_in_the_client(cutter):
    cutter.edit = other_answer
    with pytest.raises(anthropic.APIError, match="cannot be continued"):
        read(Api.MESSAGES, cutter.ask(Api.MESSAGES, body_of(Api.MESSAGES, "schema"), 7))
