"""`pdrouter up` as a process manager. Emulated workers keep these quick."""

import os
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from pdrouter.net import free_port
from pdrouter.worker.emulated.language import expected_answer
from tests.support.processes import PDROUTER, Server, wait_until

EMULATED = ("up", "--emulate", "instant")


def all_gone(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(alive, processes))


def test_the_printed_curl_example_is_split_at_once():
    with Server(*EMULATED) as up:
        wait_until(lambda: "/dashboard" in up.log, 120)
        assert up.log.index("probe of 'prefill-0' to 'decode-0': ok") < up.log.index("is ready")
        example = up.log[up.log.index("curl ") :].split("\n\n")[0].replace("\\\n", "")
        _, url, _, header, _, body = shlex.split(example)
        response = httpx.post(url, content=body, headers=[header.split(": ")])
    assert (response.status_code, response.headers["x-pdrouter-placement"]) == (200, "split")


def test_a_pair_that_fails_its_probe_is_named_before_the_announcement(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if '--role=decode' in sys.orig_argv:\n"
        "    from kvtransfer import KvAgent\n"
        "    real = KvAgent.pull\n"
        "    async def pull(self, *args, **options):\n"
        "        transfer = await real(self, *args, **options)\n"
        "        for block in args[1][0]:\n"
        "            self._pool.memory.view[block * self.format.block_bytes] ^= 0x80\n"
        "        return transfer\n"
        "    KvAgent.pull = pull\n"
    )
    path = os.pathsep.join([str(tmp_path), *sys.path])
    with Server(*EMULATED, env={"PYTHONPATH": path}) as up:
        wait_until(lambda: "/dashboard" in up.log, 120)
        assert (
            "prefill-0 to decode-0 did not pass its probe (barred)"
            in up.log.partition("is ready")[0]
        )
        response = httpx.post(f"{up.url}/v1/completions", json={"prompt": "a"})
    assert response.json()["choices"][0]["text"] == expected_answer("a", 16)


def test_keys_come_from_the_environment_and_keep_other_users_from_the_workers():
    keys = {"PDROUTER_API_KEY": "client", "PDROUTER_ADMIN_KEY": "admin"}
    body = {"prompt": "a private prompt " * 20}
    with Server(*EMULATED, "--prefill=2", env=keys) as up, httpx.Client() as http:

        def post(url, key):
            return http.post(url, json=body, headers={"authorization": f"Bearer {key}"})

        wait_until(lambda: "/dashboard" in up.log, 120)
        assert "did not pass" not in up.log
        assert post(f"{up.url}/v1/completions", "none").status_code == 401
        assert post(f"{up.url}/v1/completions", "client").headers["x-pdrouter-placement"] == "split"
        assert post(f"{up.url}/admin/workers", "client").status_code == 401
        assert post(f"{up.url}/admin/workers", "admin").status_code not in (401, 403)
        for worker in psutil.Process(up.process.pid).children():
            flags = dict(word.split("=", 1) for word in worker.cmdline() if "=" in word)
            url = f"http://127.0.0.1:{flags['--port']}/v1/completions"
            secret = worker.environ()["PDROUTER_WORKER_API_KEY"]
            assert [post(url, key).status_code for key in ("none", "client", secret)] == [
                401,
                401,
                200,
            ]
            assert secret not in " ".join(worker.cmdline()) + up.log
            folder = Path(flags["--kv-events-folder"])
            assert (folder.stat().st_mode & 0o077, len(list(folder.iterdir()))) == (0, 6)
            # HTTP, and the KV port, where a lease's token is needed.
            assert sum(each.status == "LISTEN" for each in worker.net_connections()) == 2
    assert not folder.exists()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
@pytest.mark.parametrize("ready", [False, True], ids=["while-starting", "once-ready"])
def test_no_process_is_left_behind(stop, ready):
    up = Server(*EMULATED)
    try:
        parent = psutil.Process(up.process.pid)
        workers = wait_until(lambda: len(found := parent.children()) == 2 and found, 120)
        if ready:
            up.wait_ready()
        up.process.send_signal(stop)
        up.process.wait(60)
        wait_until(lambda: all_gone(workers), 60)
        assert "Traceback" not in up.log
    finally:
        up.__exit__()


def test_a_worker_that_dies_is_started_again():
    with Server(*EMULATED) as up:
        [first, _] = psutil.Process(up.process.pid).children()
        first.kill()
        wait_until(lambda: up.metric("pdrouter_worker_up") == 1)
        wait_until(lambda: up.metric("pdrouter_worker_up") == 2, 120)


def refusal(*flags, command=PDROUTER):
    ended = subprocess.run([*command, *flags], capture_output=True, text=True, timeout=200)
    assert (ended.returncode, "Traceback" in ended.stderr) == (2, False), ended.stderr
    [message] = [line for line in ended.stderr.splitlines() if "error:" in line]
    return message


@pytest.mark.parametrize(
    ("flags", "variable", "cause"),
    [
        (["--host=0.0.0.0"], None, "--allow-anonymous"),
        ([], "PDROUTER_API_KEY", "not empty"),
        ([], "PDROUTER_WORKER_API_KEY", "not empty"),
    ],
)
def test_it_has_the_start_up_checks_of_serve(monkeypatch, flags, variable, cause):
    if variable:
        monkeypatch.setenv(variable, "")
    assert cause in refusal(*EMULATED, f"--port={free_port()}", *flags)


def test_a_busy_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        assert f"port {port} on 127.0.0.1 is already in use" in refusal("up", f"--port={port}")


def test_an_unknown_model_is_named():
    assert "./nothing" in refusal("up", "--model=./nothing", f"--port={free_port()}")


def test_a_failed_start_gives_the_workers_message_once_and_leaves_nothing():
    profile = f"no-such-profile-{free_port()}"
    assert profile in refusal("up", "--emulate", profile, f"--port={free_port()}")
    commands = (process.info["cmdline"] or () for process in psutil.process_iter(["cmdline"]))
    assert not any(f"--emulate={profile}" in command for command in commands)


def without(*modules):
    hide = f"import sys; sys.modules.update(dict.fromkeys({modules}))"
    return (sys.executable, "-c", f"{hide}; from pdrouter.cli.main import main; main()")


def test_a_missing_extra_is_named():
    assert "[worker" in refusal("up", f"--port={free_port()}", command=without("torch"))


def test_the_gateway_runs_without_any_extra():
    extras = without("torch", "numpy", "transformers", "nixl_cu12", "kubernetes_asyncio")
    with (
        Server("worker", "--emulate=instant", command=extras) as worker,
        Server("serve", "--worker", worker.url, command=extras, ready_path="/ready") as gateway,
    ):
        assert httpx.post(f"{gateway.url}/v1/completions", json={"prompt": "a"}).is_success
