"""What one tenant may ask of an engine, and what it can learn of another."""

import json
import re

import msgspec
import pytest

from bench.harness.reading import read
from pdrouter.config.settings import Limits, Settings
from pdrouter.engines.base import Api
from pdrouter.gateway.protocol.errors import ApiError
from pdrouter.gateway.protocol.json_text import SMALL_BYTES
from pdrouter.gateway.protocol.request import parse, read_envelope
from pdrouter.gateway.protocol.tenant import Tenant, tenants_by_key
from pdrouter.gateway.tenants.bodies import BodyMemory
from tests.gateway.tenants.support import key, tenant
from tests.support.processes import wait_until
from tests.support.rig import MESSAGES, answer, chat, pool

TEAMS = [tenant("a"), tenant("b"), tenant("c", shared_cache=True), tenant("d", shared_cache=True)]


def sent(who, body=None, headers=None, api=Api.CHAT, tenants=TEAMS, **settings):
    envelope = read_envelope(headers or {}, True)
    envelope.tenant = tenants_by_key(Settings(tenants=tenants, **settings))[who.encode()]
    return parse(api, envelope, json.dumps(chat(**body or {})).encode(), 8)


def salt(who, given=None, **settings):
    return sent(who, {"cache_salt": given} if given else {}, **settings).body.get("cache_salt")


def test_no_salt_of_a_clients_reaches_anothers_cache():
    own = {who: salt(who) for who in "abcd"}
    assert own["c"] == own["d"]
    tries = [salt(who, given) for who in "abc" for given in (None, "x", "a", *own.values())]
    assert len(set(tries)) == 3 * 6
    assert own["a"] == "a3a5d5e509ffa12281dde8419244a706", "another release must choose the same"


def test_a_salt_outlasts_keys_and_neighbours():
    rotated = [tenant("z"), type(TEAMS[0])("a", ["new"])]
    assert salt("new", tenants=rotated) == salt("a")


@pytest.mark.parametrize("settings", [{"tenants": TEAMS[2:]}, {"tenants": [], "api_keys": ["c"]}])
def test_where_all_share_a_cache_the_body_is_the_clients(settings):
    assert (salt("c", **settings), bytes(salt("c", "x", **settings))) == (None, b'"x"')


def test_prefixes_and_sessions_are_each_tenants_own():
    a, b, c, d = (sent(who, {"user": "u"}) for who in "abcd")
    assert a.prefix_hashes != b.prefix_hashes != c.prefix_hashes == d.prefix_hashes
    assert len({each.envelope.session for each in (a, b, c, d)}) == 4


@pytest.mark.parametrize(
    ("api", "body", "code"),
    [
        (Api.CHAT, {"cache_salt": ""}, "invalid_type"),
        (Api.CHAT, {"cache_salt": ["x", "y"]}, "invalid_type"),
        (Api.CHAT, {"priority": "-5"}, "invalid_priority"),
        (Api.CHAT, {"priority": -5.0}, "invalid_priority"),
        (Api.CHAT, {"lora_path": ["m", "theirs"]}, "model_not_found"),
        (Api.COHERE_CHAT, {}, "route_not_isolated"),
        (Api.RESPONSES, {"previous_response_id": "resp_1"}, "response_not_found"),
    ],
)
def test_what_would_get_round_a_tenants_bounds_is_refused(api, body, code):
    with pytest.raises(ApiError) as refusal:
        sent("a", body, api=api, tenants=[tenant("a", models=["m"])])
    assert refusal.value.code == code


@pytest.mark.parametrize(
    ("highest", "body", "headers", "ranked", "in_body", "in_header"),
    [
        (0, {}, {}, 0, None, None),
        (0, {"priority": -9}, {}, 0, 0, None),
        (0, {"priority": 3}, {}, 3, 3, None),
        (-5, {"priority": -9}, {b"x-vllm-priority": b"-7"}, -5, -5, b"-5"),
        (-5, {}, {b"x-pdrouter-priority": b"-9"}, -5, None, None),
        (-5, {}, {b"x-vllm-priority": b"-9_9"}, 0, None, None),
        (2, {}, {}, 2, None, b"2"),
        (2, {"priority": None}, {b"x-vllm-priority": b"7"}, 7, None, b"7"),
    ],
)
def test_no_request_is_more_urgent_than_its_tenant(
    highest, body, headers, ranked, in_body, in_header
):
    request = sent("a", body, headers, tenants=[tenant("a", priority=highest)])
    forwarded = b"x-vllm-priority: %b\r\n" % in_header if in_header else b""
    assert (request.priority, request.body.get("priority")) == (ranked, in_body)
    assert request.envelope.forwarded == forwarded


