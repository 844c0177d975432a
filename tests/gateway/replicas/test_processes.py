"""`serve --processes`, and replicas of such, as real processes."""

import contextlib
import os
import signal
import socket
import subprocess
from collections import Counter

import httpx
import psutil
import yaml

from pdrouter import net
from tests.gateway.replicas.support import ADMIN, Gate, Wire, begin_stream, certificates, finish
from tests.support.processes import PDROUTER, Server, wait_until
from tests.support.rig import CHAT, Front, chat

# These count polls and legs exactly, so a process that a busy machine starves must not seem dead.
PATIENT = {"link_seconds": 10, "drain_delay_seconds": 0}


def write(path, **settings):
    path.write_text(yaml.safe_dump({"version": 1, "admin_key": "root", **settings}))
    return path


def gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def children(server):
    listed = psutil.Process(server.process.pid).children()
    return sorted(child.pid for child in listed if not gone(child))


def status(server):
    return httpx.get(f"{server.url}/admin/status", headers=ADMIN, timeout=60, verify=False).json()


def post(server, key="", count=1):
    """Each on a new connection, so that any process may get it."""
    headers = {"x-api-key": key, "connection": "close"}
    with httpx.Client(base_url=server.url, headers=headers, timeout=60, verify=False) as client:
        return Counter(client.post(CHAT, json=chat()).status_code for _ in range(count))


def wait_whole(server, processes):
    def whole():
        return [row["processes"] for row in status(server).get("replicas", ())] == processes

    wait_until(whole, 120, f"{processes} processes to join")


def is_listening(port):
    with socket.socket() as sock:
        return sock.connect_ex((net.LOOPBACK, port)) == 0


def test_processes_count_as_one_are_replaced_and_reload_and_stop_together(rig, tmp_path):
    engine = rig.engine()
    fleet = {"pools": [{"name": "all", "workers": [engine.url]}], "limits": PATIENT}
    config = write(tmp_path / "fleet.yaml", api_keys=["old"], **fleet)
    with Server("serve", "--config", config, "--processes", 3) as server:
        wait_whole(server, [3])
        assert post(server, "old", 20) == {200: 20}
        assert server.metric("pdrouter_requests_total") == 20
        assert server.metric("pdrouter_request_duration_seconds_count") == 20
        assert server.metric("pdrouter_worker_up") == server.metric("pdrouter_leader") == 1
        assert status(server)["traffic"]["outcomes"]["ok"] == 20

        write(config, api_keys=["new"], drain=["all-0"], **fleet)
        assert httpx.post(f"{server.url}/admin/reload", headers=ADMIN, timeout=60).is_success
        assert post(server, "new", 10) == {503: 10}
        write(config, api_keys=["newer"], **fleet)
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: server.log.count("reloaded the fleet file") == 6, 60)
        assert "is draining, by the fleet file" in server.log
        counted = server.metric("pdrouter_requests_total")

        for pid in children(server):  # The leader is among them.
            os.kill(pid, signal.SIGKILL)
            wait_until(lambda pid=pid: len({*children(server)} - {pid}) == 3, 60)
            wait_whole(server, [3])
        assert server.metric("pdrouter_requests_total") == counted
        assert post(server, "newer", 10) + post(server, "old", 10) == {200: 10, 401: 10}

        gate, pids = Gate(rig, engine, midway=True), children(server)
        headers = {"x-api-key": "newer"}
        with httpx.stream(
            "POST", server.url + CHAT, json=chat(stream=True), headers=headers, timeout=60
        ) as stream:
            for pid in (*pids, server.process.pid):  # As systemd does it.
                os.kill(pid, signal.SIGTERM)
            wait_until(lambda: not is_listening(server.port), 60)
            gate.open()
            assert stream.read().endswith(b"[DONE]\n\n")
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log


def test_a_port_is_not_shared_with_another_gateway_nor_kept_after_the_parent_dies(rig):
    flags = ("serve", "--worker", rig.engine().url, "--processes", "2")
    with Server(*flags) as server:
        second = [*PDROUTER, *flags, "--port", str(server.port)]
        ended = subprocess.run(second, capture_output=True, text=True, timeout=120)
        assert (ended.returncode, "already in use" in ended.stderr) == (2, True)
        orphans = [psutil.Process(pid) for pid in children(server)]
        server.kill()
        wait_until(lambda: all(map(gone, orphans)), 60)


def test_a_process_that_cannot_start_stops_the_rest_and_says_why(rig, tmp_path):
    (folder := tmp_path / ("long" * 30)).mkdir()
    flags = ("serve", "--worker", rig.engine().url, "--processes", "2")
    ended = subprocess.run(
        [*PDROUTER, *flags, "--port", str(net.free_port())],
        env=os.environ | {"TMPDIR": str(folder)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (ended.returncode, "Set TMPDIR" in ended.stderr) == (2, True), ended.stderr
    assert list(folder.iterdir()) == []


def test_three_replicas_of_two_processes_keep_one_limit_poll_once_and_send_no_secret(rig, tmp_path):
    engine, tls, ports = rig.engine(), certificates(tmp_path), net.free_ports(3)
    engine.api_key = "worker-secret"
    wires = [Wire(port, tls) for port in ports]
    for wire in wires:
        rig.run(wire.open())
    config = write(
        tmp_path / "fleet.yaml",
        pools=[
            {"name": "all", "workers": [engine.url], "max_inflight": 4, "api_key": engine.api_key}
        ],
        replicas={
            "addresses": [f"127.0.0.1:{wire.port}" for wire in wires],
            "port": "${LINK_PORT}",
            "tls": {"cert_file": tls.cert_file, "ca_file": tls.ca_file},
        },
        admin_key="root",
        limits=PATIENT,
    )
    with contextlib.ExitStack() as stack:
        flags = ("serve", "--config", config, "--processes", 2)
        servers = [stack.push(Server(*flags, env={"LINK_PORT": str(port)})) for port in ports]
        for server in servers:
            server.wait_ready()
        for wire in wires:
            stack.callback(lambda wire=wire: rig.run(wire.close()))
        wait_whole(servers[2], [2, 2, 2])
        polls, began = engine.probes, rig.loop.time()

        gate, fronts = Gate(rig, engine), [Front(None, it.port, rig.link) for it in servers]
        engine.token_seconds = 0.002
        socks = [front.open(chat(stream=True)) for _ in range(20) for front in fronts]
        wait_until(lambda: status(servers[1])["queued"] == 56 and engine.open == 4, 60)
        gate.open()
        for sock in socks:
            finish(sock)
        assert (gate.most, len(engine.served)) == (4, 60)

        wait_until(lambda: engine.probes >= polls + 3)
        assert engine.probes - polls <= rig.loop.time() - began + 1.1
        assert sum(server.metric("pdrouter_requests_total") for server in servers) == 60
        assert sum(server.metric("pdrouter_leader") for server in servers) == 1

        finish(begin_stream(fronts[2]))
        fronts[2].post(headers={"authorization": "Bearer client-secret"})
        fronts[2].http.patch("/admin/workers/all-0", json={"draining": True}, headers=ADMIN)
        carried = b"".join(wire.carried for wire in wires)
        assert carried.count(b"Arrived") >= 40
        assert [word for word in (b"herons", b"secret", b"root") if word in carried] == []
