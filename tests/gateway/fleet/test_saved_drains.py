"""A drain outlives the gateways that were told of it."""

import json
import logging

import httpx
import pytest

from pdrouter.config.settings import Kubernetes, PoolSettings, Settings, WorkerEntry
from pdrouter.gateway.fleet.edits import Edit
from pdrouter.gateway.fleet.membership import Membership, Source
from pdrouter.gateway.fleet.saved_drains import SavedDrains
from pdrouter.routing.types import Intent
from tests.support.processes import Server, wait_until

A, B = "http://127.0.0.1:1", "http://127.0.0.1:2"
LOGGED = "is draining, by the admin API"


class Listing:
    """A registry that calls no worker."""

    def __init__(self):
        self.servers, self.drained = {}, set()

    def put_server(self, config):
        self.servers[config.name] = config

    def set_intent(self, name, intent):
        (self.drained.add if intent is Intent.DRAIN else self.drained.discard)(name)


def start(path, *urls, leaders_edits=None, **settings):
    registry, settings = Listing(), Settings(pools=[PoolSettings("p", list(urls))], **settings)
    membership = Membership(registry, settings, SavedDrains(path))
    if leaders_edits is not None:
        membership.leads = False
        membership.merge(leaders_edits)
    membership.load(settings)
    return membership, registry.drained


@pytest.fixture
def path(tmp_path):
    """Of a gateway that has drained A."""
    start(tmp_path / "drains.json", A, B)[0].set_draining("p-0", True)
    return tmp_path / "drains.json"


def test_a_killed_gateway_comes_back_with_its_drains_and_logs_them(rig, tmp_path):
    flags = ("serve", "--worker", rig.engine().url, rig.engine().url, "--admin-key", "root")
    options = {"env": {"XDG_STATE_HOME": str(tmp_path)}}
    as_admin = {"headers": {"x-api-key": "root"}, "timeout": 60}
    with Server(*flags, **options) as first:
        httpx.patch(f"{first.url}/admin/workers/worker-1", json={"draining": True}, **as_admin)
        wait_until(lambda: LOGGED in first.log)
        first.kill()
    with Server(*flags, port=first.port, **options) as second:
        workers = httpx.get(f"{second.url}/admin/workers", **as_admin).json()["workers"]
        assert [worker["state"] for worker in workers] == ["healthy", "draining"]
        wait_until(lambda: LOGGED in second.log)


def test_a_drain_follows_its_worker_until_it_is_undone(path):
    membership, drained = start(path, B, A)
    assert drained == {"p-1"}
    membership.set_draining("p-1", False)
    assert start(path, B, A)[1] == set()


def test_a_drain_ends_if_its_worker_has_left_meanwhile(path):
    start(path, B)
    assert start(path, A, B)[1] == set()


def test_a_pods_drain_waits_for_the_pods_to_be_listed(path):
    for _ in range(2):
        membership, drained = start(path, kubernetes=Kubernetes("app=llm"))
    membership.set_members(Source.KUBERNETES, [(PoolSettings("p"), WorkerEntry(A, "pod"))])
    assert drained == {"pod"}


@pytest.mark.parametrize(
    ("leaders_edits", "drained"),
    [
        ({}, {"p-0"}),
        ({A: Edit(2, draining=False)}, set()),
        ({B: Edit(2, draining=True)}, {"p-0", "p-1"}),
    ],
    ids=["leader-knows-none", "undone-while-away", "another-while-away"],
)
def test_a_replica_that_returns_keeps_the_newest_word(path, leaders_edits, drained):
    assert start(path, A, B, leaders_edits=leaders_edits)[1] == drained
    assert start(path, A, B)[1] == drained


def test_nothing_is_written_until_there_is_a_drain(tmp_path):
    start(tmp_path / "drains.json", A, B)[0].remove("p-0")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("text", ["", "{", json.dumps({"version": 2, "workers": {}})])
def test_a_file_that_cannot_be_read_or_written_is_named_and_stops_nothing(path, caplog, text):
    path.write_text(text)
    assert start(path, A)[1] == set()
    membership, drained = start(path / "below-a-file.json", A)
    membership.set_draining("p-0", True)
    assert drained == {"p-0"}
    warnings = [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]
    assert f"no drain is restored from {path}:" in warnings[0]
    assert "Set XDG_STATE_HOME" in warnings[-1]