def relayed(who, text, api=Api.CHAT, tenants=TEAMS):
    envelope = read_envelope({}, True)
    envelope.tenant = tenants_by_key(Settings(tenants=tenants))[who.encode()]
    return msgspec.json.encode(parse(api, envelope, text.encode(), 16).body)


@pytest.mark.parametrize(
    ("api", "shape"),
    [
        (Api.CHAT, '{"messages": [{"role": "user", "content": "Hi"}, {"content": [@]}]}'),
        (Api.CHAT, r'{"m\u0065ssages": [{"c\u006fntent" : [@], "x": [NaN, "\ud83d"]}]}'),
        (Api.CHAT_BATCH, '{"messages": [[{"content": [@]}]]}'),
        (Api.TOKENIZE, '{"messages": [{"content": [@]}]}'),
        (Api.RESPONSES, '{"input": [{"type": "function_call_output", "output": [@]}]}'),
        (Api.EMBEDDINGS, '{"input": [{"content": [@]}]}'),
        (Api.RERANK, '{"query": {"content": [@]}, "documents": ["x", {"content": [@]}]}'),
        (Api.SCORE, '{"text_1": {"content": [@]}, "data_2": [{"content": [@]}]}'),
    ],
)
def test_a_media_uuid_is_its_tenants_own_however_it_is_written(api, shape):
    def scoped(who, member):
        body = relayed(who, shape.replace("@", f'{{"image_url": null, {member}}}'), api)
        (found,) = set(re.findall(r'"uuid":"(\w+)"', body.decode()))
        expected = shape.replace("@", f'{{"image_url": null, "uuid": "{found}"}}')
        got = {name: value for name, value in json.loads(body).items() if name != "cache_salt"}
        assert json.dumps(got) == json.dumps(json.loads(expected))
        return found

    spellings = ['"uuid":"7"', '"uuid" : 7', r'"\u0075u\u0069d":"\u0037"', '"uuid":"x","uuid":"7"']
    (own,) = {scoped("a", member) for member in spellings}
    tries = [scoped(who, f'"uuid":"{given}"') for who in "bc" for given in ("7", own)]
    assert len({"7", own, scoped("a", '"uuid":"8"'), *tries}) == 7
    assert scoped("d", spellings[0]) == scoped("c", spellings[0])


def test_a_uuid_is_found_across_the_steps_of_a_large_body():
    head, part = '[{"content":[{"image_url":"', r'","\u0075\u0075\u0069\u0064":"mine"}]}]'
    for before in (0, 3, 27, 40):
        messages = head.ljust(SMALL_BYTES - before, "A") + part
        assert b"mine" not in relayed("a", f'{{"messages":{messages}}}')


@pytest.mark.parametrize(
    ("field", "value", "tenants"),
    [
        ("messages", [{"content": [{"type": "tool_use", "input": {"uuid": "7"}}]}], TEAMS),
        ("messages", [{"content": [{"image_url": "x", "uuid": None}, {"text": "uuid"}]}], TEAMS),
        ("documents", [{"uuid": "7", "text": '{"uuid": "7"}'}], TEAMS),
        ("messages", [{"content": [{"image_url": None, "uuid": "7"}]}], TEAMS[2:]),
    ],
)
def test_any_other_uuid_passes_byte_for_byte(field, value, tenants):
    assert json.dumps(value).encode() in relayed("c", json.dumps({field: value}), tenants=tenants)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("background", [True, "yes", 1])
def test_only_a_lone_tenant_may_leave_a_response_running(background, stream):
    body = {"background": background, "stream": stream}
    for tenants in (TEAMS, TEAMS[2:]):
        with pytest.raises(ApiError, match="pdrouter batch") as refusal:
            sent("c", body, api=Api.RESPONSES, tenants=tenants)
        assert (refusal.value.status, refusal.value.code) == (400, "background_not_allowed")
    assert "background" in sent("a", body, api=Api.RESPONSES, tenants=TEAMS[:1]).body
    assert "background" in sent("a", body | {"background": False}, api=Api.RESPONSES).body


