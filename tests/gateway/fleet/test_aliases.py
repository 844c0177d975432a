"""An alias maps a name to one model, or shares conversations among several. Engines are mocks."""

from collections import Counter

import pytest

from pdrouter.config import fleet_file
from pdrouter.config.settings import Alias, AliasModel, Settings, TenantSettings
from pdrouter.errors import UsageError
from pdrouter.gateway.fleet.aliases import Aliases, ranked
from pdrouter.gateway.protocol.request import parse, read_envelope
from pdrouter.gateway.protocol.tenant import ANYONE
from pdrouter.gateway.server import reloaded
from tests.support.processes import wait_until
from tests.support.rig import CHAT, Rig, answer, chat, pool

CONVERSATIONS = [b"%d" % number for number in range(4000)]


def weighted(**weights):
    return [AliasModel(name, weight) for name, weight in weights.items()]


def chosen(**weights):
    models = weighted(**weights)
    return [ranked(models, conversation)[0] for conversation in CONVERSATIONS]


@pytest.mark.parametrize(
    "weights", [{"a": 95, "b": 5}, {"a": 0.5, "b": 0.3, "c": 0.2}, {"a": 0, "b": 1}]
)
def test_conversations_are_shared_by_weight(weights):
    counts, total = Counter(chosen(**weights)), sum(weights.values())
    assert counts.keys() == {name for name, weight in weights.items() if weight}
    for name, weight in weights.items():
        assert counts[name] / len(CONVERSATIONS) == pytest.approx(weight / total, abs=0.02)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"a": 95, "new": 5}, {"new": 20, "a": 80}),
        ({"a": 1, "b": 1, "new": 1}, {"a": 1, "b": 1, "new": 2}),
        ({"a": 2, "b": 1}, {"a": 2, "b": 1, "new": 1}),
    ],
)
def test_a_model_that_gains_weight_takes_conversations_and_no_others_move(before, after):
    moves = zip(chosen(**before), chosen(**after), strict=True)
    assert {now for then, now in moves if then != now} == {"new"}


def test_every_release_chooses_alike():
    assert "".join(chosen(a=1, b=1)[:16]) == "babbaababbbbaaab"


@pytest.mark.parametrize(
    ("name", "alias"),
    [
        ("gpt-4o", "gpt-4o"),
        ("gpt-4o-mini", "gpt-*"),
        ("gpt-real", None),
        ("shadowed", "shadowed"),
        ("sonnet[1m]", "*[1m]"),
        ("sonnet1", "*"),
        ("a\nb", "*"),
    ],
)
def test_a_name_comes_before_a_real_model_and_that_before_a_pattern(name, alias):
    aliases = Aliases({"gpt-real", "shadowed"}.__contains__, bool)
    aliases.configure([Alias(it, ["m"]) for it in ("gpt-*", "gpt-4o", "shadowed", "*[1m]", "*")])
    assert aliases.find(name, ANYONE) == alias


@pytest.fixture(scope="module")
def fleet():
    """Two gateways that share nothing, before the models `m` (split) and `n`."""
    rig = Rig()
    try:
        engines = prefill, decode, canary = rig.engine(), rig.engine(), rig.engine(models=("n",))
        prefill.card = decode.card = {"max_model_len": 8192}
        canary.card = {"max_model_len": 4096}
        pools = pool("prefill", prefill), pool("decode", decode), pool("both", canary)
        aliases = [
            Alias("plain", ["m"]),
            Alias("claude-*", ["n"]),
            Alias("mix", weighted(m=2, n=1)),
            Alias("gone", ["nobody-serves-this"]),
            Alias("half-gone", weighted(absent=9, m=1)),
        ]
        yield engines, [rig.gateway(*pools, aliases=aliases) for _ in range(2)]
    finally:
        rig.close()


def model_of(reply):
    return "n" if reply.raise_for_status().headers["x-pdrouter-decode"] == "both-0" else "m"


