"""What the doctor concludes from engines that misbehave in one way each."""

import asyncio
from itertools import chain, cycle, repeat
from random import Random

import pytest

from pdrouter.config.settings import DeclaredKv, Settings
from pdrouter.doctor.fleet import check_fleet
from pdrouter.doctor.report import Report
from pdrouter.pair_probe.prompts import LONG_WORDS, recall
from pdrouter.routing.types import Mode
from tests.pair_probe.support import Scoring, spoil
from tests.support.processes import wait_until
from tests.support.rig import pool


def examine(*pools, seconds=60, **settings):
    return asyncio.run(check_fleet(Settings(pools=list(pools), **settings), seconds))


def only_result(*pools, **options):
    _, [result] = examine(*pools, **options)
    assert (result.finding.remedy is None) == (result.finding.verdict == "ok")
    return result


def scoring(rig, **options):
    return Scoring(rig.engine(**options)).engine


def drifts(*values):
    return iter(chain(values, repeat(0.0))).__next__


@pytest.mark.parametrize(
    ("traits", "verdict", "level", "words"),
    [
        pytest.param({}, "ok", "ok", "match", id="healthy"),
        pytest.param({"drift": lambda: 0.03}, "ok", "ok", "0.03", id="rounding"),
        pytest.param({"drift": lambda: 0.12}, "wrong", "fault", "differ", id="slightly-wrong"),
        pytest.param({"drift": drifts(0.9)}, "ok", "ok", "match", id="one-alarm-is-no-verdict"),
        pytest.param(
            {"drift": cycle([0, 0.9]).__next__}, "wrong", "fault", "differ", id="at-times"
        ),
        pytest.param({"overflows": True}, "wrong", "fault", "distance 1.00", id="nan"),
        pytest.param({"steady": False}, "unjudged", "unchecked", "own answer", id="random-engine"),
        pytest.param({"pulls": False}, "failed", "fault", "no KV moved", id="recomputes"),
        pytest.param({"failures": 1}, "failed", "fault", "failed KV transfer", id="falls-back"),
        pytest.param({"counts": False}, "unjudged", "unchecked", "whether KV", id="no-metrics"),
        pytest.param({"decode_reply": (500, {})}, "failed", "fault", "500", id="load-fails"),
        pytest.param({"decode_reply": (503, {})}, "unjudged", "unchecked", "503", id="busy"),
        pytest.param({"decode_reply": (200, b"<")}, "failed", "fault", "completion", id="not-json"),
    ],
)
def test_verdict(rig, traits, verdict, level, words):
    prefill, decode = scoring(rig), Scoring(rig.engine())
    vars(decode).update(traits)
    result = only_result(pool("prefill", prefill), pool("decode", decode.engine))
    assert (result.finding.verdict, result.level) == (verdict, level)
    assert words in result.finding.detail
    assert not rig.link.leases
    assert rig.link.stale_reads == 0


@pytest.mark.parametrize(
    ("noise", "drift", "weights", "verdict"),
    [
        pytest.param(0.3, 0.3, None, "ok", id="as-the-prefill-worker-answers"),
        pytest.param(0.3, 0.15, None, "ok", id="between-the-two"),
        pytest.param(0.0, 0.15, None, "wrong", id="the-same-distance-with-no-noise"),
        pytest.param(0.1, 0.25, None, "wrong", id="beyond-both"),
        pytest.param(0.1, 0.25, "mxfp4", "ok", id="beyond-both-with-unlike-weights"),
        pytest.param(0.3, 0.9, "mxfp4", "wrong", id="far-beyond-both"),
        pytest.param(0.9, 0.9, None, "wrong", id="the-prefill-worker-is-another-model"),
    ],
)
def test_the_tolerance_follows_the_pairs_own_noise(rig, noise, drift, weights, verdict):
    prefill, decode = Scoring(rig.engine()), Scoring(rig.engine(), lambda: drift)
    prefill.lean = noise
    pools = pool("prefill", prefill.engine), pool("decode", decode.engine, weights=weights)
    assert only_result(*pools).finding.verdict == verdict


@pytest.mark.parametrize(("drift", "verdict"), [(0.12, "ok"), (0.6, "wrong")])
def test_rounding_on_the_wire_is_allowed_for(rig, drift, verdict):
    prefill, decode = scoring(rig), Scoring(rig.engine(), lambda: drift)
    prefill.metrics += 'kvtransfer_format_info{dtype="fp8_e4m3fn",rounds="true"} 1\n'
    result = only_result(pool("prefill", prefill), pool("decode", decode.engine))
    assert result.finding.verdict == verdict


