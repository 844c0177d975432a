"""`pdrouter status` against a real gateway."""

import json
import os
import re
import subprocess
from contextlib import closing

import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st

from pdrouter import net
from pdrouter.cli.main import build_parser
from pdrouter.config.settings import Targets, Tls
from pdrouter.errors import UsageError
from pdrouter.output.columns import printable
from tests.gateway.admin.fleets import named_pool, status_after
from tests.gateway.replicas.support import Cluster
from tests.pair_probe.gateways import probing, wait_for
from tests.pair_probe.support import spoil
from tests.support.processes import PDROUTER, wait_until
from tests.support.rig import chat, pool


@pytest.fixture
def status(capsys, monkeypatch):
    monkeypatch.delenv("PDROUTER_API_KEY", raising=False)

    def run(url, *flags, code=0):
        args = build_parser("status").parse_args(["status", "--url", url, *map(str, flags)])
        assert args.run(args) == code
        return capsys.readouterr().out

    return run


def test_it_shows_the_fleet_and_its_traffic(rig, status):
    prefill, _, front = rig.pair(targets=Targets(ttft_seconds=100))
    front.events(chat())
    status_after(front, 1)
    prefill.health = 500
    front.wait_state("prefill-0", "down")
    text = " ".join(status(front.url, code=1).split())
    assert re.search(r"pool prefill down \d\d:\d\d:\d\d \(\d+ s\) has 0 of 1 worker up", text)
    for part in (
        f"{front.url} is ready, with 2 PROBLEMS",
        "prefill prefill vllm/nixl - 0/1",
        "decode-0 decode decode healthy 0 0 0% 0%",
        f"prefill-0 at {prefill.url} answered 500",
        "prefill -> decode 1 100%",
        "100.00 s 100.0%",
        "Mean stages: queue",
        "A matching pair had room",
    ):
        assert part in text


def test_it_says_why_pairs_are_not_used(rig, status):
    decodes = [rig.engine() for _ in range(4)]
    with probing(rig, pool("prefill", spoil(rig.engine())), pool("decode", *decodes)) as front:
        wait_for(front, wrong=4)
        text = " ".join(status(front.url).split())
    assert "prefill-0 -> decode-0 barred split answers differ" in text
    assert text.count("Remedy: Give both the same weights") == 1
    assert "Pair probes: 4 wrong" in text
    assert "4 pairs barred - prefill-0 to decode-" in text


def test_a_follower_shows_the_replicas_and_explains_anothers_request(rig, status, tmp_path):
    with closing(Cluster(rig, tmp_path)) as cluster:
        cluster.plan(4, pool("both", rig.engine()))
        _, second, third = cluster.add(0), cluster.add(1), cluster.add(2, policy="round-robin")
        cluster.wait_joined(0, 1, 2)

        def once_the_leader_has_dialled_each_address():
            text = " ".join(status(second.url, "--api-key=root").split())
            return "(not listed)" not in text and text

        text = wait_until(once_the_leader_has_dialled_each_address, 60)
        rows = re.findall(
            r"(127\S+) (leader 1|follower 1|absent -)", text.partition("PROCESSES")[2]
        )
        assert f"replica {rows[3][0]} absent - does not route with the others" in text
        assert [state for _, state in rows] == ["leader 1", "follower 1", "follower 1", "absent -"]
        assert re.findall(r"(\S+) differs: `policy` is", text) == [rows[2][0]]
        request_id = third.post().headers["x-request-id"]
        told = status(second.url, "--api-key=root", "--request", request_id)
        assert "Placement: both-0 whole" in told


@pytest.mark.parametrize("form", ["{}/", "{}/v1", "{}/dashboard", " {} "])
def test_any_of_the_gateways_addresses_will_do(rig, status, form):
    assert "NOT READY" in status(form.format(rig.gateway().url), code=1)