def test_both_legs_get_the_real_model_and_the_record_has_both_names(fleet):
    (prefill, decode, _), (front, _) = fleet
    reply = front.post(chat(model="plain"))
    assert reply.json()["choices"][0]["message"]["content"] == answer()
    assert prefill.served[-1].body["model"] == decode.served[-1].body["model"] == "m"
    records = wait_until(lambda: [it for it in front.records() if it.alias == "plain"])
    assert records[0].summary()["model"] == "m"


def test_an_alias_shares_its_models_cache():
    aliases = Aliases(bool, bool)
    aliases.configure([Alias("plain", ["m"])])
    body = b'{"model":"%b","messages":[{"role":"user","content":"Herons."}]}'
    direct, aliased, other = (
        parse(CHAT, read_envelope({}, False), body % name, 8, aliases.resolver).prefix_hashes
        for name in (b"m", b"plain", b"n")
    )
    assert direct == aliased != other


@pytest.mark.parametrize(
    "path",
    ["/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings", "/tokenize", "/rerank"],
)
def test_every_api_takes_an_alias(fleet, path):
    (*_, canary), (front, _) = fleet
    if path != "/tokenize":
        canary.once(lambda call: call.reply(200, {}))
    front.post({"model": "claude-sonnet-9", "prompt": "Herons.", "input": "Herons."}, path)
    assert (canary.calls[-1].path, canary.calls[-1].body["model"]) == (path, "n")


def test_a_form_takes_an_alias(fleet):
    (*_, canary), (front, _) = fleet
    canary.once(lambda call: call.reply(200, {"text": ""}))
    sent = {"data": {"model": "claude-ear"}, "files": {"file": ("a.wav", b"claude-ear")}}
    assert front.http.post("/v1/audio/transcriptions", **sent).status_code == 200
    assert b'name="model"\r\n\r\nn\r\n' in canary.calls[-1].raw
    assert b"\r\n\r\nclaude-ear\r\n" in canary.calls[-1].raw  # The file.


@pytest.mark.parametrize("by", ["opening", "session"])
def test_a_conversation_keeps_its_model_on_every_gateway(fleet, by):
    models = Counter()
    for number in range(12):
        said, served = [], set()
        headers = {"x-session-id": f"s{number}"} if by == "session" else {}
        for turn, front in enumerate(fleet[1] * 2):
            said = said if by == "opening" else []  # As when an agent compacts its context.
            said.append({"role": "user", "content": f"Question {turn} of {number}."})
            system = {"role": "system", "content": f"It is {turn} o'clock."}
            served.add(
                model_of(front.post(chat(model="mix", messages=[system, *said]), headers=headers))
            )
            said.append({"role": "assistant", "content": "Yes."})
        (model,) = served
        models[model] += 1
    assert models.keys() == {"m", "n"}


def test_a_stored_response_is_continued_by_the_model_that_gave_it(rig):
    def respond(call):
        call.reply(200, {"id": call.body["request_id"], "object": "response", "output": []})

    engines = [rig.engine(models=(name,)) for name in ("m", "n")]
    front = rig.gateway(pool("both", *engines), aliases=[Alias("mix", ["m", "n"])])
    for engine in engines:
        engine.behaviour = respond
    firsts = set()
    for number in range(8):
        body, workers = {"model": "mix"}, []
        for turn in range(3):
            reply = front.post(body | {"input": f"{turn} of {number}"}, "/v1/responses")
            body["previous_response_id"] = reply.json()["id"]
            workers.append(reply.headers["x-pdrouter-decode"])
        assert len(set(workers)) == 1
        firsts.add(workers[0])
    assert len(firsts) == 2


def test_a_model_with_no_worker_leaves_its_share_to_the_others(fleet):
    front = fleet[1][0]
    for number in range(4):
        reply = front.post(chat(model="half-gone"), headers={"x-session-id": str(number)})
        assert model_of(reply) == "m"
    refusal = front.post(chat(model="gone"))
    assert (refusal.status_code, "nobody-serves-this" in refusal.text) == (404, True)