@pytest.mark.parametrize(("attention", "words"), [("", 2 * 128), ("5 window 1024 + 1 full", 1200)])
def test_a_handoff_that_keeps_only_the_last_window_is_caught(rig, attention, words):
    prefill = spoil(scoring(rig), when=lambda prompt: len(prompt.split()) > words)
    prefill.metrics += f'kvtransfer_format_info{{attention="{attention}"}} 1\n'
    result = only_result(pool("prefill", prefill), pool("decode", rig.engine()))
    assert result.finding.verdict == "wrong"


def test_the_long_prompts_answer_lies_outside_its_last_windows():
    prompt, answer = recall(Random(0), LONG_WORDS)
    assert " ".join(answer) in prompt
    assert set(answer).isdisjoint(prompt.split()[-2 * 128 :])


def test_each_run_has_its_own_salt_and_both_legs_share_one(rig):
    prefill, decode = scoring(rig), scoring(rig)
    only_result(pool("prefill", prefill), pool("decode", decode))
    salts = [call.body["cache_salt"] for call in decode.served]
    assert len(set(salts)) == len(salts) == 4
    assert [call.body["cache_salt"] for call in prefill.served] == salts[1::2]


def refuse_logprobs(engine):
    serve = engine.behaviour
    engine.behaviour = lambda call: (
        call.error(400, "no") if "logprobs" in call.body else serve(call)
    )


@pytest.mark.parametrize("refuser", [None, 0, 1])
@pytest.mark.parametrize("spoils", [False, True])
def test_without_logprobs_or_metrics_the_text_is_judged(rig, spoils, refuser):
    prefill, decode = engines = spoil(rig.engine(), lambda _: spoils), rig.engine()
    if refuser is not None:
        refuse_logprobs(engines[refuser])
    result = only_result(pool("prefill", prefill), pool("decode", decode))
    assert result.finding.verdict == ("wrong" if spoils else "ok")
    assert not rig.link.leases


def test_a_prefill_worker_without_a_connector(rig):
    prefill = scoring(rig)
    prefill.behaviour = lambda call: call.reply(200, {"kv_transfer_params": None})
    result = only_result(pool("prefill", prefill), pool("decode", scoring(rig)))
    assert result.finding.verdict == "failed"
    assert "--kv-transfer-config" in result.finding.remedy


def hang_on_decode(engine):
    serve = engine.behaviour
    engine.behaviour = lambda call: asyncio.Event().wait() if call.handoff else serve(call)


def test_an_interrupted_probe_leaves_no_lease(rig):
    prefill, decode = scoring(rig), scoring(rig)
    hang_on_decode(decode)

    async def interrupt():
        settings = Settings(pools=[pool("prefill", prefill), pool("decode", decode)])
        checking = asyncio.create_task(check_fleet(settings, 60))
        await asyncio.to_thread(wait_until, lambda: len(decode.served) == 2)
        assert rig.link.leases
        checking.cancel()
        await asyncio.wait([checking])

    asyncio.run(interrupt())
    wait_until(lambda: not rig.link.leases and not decode.open)


def test_a_decode_worker_that_hangs(rig):
    decode = scoring(rig)
    hang_on_decode(decode)
    result = only_result(pool("prefill", scoring(rig)), pool("decode", decode), seconds=3)
    assert result.finding.verdict == "failed"
    assert "within 3 s" in result.finding.detail
    wait_until(lambda: not rig.link.leases)


def sglang_pools(rig, drift=0.0):
    decode = Scoring(rig.engine(sglang_role="decode"), lambda: drift)
    decode.counts, decode.engine.metrics = False, ""
    return pool("prefill", scoring(rig, sglang_role="prefill")), pool("decode", decode.engine)


@pytest.mark.parametrize(("spoils", "verdict"), [(False, "ok"), (True, "wrong")])
def test_sglang_alone_is_judged_by_the_known_answer(rig, spoils, verdict):
    prefill = spoil(rig.engine(sglang_role="prefill"), lambda _: spoils)
    result = only_result(pool("prefill", prefill), pool("decode", rig.engine(sglang_role="decode")))
    assert result.finding.verdict == verdict
    assert "the known ones" in result.finding.detail


@pytest.mark.parametrize(("drift", "verdict"), [(0.0, "ok"), (0.9, "wrong")])
def test_sglang_is_judged_against_a_whole_worker(rig, drift, verdict):
    whole = pool("both", scoring(rig), engine="sglang")
    assert only_result(*sglang_pools(rig, drift), whole).finding.verdict == verdict


def test_a_failed_sglang_prefill_closes_the_decode_leg(rig):
    prefill, decode = rig.engine(sglang_role="prefill"), rig.engine(sglang_role="decode")
    prefill.behaviour = lambda call: call.error(500, "no bootstrap server")
    result = only_result(pool("prefill", prefill), pool("decode", decode))
    assert result.finding.verdict == "failed"
    assert "no bootstrap server" in result.finding.detail
    wait_until(lambda: not decode.open)


