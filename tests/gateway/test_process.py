"""A gateway process whose surroundings let it down."""

import asyncio
import http.client
import json
import socket
import subprocess
import sys

import httpx
import psutil
import pytest

from pdrouter import net
from pdrouter.gateway import tasks
from tests.support.processes import Server, metric, wait_until
from tests.support.rig import CHAT, Front, chat

MIB = 1024 * 1024


def main_after(code):
    return sys.executable, "-c", f"{code}\nfrom pdrouter.cli.main import main; main()"


def is_up(url):
    try:
        return httpx.get(f"{url}/health", timeout=30).is_success
    except httpx.ConnectError:
        return False


def test_log_lines_that_nobody_reads_are_dropped_and_counted(rig):
    port = net.free_port()
    small = main_after("from pdrouter import logs; logs.MAX_UNWRITTEN_BYTES = 10_000")
    flags = ("serve", "--worker", rig.engine().url, "--access-log", "--port", str(port))
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen([*small, *flags], stderr=subprocess.PIPE) as gateway:
        try:
            wait_until(lambda: is_up(url), 120)
            with httpx.Client(base_url=url, timeout=30) as client:
                for _ in range(1000):
                    assert client.post(CHAT, content=b"{").status_code == 400
            for _ in range(1000):
                with socket.create_connection(("127.0.0.1", port), timeout=30) as sock:
                    sock.sendall(b"\0 not HTTP")
                    assert sock.recv(12) == b"HTTP/1.1 400"
            assert metric(url, "pdrouter_log_lines_dropped_total") > 0
            gateway.terminate()
            assert gateway.wait(60) == 0
        finally:
            gateway.kill()


def test_with_few_file_descriptors_requests_are_refused_and_no_handle_is_stranded(rig):
    prefill, decode = rig.engine(), rig.engine()
    few = main_after("import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))")
    with Server("serve", "--prefill", prefill.url, "--decode", decode.url, command=few) as server:
        front = Front(None, server.port, rig.link)
        wait_until(lambda: front.post().headers["x-pdrouter-placement"] == "split", 60)
        decode.token_seconds = 0.1
        socks = [front.open(chat(stream=True)) for _ in range(200)]
        statuses = []
        for sock in socks:
            with sock:
                response = http.client.HTTPResponse(sock)
                response.begin()
                body = response.read()
            statuses.append(response.status)
            assert b"[DONE]" in body or json.loads(body)["error"]["code"] == "gateway_full"
        assert set(statuses) == {200, 503}
        assert "pdrouter_leg_faults_total{" not in front.http.get("/metrics").text
        wait_until(lambda: not rig.link.leases)
        assert front.post().status_code == 200


def test_long_model_names_are_not_kept(rig):
    with Server("serve", "--worker", rig.engine().url) as server:
        gateway = psutil.Process(server.process.pid)
        before = gateway.memory_info().rss
        for number in range(20):
            body = b'{"model":"%d%b"}' % (number, b"m" * 16 * MIB)
            assert httpx.post(server.url + CHAT, content=body, timeout=60).status_code == 404
        assert gateway.memory_info().rss - before < 100 * MIB


@pytest.mark.parametrize("supervised", [False, True])
async def test_a_task_that_dies_is_logged_and_a_needed_one_starts_again(
    supervised, caplog, monkeypatch
):
    monkeypatch.setattr(tasks, "RESTART_SECONDS", 0)
    runs = []

    async def work():
        runs.append(1)
        assert len(runs) > 2

    running = tasks.Tasks()
    await asyncio.wait([running.supervise(work) if supervised else running.spawn(work())])
    await asyncio.sleep(0)
    assert (len(runs), caplog.text.count("AssertionError")) == ((3, 2) if supervised else (1, 1))