def test_aliases_are_listed_with_their_shortest_context(fleet):
    http = fleet[1][0].http
    cards = {card["id"]: card["max_model_len"] for card in http.get("/v1/models").json()["data"]}
    wanted = {"m": 8192, "n": 4096, "plain": 8192, "claude-*": 4096, "mix": 4096, "half-gone": 8192}
    assert cards == wanted
    card = http.get("/v1/models/claude-9", headers={"anthropic-version": "2023-06-01"}).json()
    assert (card["id"], card["display_name"]) == ("claude-9", "claude-9")
    assert http.get("/v1/models/gone").status_code == 404


def test_a_tenant_uses_only_the_aliases_that_it_is_allowed(rig):
    tenant = TenantSettings("team", ["k"], models=["plain", "other-small*"])
    aliases = [Alias("plain", ["m"]), Alias("other-*", ["m"])]
    front = rig.gateway(pool("both", rig.engine()), aliases=aliases, tenants=[tenant])
    key = {"headers": {"x-api-key": "k"}}
    replies = [front.post(chat(model=name), **key) for name in ("plain", "m", "other-small")]
    assert [reply.status_code for reply in replies] == [200, 404, 404]
    assert "other-small" in replies[-1].text
    assert [card["id"] for card in front.http.get("/v1/models", **key).json()["data"]] == ["plain"]
    assert front.http.get("/v1/models/other-small", **key).status_code == 404


def test_a_reload_applies_at_once(rig):
    engines = rig.engine(), rig.engine(models=("n",))
    pools = [pool("both", engines[0], name="old"), pool("both", engines[1])]
    front = rig.gateway(*pools, aliases=[Alias("m", weighted(m=1, n=0))])
    assert model_of(front.post()) == "m"
    wanted = Settings(pools=pools, aliases=[Alias("m", weighted(m=0, n=1))])
    front.gateway._reread = lambda: reloaded(front.gateway._settings, wanted)
    assert rig.run(front.gateway.reload()) == []
    assert model_of(front.post()) == "n"


def load(tmp_path, aliases):
    (path := tmp_path / "fleet.yaml").write_text(f"version: 1\naliases: {aliases}\n")
    return fleet_file.load(path).aliases


def test_names_are_read_as_they_are_written(tmp_path):
    written = "[{name: GPT-4.1, models: Org/M-8B}, {name: 4, models: {name: 5, weight: .5}}]"
    wanted = [Alias("GPT-4.1", ["Org/M-8B"]), Alias("4", [AliasModel("5", 0.5)])]
    assert load(tmp_path, written) == wanted


@pytest.mark.parametrize(
    ("aliases", "message"),
    [
        ("[{name: a}]", "`models` is missing"),
        ("[{name: a, model: m}]", "Did you mean `models`"),
        ("[{name: a, models: []}]", "list 1 to 16 models"),
        (f"[{{name: a, models: {list(range(17))}}}]", "list 1 to 16 models"),
        (str([{"name": n, "models": "m"} for n in range(257)]), "may be 256 aliases"),
        ("[{name: a, models: m}, {name: a, models: n}]", "two aliases are named 'a'"),
        ("[{name: a, models: [m, {name: n, weight: 5}]}]", "every model a weight, or none"),
        ("[{name: a, models: [{name: m}, {name: n, weight: 5}]}]", "`weight` is missing"),
        ("[{name: a, models: [m, m]}]", "'m' is listed twice"),
        ("[{name: a, models: [{name: m, weight: 0}]}]", "a weight above 0"),
        ("[{name: a, models: [{name: m, weight: -1}]}]", "must be at least 0"),
        ("[{name: a, models: [{name: m, weight: 5%}]}]", "not a plain number"),
        ("[{name: a, models: b}, {name: b, models: m}]", "'b' is a pattern or an alias"),
        ("[{name: a, models: m-*}]", "is a pattern or an alias"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_alias_is_refused_with_its_line(tmp_path, aliases, message):
    with pytest.raises(UsageError, match=f"line 2, `aliases.*{message}"):
        load(tmp_path, aliases)
