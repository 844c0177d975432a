"""What agents and SDKs send besides plain chat, and the routes that are only passed on."""

import gzip
import json
import zlib
from email import message_from_bytes

import anthropic
import openai
import pytest
import zstandard

from pdrouter.gateway.frontend import connection
from tests.support.mock_engine import sse
from tests.support.processes import wait_until
from tests.support.rig import CHAT, chat, events_in, pool, read_until

PACKERS = {"gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstandard.compress}


def one_engine(rig, behaviour=None, **options):
    engine = rig.engine()
    front = rig.gateway(pool("both", engine), **options)
    engine.behaviour = behaviour or engine.behaviour
    return engine, front


def code_of(response):
    return response.status_code, response.json()["error"]["code"]


@pytest.mark.parametrize("encoding", PACKERS)
def test_a_compressed_body_is_served_and_limited_by_its_true_size(rig, encoding):
    engine, front = one_engine(rig, limits={"body_bytes": 1 << 20})

    def post(raw):
        return front.http.post(CHAT, content=raw, headers={"content-encoding": encoding.upper()})

    body = chat(padding="x" * 600_000)
    packed = PACKERS[encoding](json.dumps(body).encode())
    assert post(packed).status_code == 200
    assert engine.served[0].body["padding"] == body["padding"]
    assert "content-encoding" not in engine.served[0].headers
    assert code_of(post(PACKERS[encoding](bytes(8 << 20)))) == (413, "body_too_large")
    assert code_of(post(b"{}" * 9)) == (400, "invalid_encoding")
    assert post(packed[: len(packed) // 2]).status_code == 400
    wait_until(lambda: front.gateway._frontend.bodies.free == 2048 << 20)


def test_what_cannot_be_taken_is_refused_with_the_status_that_clients_act_on(rig):
    engine, front = one_engine(rig)
    refused = front.http.post(CHAT, content=b"{}", headers={"content-encoding": "br"})
    assert (refused.status_code, "zstd" in refused.headers["accept-encoding"]) == (415, True)
    upgrade = {"connection": "Upgrade", "upgrade": "websocket"}
    assert front.http.get("/v1/responses", headers=upgrade).status_code == 426
    for path in ("/sleep", "/collective_rpc", "/v1/responses/..%2F..%2Fsleep", "/v1/responses/r"):
        assert front.http.post(path, json={}).status_code == 404
    assert not engine.calls


def test_json_that_only_an_engines_parser_takes_reaches_it_unchanged(rig):
    engine, front = one_engine(rig, lambda call: call.reply(200, {}))
    for value in (r'"cut \ud83c"', r'"\udc00 \\ud83c\udc00 \ud83c\udf89"', "[NaN, -Infinity]"):
        kept = f'"model":"m","messages":[{{"role":"tool","content":{value}}}]'
        raw = f'{{{kept},"kv_transfer_params":{{"a":{value}}}}}'
        assert front.http.post(CHAT, content=raw).status_code == 200
        assert kept.encode() in engine.served[-1].raw
        assert not engine.served[-1].handoff
    assert code_of(front.http.post(CHAT, content=r'{"a":"\ud83c"')) == (400, "invalid_json")


def test_other_routes_reach_a_worker_that_has_the_model(rig):
    other, engine = rig.engine(), rig.engine(models=("ranker",))
    front = rig.gateway(pool("both", other, engine))
    engine.behaviour = lambda call: call.reply(200, call.path.encode(), "application/octet-stream")
    for path in ("/v1/rerank", "/v2/rerank", "/score", "/classify", "/pooling", "/v1/embeddings"):
        response = front.post({"model": "ranker", "kv_transfer_params": {"a": 1}}, path)
        assert (response.status_code, response.text) == (200, path)
        assert response.headers["content-type"] == "application/octet-stream"
        assert engine.served[-1].body == {"model": "ranker"}
    assert not other.calls
    engine.behaviour = lambda call: call.reply(200, b'{"results": [')
    assert front.post({"model": "ranker"}, "/score").status_code == 502
    engine.routes["/version"] = lambda call: call.reply(200, {"version": "1.2"})
    assert front.http.get("/version").json() == {"version": "1.2"}
    front.assert_idle()


def form_of(call):
    message = message_from_bytes(
        f"content-type: {call.headers['content-type']}\n\n".encode() + call.raw
    )
    return {
        part.get_param("name", header="content-disposition"): (
            part.get_filename(),
            part.get_payload(decode=True),
        )
        for part in message.get_payload()
    }


def test_audio_is_passed_on_as_a_form(rig):
    other, engine = rig.engine(), rig.engine(models=("whisper",))
    front = rig.gateway(pool("both", other, engine))
    engine.behaviour = lambda call: call.reply(200, b"Hello.", "text/plain")
    sound, xargs = bytes(range(256)) + b"\r\n--\r\n\r\n", '{"a":1,"kv_transfer_params":"x"}'
    with openai.OpenAI(base_url=f"{front.url}/v1", api_key="k") as client:
        said = client.audio.transcriptions.create(
            model="whisper",
            file=("a.wav", sound),
            response_format="text",
            extra_body={"vllm_xargs": xargs, "request_id": "theirs"},
        )
    assert (said, other.calls) == ("Hello.", [])
    assert form_of(engine.calls[0]) == {
        "model": (None, b"whisper"),
        "file": ("a.wav", sound),
        "response_format": (None, b"text"),
        "vllm_xargs": (None, b'{"a":1}'),
    }
    path, form = "/v1/audio/translations", {"data": {"model": "whisper"}, "files": {"file": sound}}
    events = [sse({"text": "Hel"}), sse({"text": "lo."})]
    engine.behaviour = lambda call: call.stream(events)
    assert front.http.post(path, **form).content == b"".join(events)
    engine.behaviour = lambda call: call.stream(events, cut_after=1)
    first, last = events_in(front.http.post(path, **form).text)
    assert (first, last["error"]["code"]) == ({"text": "Hel"}, "worker_lost")
    assert code_of(front.post({"model": "whisper"}, path)) == (400, "invalid_form")
    cut = {"content-type": "multipart/form-data; boundary=b"}
    assert code_of(front.http.post(path, content=b"--b\r\nx", headers=cut)) == (400, "invalid_form")
    front.assert_idle()


def keep_responses(engine):
    def found(call):
        handoff = {"kv_transfer_params": {"remote_host": "decode"}}  # vLLM stores it too.
        call.reply(200, {"method": call.method, "path": call.path} | handoff)

    def create(call):
        earlier = call.body.get("previous_response_id")
        if call.path != "/v1/responses":
            return found(call)
        if earlier and f"/v1/responses/{earlier}" not in engine.routes:
            return call.error(404, "Response not found.")
        response = {"id": f"resp_{engine.port}_{len(engine.routes)}", "status": "completed"}
        for below in ("", "/cancel"):
            engine.routes[f"/v1/responses/{response['id']}{below}"] = found
        if not call.body.get("stream"):
            return call.reply(200, response)
        kinds = ("response.created", "response.output_text.delta", "response.completed")
        return call.stream([sse({"type": kind, "response": response}) for kind in kinds])

    engine.behaviour = create


@pytest.mark.parametrize("stream", [False, True])
def test_a_stored_response_is_found_on_the_worker_that_holds_it(rig, stream):
    engines = [rig.engine() for _ in range(4)]
    front, heir = (rig.gateway(pool("both", *engines), policy="round-robin") for _ in range(2))
    for engine in engines:
        keep_responses(engine)

    def create(front, **fields):
        body = {"model": "m", "input": "Hi", **fields}
        if stream:
            return front.events(body, "/v1/responses")[-1]["response"]["id"]
        return front.post(body, "/v1/responses").json()["id"]

    names = [create(front)]
    for _ in range(4):
        names.append(create(front, previous_response_id=names[-1]))
    for method, below in (("GET", "?starting_after=1"), ("DELETE", ""), ("POST", "/cancel")):
        path = f"/v1/responses/{names[1]}{below}"
        assert front.http.request(method, path).json() == {"method": method, "path": path}
    assert "pdrouter_leg_faults_total{" not in front.http.get("/metrics").text
    # A gateway that never saw it asks each worker in turn.
    for name in names:
        assert heir.http.get(f"/v1/responses/{name}").status_code == 200
        assert create(heir, previous_response_id=name).split("_")[1] == name.split("_")[1]
    assert front.http.get("/v1/responses/resp_none").status_code == 404
    assert front.metric("worker_breaker_open") == 0
    front.assert_idle()


def test_engines_that_check_the_key_are_listed_and_served_through_a_gateway_without_one(rig):
    engines = [rig.engine(models=(name,)) for name in "aabb"]
    for engine in engines:
        engine.api_key = "secret"
    front = rig.gateway(pool("both", *engines), policy="round-robin")
    with openai.OpenAI(base_url=f"{front.url}/v1", api_key="secret", max_retries=0) as client:
        assert [model.id for model in client.models.list()] == ["a", "b"]
        assert client.models.retrieve("b").id == "b"
        for name in "aab" * 8:
            assert client.chat.completions.create(**chat(model=name)).choices
    assert front.metric("leg_faults_total", fault="declined") < 12
    assert code_of(front.http.get("/v1/models")) == (401, "invalid_api_key")


def test_anthropics_client_gets_its_own_shapes(rig):
    engine, front = one_engine(rig, limits={"unstreamed_seconds": 0.05, "retries": 0})
    engine.behaviour = lambda call: call.cut("hang")
    with anthropic.Anthropic(base_url=front.url, api_key="k", max_retries=0) as client:
        [model] = client.models.list()
        assert (model.type, model.display_name, model.created_at.year) == ("model", "m", 1970)
        with pytest.raises(anthropic.NotFoundError) as unknown:
            client.models.retrieve("other")
        with pytest.raises(anthropic.APIStatusError) as late:
            client.messages.create(**chat())
    assert unknown.value.body["error"]["type"] == "not_found_error"
    assert late.value.body["error"]["type"] == "timeout_error"
    assert unknown.value.request_id
    assert late.value.request_id == late.value.response.headers["x-request-id"]


def test_an_sdk_does_not_repeat_what_several_workers_have_failed(rig):
    engines = [rig.engine(), rig.engine()]
    front = rig.gateway(pool("both", *engines))
    for engine in engines:
        engine.behaviour = lambda call: call.error(500, "No.")
    with openai.OpenAI(base_url=f"{front.url}/v1", api_key="k") as client:
        for _ in range(8):
            with pytest.raises(openai.InternalServerError):
                client.chat.completions.create(**chat())
    assert [len(engine.served) for engine in engines] == [8, 8]
    assert front.metric("worker_breaker_open") == 0


def test_retry_after_is_the_workers_own_with_jitter(rig):
    head = b"HTTP/1.1 429 X\r\nretry-after: 20\r\ncontent-length: 0\r\n\r\n"
    _, front = one_engine(rig, lambda call: call.writer.write(head))
    headers = [front.post().headers for _ in range(8)]
    assert {each["retry-after"] for each in headers} == {"20"}
    waits = {int(each["retry-after-ms"]) for each in headers}
    assert 20_000 <= min(waits) < max(waits) <= 30_000


def test_retry_after_follows_the_queues_wait(rig):
    engine = rig.engine()
    front = rig.gateway(pool("both", engine, max_inflight=1), limits={"queue_length": 1})
    engine.behaviour = lambda call: call.cut("hang")
    with front.open(chat()), front.open(chat()):
        wait_until(lambda: front.metric("requests_queued") == 1)
        for exchange in list(front.gateway._proxy.exchanges.values()):
            exchange.record.arrived -= 12
        response = front.post(headers={"x-pdrouter-priority": "1"})  # So it displaces nobody.
    assert (response.status_code, int(response.headers["retry-after"]) >= 12) == (429, True)


@pytest.mark.parametrize("cause", ["age", "sigterm"])
def test_a_busy_client_is_told_to_connect_anew(rig, monkeypatch, cause):
    _, front = one_engine(rig, limits={"drain_delay_seconds": 600})
    assert "connection" not in front.post().headers
    if cause == "age":
        monkeypatch.setattr(connection, "MAX_AGE_SECONDS", -1)
    else:
        rig.loop.call_soon_threadsafe(front.gateway.drain)
        wait_until(lambda: front.http.get("/ready").status_code == 503)
    with front.open(chat()) as sock:
        head = read_until(sock, b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200")
    assert b"connection: close" in head