@pytest.mark.parametrize("flags", [(), ("--json",), ("--request", "r")])
def test_names_cannot_drive_the_terminal(rig, status, flags):
    hostile = "\x1b]0;x\x07\x9b2J\r\n\u202e\x7f"
    engine = rig.engine(models=[f"m{hostile}"])
    front = rig.gateway(named_pool(f"pool{hostile}", "both", engine, "w"))
    front.post(chat(model=f"m{hostile}"), headers={"x-request-id": "r"})
    status_after(front, 1)
    text = status(front.url, *flags)
    assert all(line.isprintable() for line in text.split("\n"))
    if "--json" in flags:
        assert json.loads(text)["models"] == [f"m{hostile}"]
    else:
        assert r": m\x1b]0;x\x07\x9b2J\r\n\u202e\x7f" in text


@given(st.text())
def test_printable_changes_only_what_it_must(text):
    assert printable(text).isprintable()
    assert (printable(text) == text) == text.isprintable()


def test_a_pool_whose_workers_have_all_gone_is_down(rig, status):
    front = rig.gateway(pool("both", rig.engine()), pool("both", name="gone"))
    assert re.search("pool gone +down .* has 0 of 0 workers up", status(front.url, code=1))


def test_keys(rig, status, monkeypatch):
    url = rig.gateway(pool("both", rig.engine()), api_keys=["right"]).url
    with pytest.raises(UsageError, match=r"needs a key\. Pass --api-key"):
        status(url)
    monkeypatch.setenv("PDROUTER_API_KEY", "right")
    assert url in status(url)
    with pytest.raises(UsageError, match="refused the key"):
        status(url, "--api-key", "wrong")


def test_a_private_authority(rig, status, tmp_path):
    authority, ca_file, cert_file = trustme.CA(), tmp_path / "ca.pem", tmp_path / "cert.pem"
    authority.cert_pem.write_to_path(ca_file)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(cert_file)
    url = f"https://127.0.0.1:{rig.gateway(tls=Tls(str(cert_file))).port}"
    assert url in status(url, "--ca-file", ca_file, code=1)
    with pytest.raises(UsageError, match="Name its authority with --ca-file"):
        status(url)


@pytest.mark.parametrize(
    ("url", "flags", "message"),
    [
        ("ftp://127.0.0.1", (), "--url takes a gateway's address"),
        ("http://me:secret@127.0.0.1", (), "--url takes a gateway's address"),
        ("{}", (), "answered 404 on /admin/status"),
        ("{}", ("--api-key", "clé"), "printable ASCII"),
        ("{}", ("--request", "r", "--list", "slow"), "one thing at a time"),
        ("{}", ("--ca-file", "missing.pem"), "missing.pem.*Check --ca-file"),
    ],
)
def test_mistakes(rig, status, url, flags, message):
    with pytest.raises(UsageError, match=message):
        status(url.format(rig.engine().url), *flags)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"<html>", "sent no status"),
        (b'{"version": 1}', "sent no status"),
        (b'{"version": 2}', "sends status version 2"),
        (b" " * (17 << 20), "too long a reply"),
    ],
    ids=["page", "fields-missing", "newer", "endless"],
)
def test_another_kind_of_server(rig, status, body, message):
    async def reply(call):
        call.reply(200, body)

    engine = rig.engine()
    engine._get = reply
    with pytest.raises(UsageError, match=message):
        status(engine.url)


def test_the_real_command_exits_with_0_or_2(rig):
    def run(url):
        env = os.environ | {"PYTHONIOENCODING": "ascii"}
        command = [*PDROUTER, "status", "--url", url]
        return subprocess.run(command, capture_output=True, text=True, env=env)

    shown = run(rig.gateway(named_pool("池", "both", rig.engine(), "w")).url)
    assert (shown.returncode, shown.stderr) == (0, "")
    assert r"\u6c60" in shown.stdout
    with net.bind(net.LOOPBACK, 0) as deaf:
        failed = run(f"127.0.0.1:{deaf.getsockname()[1]}")
    assert (failed.returncode, failed.stdout, failed.stderr.count("\n")) == (2, "", 1)
    assert "cannot reach" in failed.stderr
