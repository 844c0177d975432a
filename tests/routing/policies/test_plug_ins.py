"""Policies from other packages: the manual's example, and the peers' rules in bench/."""

import json
import os
import re
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path
from random import Random

import httpx
import pytest

from pdrouter.config.routing import build_dispatcher, policy_names, slo_of
from pdrouter.config.settings import Settings, Targets
from pdrouter.errors import UsageError
from pdrouter.routing import events as m
from pdrouter.routing.types import Job, Refusal, Role, WorkerSpec
from tests.support.processes import PDROUTER, Server, wait_until
from tests.support.rig import CHAT, chat

ROOT = Path(__file__).parents[3]
PEERS = ROOT / "bench/peer_rules"


def install(folder, entries):
    """What pip leaves of a package's entry points."""
    info = folder / "plug_in-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plug-in\nVersion: 1\n")
    lines = [f"{name} = {target}" for name, target in entries.items()]
    (info / "entry_points.txt").write_text("\n".join(["[pdrouter.policies]", *lines]))


def entries_of(pyproject):
    return tomllib.loads(pyproject)["project"]["entry-points"]["pdrouter.policies"]


def test_the_manuals_example_routes_real_requests(tmp_path):
    page = (ROOT / "docs/routing.md").read_text()
    code, pyproject = (
        re.search(rf"```{kind}\n(.*?)```", page, re.S)[1] for kind in ("python", "toml")
    )
    (tmp_path / "my_policy.py").write_text(code)
    install(tmp_path, entries_of(pyproject))
    flags = ("--emulate=instant", "--policy=emptiest")
    with Server("up", *flags, env={"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}) as up:
        assert httpx.post(f"{up.url}/v1/completions", json={"prompt": "a"}).is_success


# The example of the first release's manual, and a reader of every name in its table. Users have
# programs like these, so they must not be edited to follow a change.
FIRST_RELEASE = """
import json, pathlib, random

def make(goals):
    def pick(workers, job, phase, rng):
        return min(workers, key=lambda worker: (worker.kv_usage, worker.depth))

    return pick

def make_reader(goals):
    example = make(goals)

    def pick(workers, job, phase, rng):
        assert isinstance(rng, random.Random)
        w = example(workers, job, phase, rng)
        seen = {
            "goals": [goals.ttft, goals.ttft_per_token, goals.tpot, goals.refuse_late],
            "phase": next(name for name in ("prefill", "decode", "whole") if phase == name),
            "worker": [w.name, w.spec.role, dict(w.spec.topology)],
            "load": [w.depth, w.queued_tokens, w.decoding_tokens, w.kv_usage],
            "tokens": [job.tokens, w.cached_tokens(job) + w.uncached_tokens(job)],
            "learned": sorted(w.learned()),
            "job": [job.model, job.session, job.priority, job.streamed],
        }
        with pathlib.Path(__file__).with_suffix(".jsonl").open("a") as file:
            print(json.dumps(seen), file=file)
        return w

    return pick
"""
TARGETS = {"ttft_seconds": 9, "ttft_seconds_per_1k_tokens": 1, "tpot_seconds": 2}


def write_old_plug_in(folder, **pools):
    (folder / "my_policy.py").write_text(FIRST_RELEASE)
    install(folder, {"emptiest": "my_policy:make_reader"})
    pools = [{"name": role, "role": role, **pool} for role, pool in pools.items()]
    fleet = {"version": 1, "policy": "emptiest", "targets": TARGETS, "pools": pools}
    (folder / "fleet.yaml").write_text(json.dumps(fleet))
    return ("--config", folder / "fleet.yaml"), {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}"}


def last_picks(folder):
    picks = [json.loads(line) for line in (folder / "my_policy.jsonl").read_text().splitlines()]
    for pick in picks:
        assert pick["goals"] == [9, 0.001, 2, False]
        assert pick["tokens"][0] == pick["tokens"][1] > 0
        assert pick["learned"] == ["link_tokens_per_s", "prefill_tokens_per_s", "step_seconds"]
        assert min(pick["load"]) >= 0
    return {pick["phase"]: pick for pick in picks}


def test_a_plug_in_for_the_first_release_works_in_serve(rig, tmp_path):
    prefill, decode = (
        {"workers": [{"url": rig.engine().url, "topology": {"zone": z}}]} for z in "ab"
    )
    flags, env = write_old_plug_in(tmp_path, prefill=prefill, decode=decode)
    headers = {"x-session-id": "s", "x-pdrouter-priority": "3"}
    with Server("serve", *flags, env=env, ready_path="/ready") as server:

        def placement(**fields):
            reply = httpx.post(server.url + CHAT, json=chat(**fields), headers=headers, timeout=60)
            return reply.raise_for_status().headers["x-pdrouter-placement"]

        wait_until(lambda: placement(stream=True) == "split")
        assert placement(n=2) == "whole"
    picks = last_picks(tmp_path)
    assert picks["prefill"]["worker"] == ["prefill-0", "prefill", {"zone": "a"}]
    assert (
        picks["decode"]["worker"]
        == picks["whole"]["worker"]
        == ["decode-0", "decode", {"zone": "b"}]
    )
    assert [picks[phase]["job"] for phase in ("prefill", "whole")] == [
        ["m", "s", 3, True],
        ["m", "s", 3, False],
    ]


def test_a_plug_in_for_the_first_release_works_in_simulate(tmp_path):
    pool = {"simulated": {"profile": "h200:gpt-oss-120b", "workers": 1}}
    flags, env = write_old_plug_in(tmp_path, prefill=pool, decode=pool)
    command = [*PDROUTER, "simulate", *flags, "--workload=chat", "--requests=50", "--rate=20"]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, check=True)
    assert "emptiest, auto" in done.stdout
    assert "Failures" not in done.stdout
    picks = last_picks(tmp_path)
    assert {phase: pick["worker"][1] for phase, pick in picks.items()} == {
        "prefill": "prefill",
        "decode": "decode",
    }
    assert min(picks["decode"]["load"][::2]) > 0  # Its depth, and its answers' prompts.


def dispatcher_with(policy, names=("a", "b"), labels=None, room=99):
    dispatcher = build_dispatcher(Settings(policy=policy), Random(0), 0.0)
    for name in names:
        spec = WorkerSpec(
            name, Role.BOTH, "x", max_inflight=room, topology=(labels or {}).get(name, {})
        )
        dispatcher.handle(m.WorkerListed(spec), 0.0)
        dispatcher.handle(m.WorkerReport(name, m.Probe.HEALTHY), 0.0)
    return dispatcher


def test_a_policy_may_refuse_and_one_that_cannot_load_is_named(tmp_path, monkeypatch):
    (tmp_path / "grumpy.py").write_text("def make(slo):\n    return lambda *_: None\n")
    install(tmp_path, {"Grumpy_One": "grumpy:make", "broken": "grumpy:absent"})
    monkeypatch.syspath_prepend(tmp_path)
    assert policy_names()[0] == "least-time"
    assert {"grumpy-one", "broken"} <= set(policy_names())
    refusal = dispatcher_with("grumpy-one").handle(m.Arrived(Job(1, None, 5)), 0.0)
    assert refusal == [m.Refuse(1, Refusal.LATE)]
    with pytest.raises(UsageError, match="cannot load the policy 'broken' from grumpy:absent"):
        dispatcher_with("broken")


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    """Installs a module's `make` as the policy `mine`."""

    def plug(source):
        (tmp_path / "mine.py").write_text(textwrap.dedent(source))
        install(tmp_path, {"mine": "mine:make"})
        monkeypatch.syspath_prepend(tmp_path)

    yield plug
    sys.modules.pop("mine", None)


@pytest.mark.parametrize(
    ("misdeed", "error"),
    [
        ("1 / 0", ZeroDivisionError),
        ("workers[0].name", ValueError),
        ("seen[0]", ValueError),  # A real worker, but a full one.
    ],
)
def test_a_policy_that_breaks_harms_only_that_request(plug_in, misdeed, error):
    plug_in(f"""
        def make(slo):
            seen = []
            def pick(workers, job, phase, rng):
                seen.extend(workers)
                return {misdeed} if job.tokens == 13 else workers[0]
            return pick
    """)
    dispatcher = dispatcher_with("mine", room=1)
    jobs = [Job(number, None, tokens) for number, tokens in enumerate([5, 5, 13, 5])]
    _, [running], *queued = (dispatcher.handle(m.Arrived(job), 0.0) for job in jobs)
    assert queued == [[], []]
    cancel, refuse, start = dispatcher.handle(m.ClientLeft(1), 0.1)
    assert cancel == m.CancelLeg(running.leg)
    assert (refuse.job, refuse.reason, type(refuse.error)) == (2, Refusal.FAILED, error)
    assert (start.leg.job, start.leg.worker, dispatcher.active) == (3, "b", 2)


def test_asking_whether_a_job_can_be_placed_calls_no_plug_in(plug_in):
    plug_in("def make(slo): return lambda *_: 1 / 0")
    assert dispatcher_with("mine").can_place(Job(1, None, 5), 0.0)


def test_a_plug_in_is_made_again_only_for_new_targets_that_it_accepts(plug_in):
    plug_in("""
        made = []
        def make(slo):
            assert slo.ttft != 13
            made.append(slo.ttft)
            place = -1 if slo.ttft else 0
            return lambda workers, *_: workers[place]
    """)
    dispatcher = dispatcher_with("mine")
    for ttft in (None, 2, 2):
        dispatcher.handle(m.SloChanged(slo_of(Targets(ttft))), 0.0)
    with pytest.raises(UsageError, match="cannot load the policy 'mine'"):
        dispatcher.handle(m.SloChanged(slo_of(Targets(13))), 0.0)
    assert sys.modules["mine"].made == [None, 2]
    assert dispatcher.handle(m.Arrived(Job(1, None, 5)), 0.0)[0].leg.worker == "b"


def talk(held, tokens=1000):
    """A prompt whose first `held` tokens are those of every other."""
    return tokens, tuple((end, end) for end in range(100, held + 1, 100))


@pytest.mark.parametrize(
    ("rule", "prompts", "want"),
    [
        pytest.param("vllm-router", [talk(400)] * 2, "aa", id="a-match-over-0.3-attracts"),
        pytest.param("vllm-router", [talk(300)] * 2, "ab", id="a-lesser-one-does-not"),
        pytest.param("vllm-router", [talk(900)] * 67, "a" * 65 + "bb", id="until-64-ahead"),
        pytest.param("sglang-gateway", [talk(900)] * 67, "a" * 65 + "ba", id="the-first-holder"),
        pytest.param("dynamo", [talk(0, 5000), talk(0), talk(0), talk(0)], "abbb", id="by-tokens"),
        pytest.param("llm-d", [talk(800)] * 3, "aaa", id="a-match-of-0.8-binds"),
        pytest.param("llm-d", [talk(700)] * 2, "ab", id="or-least-uncached-tokens"),
        pytest.param("lmetric", [talk(0, 3000), *[talk(0)] * 3], "abba", id="tokens-times-batch"),
        pytest.param("smg", [talk(900, 5000), talk(900), talk(900)], "abb", id="blind-to-caches"),
        pytest.param("conductor", [talk(0, 8000)] * 4, "bbba", id="by-true-speed"),
    ],
)
def test_the_peers_rules(rule, prompts, want, tmp_path, monkeypatch):
    install(tmp_path, entries_of((PEERS / "pyproject.toml").read_text()))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(PEERS)
    labels = {"a": {"profile": "h200:gpt-oss-120b"}, "b": {"profile": "b200:gpt-oss-120b"}}
    dispatcher = dispatcher_with(rule, labels=labels)
    jobs = [Job(number, None, *prompt) for number, prompt in enumerate(prompts)]
    assert "".join(dispatcher.handle(m.Arrived(job), 0.0)[0].leg.worker for job in jobs) == want
