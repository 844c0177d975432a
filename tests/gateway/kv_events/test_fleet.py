"""Gateways in front of emulated workers that run as real processes."""

import signal
import subprocess
from contextlib import ExitStack
from itertools import count

import httpx
import pytest
import yaml

from pdrouter.config.kv_events import EventPorts, KvEvents
from pdrouter.config.settings import PoolSettings
from pdrouter.net import free_port, free_ports
from pdrouter.routing.types import Mode, Role
from tests.gateway.kv_events.support import request_of
from tests.support.processes import PDROUTER, Server, wait_until
from tests.support.rig import CHAT, answer
from tests.worker.support import Worker

BLOCKS = 64
PROMPT_TOKENS = 16 * 20 + 5
CACHED = 16 * 20


class Publishing(Worker):
    def __init__(self, ports=None):
        self.ports = ports or EventPorts(*free_ports(3))
        super().__init__(
            *("--emulate=instant", "--model=m", f"--kv-blocks={BLOCKS}"),
            f"--kv-events-port={self.ports.port}",
            f"--kv-replay-port={self.ports.replay_port}",
            port=self.ports.http_port,
        )


@pytest.fixture(scope="module")
def workers():
    with ExitStack() as stack:
        started = [stack.push(Publishing()) for _ in range(3)]
        yield [worker.wait_ready() for worker in started]


@pytest.fixture(scope="module")
def new_chat():
    """Each has a prompt that shares no block with any other."""
    numbers = count()

    def make(**fields):
        content = f"{next(numbers):02}" + " abc" * (PROMPT_TOKENS - 5)
        messages = [{"role": "user", "content": content}]
        return {"model": "m", "messages": messages, "max_tokens": 1, **fields}

    return make


def serve(tmp_path, pools, **events):
    def pool(role, members):
        ports = [{key: getattr(w.ports, key) for key in w.ports.__struct_fields__} for w in members]
        urls = [worker.url for worker in members]
        return {"name": role, "role": role, "workers": urls, "kv_events": {"ports": ports} | events}

    fleet = {"version": 1, "pair_probe": "off", "limits": {"drain_delay_seconds": 0}}
    fleet |= {"placement": "whole", "pools": [pool(*item) for item in pools.items()]}
    (path := tmp_path / "fleet.yaml").write_text(yaml.safe_dump(fleet))
    return Server("serve", "--config", path, ready_path="/ready")


def streams(gateway):
    listed = httpx.get(f"{gateway.url}/admin/workers").json()["workers"]
    return [worker["kv_events"] for worker in listed]


def wait_synced(gateway):
    wait_until(lambda: {stream["state"] for stream in streams(gateway)} == {"synced"})


def send(gateway, body):
    reply = httpx.post(gateway.url + CHAT, json=body, timeout=60)
    assert reply.json()["choices"][0]["message"]["content"] == answer(1, body["messages"])
    return reply


def cached_tokens(reply):
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_new_gateway_finds_prefixes_that_it_never_routed(workers, new_chat, tmp_path):
    homes = [2, 1, 1, 0, 2, 0]
    chats = [new_chat(cache_salt=salt) for salt in ["tenant", None] * 3]
    for home, chat in zip(homes, chats, strict=True):
        assert workers[home].answer(chat)["usage"]["prompt_tokens"] == PROMPT_TOKENS
    with serve(tmp_path, {"both": workers}, tokenize_seconds=30) as gateway:
        wait_synced(gateway)
        assert all(stream["replayed"] for stream in streams(gateway))
        replies = [send(gateway, chat) for chat in chats]
        assert [reply.headers["x-pdrouter-decode"] for reply in replies] == [
            f"both-{home}" for home in homes
        ]
        assert [cached_tokens(reply) for reply in replies] == [CACHED] * 6
        assert gateway.metric("pdrouter_prefix_lookups_total", outcome="exact") == 6


class Watched:
    """A gateway in this process, whose lookups can be read."""

    def __init__(self, rig, workers, **events):
        self._rig = rig
        events = KvEvents(ports=[w.ports for w in workers], **{"tokenize_seconds": 30, **events})
        self.pools = [
            PoolSettings(role, [worker.url], Role(role), kv_events=events)
            for role, worker in zip(("prefill", "decode"), workers, strict=False)
        ]
        self.front = rig.gateway(*self.pools, placement=Mode.SPLIT)
        self.locator = self.front.gateway._locator
        wait_synced(self.front)

    def locate(self, body):
        return self._rig.run(self.locator.locate(request_of(body)))

    def wait_held(self, body, *held):
        wanted = dict(zip(("prefill-0", "decode-0"), held, strict=False))
        wait_until(lambda: (found := self.locate(body)) and found.held == wanted, what=wanted)


