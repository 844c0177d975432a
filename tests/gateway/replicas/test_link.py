"""Who may use the link, and what it does with frames that it did not expect."""

import contextlib
import re
import socket
import ssl
import subprocess
from pathlib import Path

import msgspec
import pytest
import trustme

from pdrouter import net
from pdrouter.config import fleet_file
from pdrouter.config.replicas import address_of
from pdrouter.config.settings import Kubernetes, Replicas, Tls
from pdrouter.config.tls import peer_context
from pdrouter.errors import UsageError
from pdrouter.gateway.replicas import link, wire
from tests.gateway.fleet.kubernetes.mock_api import SELECTOR, MockApi, pod, write_kubeconfig
from tests.gateway.replicas.support import certificates
from tests.support.processes import wait_until
from tests.support.rig import pool


class Caller:
    """The other end of a link, written by hand as another release might."""

    def __init__(self, front, context):
        port = front.gateway._settings.replicas.port
        self.sock = socket.create_connection(("127.0.0.1", port), timeout=60)
        if context is not None:
            self.sock = context.wrap_socket(self.sock)
        self._file = self.sock.makefile("rb")

    def send(self, frame):
        body = msgspec.msgpack.encode(frame)
        self.sock.sendall(len(body).to_bytes(4) + body)

    def frames(self):
        with contextlib.suppress(ssl.SSLError, ConnectionError):
            while len(head := self._file.read(4)) == 4:
                yield msgspec.msgpack.decode(self._file.read(int.from_bytes(head)))

    def close(self):
        self._file.close()
        self.sock.close()


@pytest.fixture
def front(rig, cluster):
    return cluster.start(1, pool("both", rig.engine()), limits={"link_seconds": 60})[0]


@pytest.mark.parametrize("shows", ["the certificate", "none", "another authority's"])
def test_only_a_peer_with_the_certificate_is_told_anything(front, cluster, tmp_path, shows):
    context = ssl.create_default_context(cafile=cluster.tls.ca_file)
    context.check_hostname = False
    if shows != "none":
        own = cluster.tls if shows == "the certificate" else certificates(tmp_path / "other")
        context.load_cert_chain(own.cert_file)
    with contextlib.closing(Caller(front, context)) as caller:
        assert (next(caller.frames(), None) is not None) == (shows == "the certificate")


def test_a_replica_does_not_follow_one_whose_certificate_it_does_not_trust(
    rig, cluster, tmp_path, caplog
):
    cluster.plan(2, pool("both", rig.engine()))
    cluster.add(0)
    assert cluster.add(1, tls=certificates(tmp_path / "other")).metric("leader") == 1
    assert "certificate verify failed" in caplog.text


def test_renewed_certificates_are_taken_up_with_no_restart(rig, cluster, tmp_path):
    cluster.plan(2, pool("both", rig.engine()))
    cluster.add(0)
    certificates(tmp_path, trustme.CA())
    cluster.add(1)
    assert cluster.wait_joined(0, 1) == 0


def test_the_manuals_certificate_serves(rig, cluster, tmp_path):
    manual = (Path(__file__).parents[3] / "docs/replicas.md").read_text()
    (line,) = re.findall(r"^openssl .*?link\.crt$", manual, re.S | re.M)
    subprocess.run(["sh", "-c", line], cwd=tmp_path, check=True, capture_output=True)
    cluster.tls = Tls(*(str(tmp_path / f"link.{end}") for end in ("crt", "key", "crt")))
    cluster.start(2, pool("both", rig.engine()))
    assert cluster.fronts[1].post().status_code == 200


def test_replicas_find_each_other_by_a_pod_selector(rig, tmp_path):
    with contextlib.closing(MockApi()) as api:
        cluster = Kubernetes(
            SELECTOR, kubeconfig=write_kubeconfig(tmp_path / "k", api.url, api.token)
        )
        tls, port, workers = certificates(tmp_path), net.free_port(), pool("both", rig.engine())
        fronts = []
        for host in ("127.0.0.2", "127.0.0.3"):
            api.put(pod(f"gateway-{host}", host, pool=None, ready=False))
            replicas = Replicas(tls, selector=SELECTOR, host=host, port=port)
            fronts.append(rig.gateway(workers, replicas=replicas, kubernetes=cluster))
        wait_until(lambda: [front.metric("leader") for front in fronts] == [1, 0], 60)
        wait_until(lambda: fronts[0].metric("replicas_listed") == 2)
        wait_until(lambda: fronts[0].metric("replicas_joined") == 2)
        assert fronts[1].post().status_code == 200