@pytest.mark.parametrize("sglang", [False, True])
def test_a_route_that_drops_the_salt_needs_workers_with_no_prefix_cache(rig, sglang):
    role = "both" if sglang else None
    engines = [rig.engine(models=(name,), sglang_role=role) for name in ("cached", "plain")]
    for engine, caches in zip(engines, (True, False), strict=True):
        info = {"version": "1", "disable_radix_cache": not caches}
        engine.routes["/server_info"] = lambda call, info=info: call.reply(200, info)
        engine.metrics = (
            "vllm:num_requests_running 0\nvllm:num_requests_waiting 0\n"
            f'vllm:cache_config_info{{enable_prefix_caching="{caches}"}} 1\n'
        )
        engine.behaviour = lambda call: call.reply(200, {})
    front = rig.gateway(pool("both", *engines), tenants=TEAMS)

    def statuses(who, model):
        form = {"data": {"model": model}, "files": {"file": b"sound"}, "headers": key(who)}
        heard = front.http.post(Api.TRANSCRIPTIONS, **form)
        embedded = front.post({"model": model, "input": "x"}, Api.EMBEDDINGS, headers=key(who))
        return heard.status_code, embedded.status_code

    assert statuses("a", "cached") == (403, 403 if sglang else 200)
    assert statuses("a", "plain") == statuses("c", "cached") == (200, 200)


def test_a_tenant_sees_and_uses_only_its_models(rig):
    engines = [rig.engine(models=names) for names in (("m", "m[1]", "m1"), ("x",))]
    teams = [tenant("a", models=["m[1]", "x*"]), tenant("b", models=["m"])]
    front = rig.gateway(pool("both", *engines), tenants=teams)
    listed = front.http.get("/v1/models", headers=key("a")).json()["data"]
    assert {card["id"] for card in listed} == {"m[1]", "x"}
    assert front.http.get("/admin/status", headers=key("b")).json()["models"] == ["m"]
    assert [worker["models"] for worker in front.workers(key("b")).values()] == [["m"], []]
    assert front.http.get("/v1/models/m", headers=key("a")).status_code == 404
    asked = [front.post(chat(model=model), headers=key("a")) for model in ("x", "m", "m1", None)]
    assert [reply.status_code for reply in asked] == [200, 404, 404, 400]
    form = {"data": {"model": "x"}, "files": {"file": b"sound"}, "headers": key("b")}
    assert front.http.post(Api.TRANSCRIPTIONS, **form).status_code == 404
    assert sum(len(engine.calls) for engine in engines) == 1


@pytest.mark.parametrize("sglang", [False, True])
def test_every_leg_of_a_continued_stream_has_the_salt(rig, sglang):
    prefill, decode, front = rig.pair(sglang, tenants=TEAMS)
    decode.once(lambda call: call.serve(cut_after=3))
    reply = front.post(chat(stream=True, cache_salt="x", priority=5), headers=key("a"))
    assert read(Api.CHAT, reply.content).text == answer()
    calls = prefill.served + decode.served
    assert len(calls) > 2
    assert {call.body["cache_salt"] for call in calls} == {salt("a", "x")}
    assert {call.body.get("priority") for call in calls} == {None if sglang else 5}


def test_sglang_gets_messages_as_chat_which_takes_the_salt(rig):
    prefill, decode, front = rig.pair(sglang=True, tenants=TEAMS)
    body = {"model": "m", "messages": MESSAGES, "max_tokens": 8}
    whole = front.post(body, Api.MESSAGES, headers=key("a")).json()
    stream = front.post(body | {"stream": True}, Api.MESSAGES, headers=key("a")).content
    assert whole["content"][0]["text"] == read(Api.MESSAGES, stream).text == answer()
    calls = {(call.path, call.body["cache_salt"]) for call in prefill.served + decode.served}
    assert calls == {(Api.CHAT, salt("a"))}
    assert front.usage("a")["a"]["completion_tokens"] == 16
    prefill.behaviour = decode.behaviour = lambda call: call.error(400, "No.")
    for asked in (body, body | {"messages": 1}):
        refused = front.post(asked, Api.MESSAGES, headers=key("a"))
        assert (refused.status_code, refused.json()["type"]) == (400, "error")