def test_both_legs_are_followed_until_eviction(rig, workers, new_chat):
    watched, chat = Watched(rig, workers[:2]), new_chat()
    assert watched.locate(chat) == (PROMPT_TOKENS, {"prefill-0": 0, "decode-0": 0})
    assert send(watched.front, chat | {"priority": 3}).headers["x-pdrouter-placement"] == "split"
    watched.wait_held(chat, CACHED, CACHED)
    watched.wait_held(chat | {"cache_salt": "other"}, 0, 0)
    ids = workers[0].http.post("/tokenize", json=chat).json()["tokens"]
    watched.wait_held({"model": "m", "prompt": ids[:100]}, 96, 96)
    watched.wait_held({"prompt": ["<user>" + chat["messages"][0]["content"]]}, CACHED, CACHED)
    workers[1].answer({"prompt": [7] * (16 * (BLOCKS - 5) - 1), "max_tokens": 1})
    watched.wait_held(chat, CACHED, 16 * 5)
    assert cached_tokens(workers[1].post(chat)) == 16 * 5


def test_a_restarted_worker_holds_nothing(rig, new_chat):
    old, new = new_chat(), new_chat()
    with Publishing() as worker:
        watched = Watched(rig, [worker])
        worker.answer(old)
        watched.wait_held(old, CACHED)
        worker.kill()
    wait_until(lambda: streams(watched.front)[0]["state"] == "down")
    assert watched.locate(old) is None
    with Publishing(worker.ports) as again:
        again.answer(new)
        watched.wait_held(new, CACHED)
        watched.wait_held(old, 0)
    assert streams(watched.front)[0]["resets"] == 1


def test_a_worker_that_hangs_costs_one_wait(rig, workers, new_chat):
    watched = Watched(rig, workers[:1], tokenize_seconds=0.05)
    workers[0].process.send_signal(signal.SIGSTOP)
    try:
        assert [watched.locate(new_chat()) for _ in range(2)] == [None, None]
    finally:
        workers[0].process.send_signal(signal.SIGCONT)
    assert (watched.locator.lookups["timeout"], watched.locator.lookups["busy"]) == (1, 1)


def test_what_cannot_be_looked_up_is_counted(rig, workers, new_chat):
    watched = Watched(rig, workers[:1])
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:"}}]}]
    for outcome, body in [
        ("unsupported", new_chat(messages=image)),
        ("unsupported", new_chat(messages=7)),
        ("unsupported", new_chat(cache_salt=[1])),
        ("unsupported", new_chat(chat_template="{{ 1 }}")),
        ("unsupported", new_chat(reasoning_effort="high")),
        ("unsupported", {"prompt": ["a", "b"]}),
        ("unsupported", {"prompt": []}),
        ("unsupported", {}),
        ("no_stream", new_chat(model="other")),
        ("failed", new_chat(messages=[])),
        ("failed", {"prompt": [1, -1]}),
        ("failed", {"prompt": [1, "a"]}),
    ]:
        before = watched.locator.lookups[outcome]
        assert watched.locate(body) is None
        assert watched.locator.lookups[outcome] == before + 1, body


def test_a_local_tokenizer_that_does_not_load_leaves_it_to_workers(
    rig, workers, new_chat, tmp_path, caplog
):
    watched = Watched(rig, workers[:1], tokenizer=str(tmp_path))
    wait_until(lambda: "did not load" in caplog.text, 120)
    assert watched.locate(new_chat()).tokens == PROMPT_TOKENS


def test_up_follows_its_workers_when_there_is_a_choice(new_chat):
    with Server("up", "--emulate=instant", "--model=m", "--prefill=2", ready_path="/ready") as up:
        wait_until(lambda: "is ready" in up.log, 120)  # The probe has left its prompts cached.
        wait_synced(up)
        before = [stream["blocks"] for stream in streams(up)]
        send(up, new_chat())

        def added():
            return sorted(now["blocks"] - old for now, old in zip(streams(up), before, strict=True))

        wait_until(lambda: added() == [0, 20, 20])


def test_a_worker_refuses_ports_that_it_cannot_use(workers):
    for flags, cause in [
        (["--kv-replay-port=1"], "needs --kv-events-port"),
        ([f"--kv-events-port={workers[0].ports.port}"], "Pass another --kv-events-port"),
    ]:
        command = [*PDROUTER, "worker", "--emulate=instant", f"--port={free_port()}", *flags]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert (ended.returncode, cause in ended.stderr) == (2, True), ended.stderr