def test_a_follower_that_speaks_the_first_protocol_with_new_fields_is_served(front, cluster):
    """If this fails, replicas of the last release can no longer join: raise `PROTOCOL`."""
    url, new = front.workers()["both-0"]["url"], {"from_the_next_release": 1}
    dialect = front.workers()["both-0"]["dialect"]
    server = {"url": url, "dialect": dialect, "workers": ["mine"], "draining": False}
    with contextlib.closing(Caller(front, peer_context(cluster.tls, accepts=False))) as caller:
        assert next(caller.frames())["protocol"] == wire.PROTOCOL == 2
        caller.send({"type": "Standing", "protocol": 1, "node": "n", "replica": "r", **new})
        listed = {"servers": [server | {"unreachable": False} | new], "settings": {}}
        caller.send({"type": "Listed", **listed, **new})
        caller.send({"type": "Joined"})
        caller.send({"type": "Arrived", "job": {"id": 7, "model": "m", "tokens": 9, **new}, **new})
        (start,) = next(frame for frame in caller.frames() if isinstance(frame, list))
        assert start["leg"] == {"job": 7, "attempt": 1, "phase": "whole", "worker": "mine"}
        assert "send_by" not in start
        assert front.workers()["both-0"]["inflight"] == 1
        caller.send({"type": "Finished", "leg": start["leg"], **new})
        wait_until(lambda: front.workers()["both-0"]["inflight"] == 0)


@pytest.mark.parametrize(
    "sent",
    [
        pytest.param((link.MAX_FRAME_BYTES + 1).to_bytes(4), id="too long"),
        pytest.param(b"\0\0\0\1\xc1", id="not MessagePack"),
        pytest.param(b"\0\0\0\x08\x81\xa4type\xa1X", id="of no known kind"),
    ],
)
def test_a_bad_frame_closes_its_link_and_nothing_else(front, cluster, caplog, sent):
    with contextlib.closing(Caller(front, peer_context(cluster.tls, accepts=False))) as caller:
        caller.sock.sendall(sent)
        assert len(list(caller.frames())) <= 1
    assert "a frame cannot be read" in caplog.text
    assert front.post().status_code == 200


def test_a_follower_that_reads_nothing_is_dropped(rig, cluster, monkeypatch, caplog):
    monkeypatch.setattr(link, "MAX_UNSENT_BYTES", 100_000)
    (front,) = cluster.start(1, pool("both", rig.engine()), limits={"link_seconds": 60})
    with contextlib.closing(Caller(front, peer_context(cluster.tls, accepts=False))) as caller:
        caller.send(wire.Standing(1, "n", "r"))
        caller.send(wire.Listed([], {}))
        edits = {f"http://{'h' * 60}{number}:1": {"version": 1} for number in range(5000)}
        with contextlib.suppress(OSError):
            for version in range(2, 200):  # Each is passed on to every follower.
                caller.send(
                    {"type": "Edited", "edits": edits | {"http://h:1": {"version": version}}}
                )
        wait_until(lambda: "bytes unread" in caplog.text, 60)
    assert front.post().status_code == 200


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("gateway-1", ("gateway-1", 8700)),
        (" Gateway.local:9 ", ("gateway.local", 9)),
        ("fd00::1", ("fd00::1", 8700)),
        ("[fd00::1]:9", ("fd00::1", 9)),
    ],
)
def test_addresses(text, address):
    assert address_of(text, 8700) == address


@pytest.mark.parametrize(
    ("lines", "complaint"),
    [
        ("replicas: {addresses: [a]}", "tls"),
        (
            "replicas: {addresses: [a], tls: {cert_file: CERT}}",
            "needs a `cert_file` and a `ca_file`",
        ),
        ("replicas: {addresses: [a], tls: {cert_file: none.pem, ca_file: CA}}", "cannot load"),
        ("replicas: {tls: TLS}", "`addresses` or their `selector`"),
        ("replicas: {addresses: [a], selector: a=b, tls: TLS}", "not both"),
        ("replicas: {addresses: ['http://a:1'], tls: TLS}", "not a replica's address"),
        ("replicas: {addresses: ['a:0'], tls: TLS}", "not a replica's address"),
        ("replicas: {addresses: ['a:70000'], tls: TLS}", "not a replica's address"),
        ("replicas: {addresses: ['a, b'], tls: TLS}", "not a replica's address"),
        ("drain: [all-1]", "no worker has the name or URL 'all-1'"),
    ],
)
def test_a_bad_fleet_file_is_refused_with_its_line(tmp_path, lines, complaint):
    tls, path = certificates(tmp_path), tmp_path / "fleet.yaml"
    lines = lines.replace("TLS", "{cert_file: CERT, ca_file: CA}")
    lines = lines.replace("CERT", tls.cert_file).replace("CA}", tls.ca_file + "}")
    path.write_text(f"version: 1\npools: [{{name: all, workers: ['a:1']}}]\n{lines}\n")
    with pytest.raises(UsageError, match="line 3") as refusal:
        fleet_file.load(path)
    assert complaint in str(refusal.value)