def test_half_of_an_sglang_fleet_is_a_fault(rig):
    checks, results = examine(pool("decode", rig.engine(sglang_role="decode")))
    assert not results
    assert [c.subject for c in checks if c.level == "fault"] == ["decode-0"]


def test_declared_formats_that_do_not_fit_are_not_probed(rig):
    prefill, decode = scoring(rig), scoring(rig)
    result = only_result(
        pool("prefill", prefill, kv=DeclaredKv(dtype="fp8_e4m3fn")),
        pool("decode", decode, kv=DeclaredKv(dtype="fp8_e4m3fnuz")),
    )
    assert (result.level, result.finding.verdict) == ("fault", "incompatible")
    assert "fp8_e4m3fnuz" in result.finding.detail
    assert not prefill.calls


def test_another_model_is_a_fault_only_for_a_worker_with_no_partner(rig):
    def pools(model):
        roles = ("prefill", "decode")
        return [pool(role, scoring(rig, models=(model,)), name=f"{model}-{role}") for role in roles]

    a, b = pools("a"), pools("b")
    assert only_result(a[0], b[1]).level == "fault"
    assert sorted(result.level for result in examine(*a, *b)[1]) == ["info", "info", "ok", "ok"]


@pytest.mark.parametrize(
    ("roles", "placement", "pairs"),
    [
        (["both", "both"], Mode.AUTO, []),
        (["both", "both"], Mode.SPLIT, [("0", "1"), ("1", "0")]),
        (["prefill", "both"], Mode.AUTO, [("0", "1")]),
        (["decode", "both"], Mode.AUTO, [("1", "0")]),
        (["prefill", "decode", "both"], Mode.AUTO, [("0", "1")]),
        (["prefill", "decode"], Mode.WHOLE, []),
    ],
)
def test_only_the_pairs_that_the_roles_call_for_must_pass(rig, roles, placement, pairs):
    engines = [Scoring(rig.engine()) for _ in roles]
    for engine in engines:
        engine.decode_reply = (503, {})
    pools = [pool(role, engines[n].engine, name=str(n)) for n, role in enumerate(roles)]
    _, results = examine(*pools, placement=placement)
    assert [result.pair.pools for result in results if result.level == "unchecked"] == pairs
    assert {result.level for result in results} <= {"unchecked", "warning"}


@pytest.mark.parametrize(
    ("connectors", "levels"),
    [((True, True), ["ok", "ok"]), ((True, False), []), ((False, False), [])],
)
def test_replicas_that_have_a_connector_are_probed(rig, connectors, levels):
    engines = [scoring(rig) for _ in connectors]
    for engine, has_one in zip(engines, connectors, strict=True):
        if not has_one:
            engine.behaviour = lambda call: call.reply(200, {"choices": []})
    checks, results = examine(pool("both", *engines))
    assert [result.level for result in results] == levels
    assert {check.level for check in checks} == {"ok"}
    assert not rig.link.leases


def test_every_data_parallel_rank_is_probed(rig):
    prefill = scoring(rig)
    _, results = examine(
        pool("prefill", prefill, data_parallel_size=2), pool("decode", scoring(rig))
    )
    assert [result.finding.verdict for result in results] == ["ok", "ok"]
    assert {call.headers["x-data-parallel-rank"] for call in prefill.served} == {"0", "1"}


@pytest.mark.parametrize(("key", "level"), [("secret", "ok"), ("stale", "fault"), (None, "fault")])
def test_worker_keys(rig, key, level):
    prefill, decode = scoring(rig), scoring(rig)
    decode.api_key = "secret"
    checks, results = examine(pool("prefill", prefill), pool("decode", decode, api_key=key))
    assert checks[1].level == level
    assert [result.level for result in results] == ["ok"] * (level == "ok")
    assert "secret" not in str(Report([], checks, results).to_json())


def test_an_unhealthy_worker_and_a_missing_bootstrap_server(rig):
    loading, prefill = scoring(rig), scoring(rig)
    loading.health = 503
    mooncake = {"connector": "mooncake", "options": {"bootstrap_port": prefill.port}}
    checks, _ = examine(pool("prefill", prefill, **mooncake), pool("decode", loading))
    assert [check.level for check in checks] == ["fault", "fault"]
    assert "bootstrap" in checks[0].detail
    assert "503" in checks[1].detail


def test_a_model_name_cannot_steer_the_terminal(rig):
    report = Report([], *examine(pool("both", scoring(rig, models=("m\x1b[2J\nok",)))))
    assert "m\\x1b[2J\\nok" in report.to_text()