def test_the_same_body_has_another_fingerprint_for_each_tenant(rig):
    engine = rig.engine()
    front = rig.gateway(pool("both", engine), tenants=TEAMS)
    engine.behaviour = lambda call: call.cut("hang")
    clients = [front.open(chat(), key=who) for who in "aacd"]
    wait_until(lambda: engine.open == 4)
    running = front.gateway._proxy.exchanges.values()
    assert len({each.request.envelope.fingerprint for each in running}) == 3
    for client in clients:
        client.close()


def test_a_stored_response_is_its_tenants_alone_on_any_gateway(rig, emulated):
    first, second = (rig.gateway(emulated, tenants=TEAMS, api_keys=["old"]) for _ in range(2))
    body = {"model": "m", "input": "Hello", "max_output_tokens": 4, "request_id": "resp_mine"}
    for owner, others in (("a", ("b", "c", "old")), ("old", ("a",))):
        made = first.post(body, Api.RESPONSES, headers=key(owner)).json()["id"]
        path, more = f"{Api.RESPONSES}/{made}", body | {"previous_response_id": made}
        for other in others:
            for method, tail in (("GET", ""), ("GET", "/input_items"), ("POST", "/cancel")):
                reply = second.http.request(method, path + tail, headers=key(other))
                assert reply.json()["error"]["code"] == "response_not_found"
            assert second.http.delete(path, headers=key(other)).status_code == 404
            assert second.post(more, Api.RESPONSES, headers=key(other)).status_code == 404
        assert second.http.get(path, headers=key(owner)).json()["id"] == made
        assert second.post(more, Api.RESPONSES, headers=key(owner)).status_code == 200
        assert second.http.delete(path, headers=key(owner)).status_code == 200
    assert second.usage("a")["a"]["requests"] == 1, "reading a response is not using it again"


def test_no_api_tells_of_anothers_prompt(rig, emulated):
    front = rig.gateway(emulated, tenants=TEAMS, admin_key="root")
    for api in (Api.CHAT, Api.COMPLETIONS, Api.RESPONSES, Api.MESSAGES):
        text = f"{api} is asked something long. " * 20
        turns = [{"role": "user", "content": text}]
        prompt = {Api.COMPLETIONS: {"prompt": text}, Api.RESPONSES: {"input": text}}
        limit = "max_output_tokens" if api is Api.RESPONSES else "max_tokens"
        body = {"model": "m", limit: 2} | prompt.get(api, {"messages": turns})
        for who in "abcda":
            front.post(body, api, headers=key(who)).raise_for_status()
        hits = [record.usage.cached_tokens > 32 for record in front.records()[-5:]]
        assert hits == [False, False, False, True, True], api


def test_spare_memory_is_anyones_and_a_share_is_found_at_once():
    memory = BodyMemory(Limits(body_bytes=100, total_body_bytes=8000))
    hog, team = Tenant("hog"), Tenant("team", weight=3)

    def fill(who):
        return sum(memory.take(who, 100, 0, is_alone=False) for _ in range(100))

    assert (fill(hog), fill(team), memory.free) == (70, 10, 0)
    for _ in range(70):  # The hog asks first for all that it gives back.
        memory.give_back(hog, 100)
        fill(hog), fill(team)
    assert memory._held == {"hog": 1800, "team": 5200}
    memory.give_back(hog, 1800)
    assert sum(memory.take(team, 100, 0, is_alone=True) for _ in range(100)) == 28


def test_one_tenants_bodies_leave_room_for_anothers(rig):
    engine = rig.engine()
    limits = {"body_bytes": 1000, "total_body_bytes": 3000}
    front = rig.gateway(pool("both", engine), tenants=TEAMS, limits=limits)
    usual, engine.behaviour = engine.behaviour, lambda call: call.cut("hang")
    body = chat(padding="x" * 800)
    with front.open(body, key="a"), front.open(body, key="a"):
        wait_until(lambda: engine.open == 2)
        engine.behaviour = usual
        assert [front.post(body, headers=key(who)).status_code for who in "ab"] == [429, 200]
