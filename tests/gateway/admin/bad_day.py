"""Sixty workers behind two replicas, with every kind of trouble at once."""

import asyncio
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import pytest

from pdrouter.config.settings import Targets, TenantSettings, TenantTargets
from tests.gateway.replicas.support import ADMIN, Cluster
from tests.support.processes import wait_until
from tests.support.rig import Front, Rig, chat, pool, read_until

COUNTERS = (
    "vllm:num_requests_running 0\nvllm:num_requests_waiting 0\nvllm:generation_tokens_total 0\n"
)
STALLED, FAILING, UNPAIRED, DOWN = "h100-2", "h100-1", "mi350x-23", "spare-0"
WAITING = 20
LOST_SECONDS = 0.2
ACME, GLOBEX = {"x-api-key": "acme-key"}, {"x-api-key": "globex-key"}
# No first token meets the bare target, and each meets it with the allowance. Acme has none.
TARGETS = Targets(ttft_seconds=1e-4, ttft_seconds_per_1k_tokens=80_000, tpot_seconds=100)
TENANTS = [
    TenantSettings("acme", ["acme-key"], targets=TenantTargets(ttft_seconds_per_1k_tokens=0)),
    TenantSettings("globex", ["globex-key"]),
]


@dataclass
class BadDay:
    rig: Rig
    leader: Front
    follower: Front
    engines: dict

    def status(self, key=ADMIN):
        return self.follower.http.get("/admin/status", headers=key).json()

    @contextmanager
    def draining(self, name):
        path = f"/admin/workers/{name}"
        self.leader.http.patch(path, json={"draining": True}, headers=ADMIN).raise_for_status()
        try:
            yield
        finally:
            self.leader.http.patch(path, json={"draining": False}, headers=ADMIN)

    def problems(self):
        return {it["name"]: it["condition"] for it in self.status()["problems"]}


@contextmanager
def bad_day(folder):
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr("pdrouter.gateway.admin.overview.WINDOW_SECONDS", 3600)
        patch.setattr("pdrouter.gateway.admin.watch.LONG_WAIT_SECONDS", 1)
        rig = stack.enter_context(closing(Rig()))
        day = _fleet(rig, stack.enter_context(closing(Cluster(rig, folder))))
        for number in range(WAITING):
            front = (day.leader, day.follower)[number % 2]
            stack.enter_context(_open(front, f"waiting-{number}", chat(model="stuck", stream=True)))
        _traffic(day)
        wait_until(lambda: day.engines[STALLED].open == WAITING, 60, "the streams to wait")
        want = {STALLED: "stalled", FAILING: "failing", UNPAIRED: "failing", DOWN: "down"}
        want |= {"spare": "down", f"{WAITING} requests": "waiting"}
        try:
            wait_until(lambda: day.problems() == want, 60)
        except AssertionError:
            raise AssertionError(day.status()["problems"]) from None
        yield day


def _fleet(rig, cluster):
    fleet = {
        ("h200", "prefill"): [rig.engine() for _ in range(20)],
        ("mi350x", "decode"): [rig.engine() for _ in range(36)],
        ("h100", "both"): [rig.engine(models=[model]) for model in ("small", "small", "stuck")],
        ("spare", "both"): [rig.engine(models=["other"])],
    }
    engines = {f"{name}-{n}": it for (name, _), each in fleet.items() for n, it in enumerate(each)}
    engines[STALLED].metrics = COUNTERS
    engines[STALLED].behaviour = lambda call: call.cut("hang")
    engines[FAILING].behaviour = _fail_late
    engines[UNPAIRED]._post = _fail_at_once
    pools = [pool(role, *each, name=name) for (name, role), each in fleet.items()]
    limits = {"probe_interval_seconds": 1.0, "stall_seconds": 1.0, "first_token_seconds": 3600}
    limits |= {"link_seconds": 60, "probe_timeout_seconds": 60}  # Only the engines are unwell.
    fronts = cluster.start(2, *pools, limits=limits, targets=TARGETS, tenants=TENANTS)
    rig.run(engines[DOWN].kill())
    return BadDay(rig, *fronts, engines)


async def _fail_late(call):
    await asyncio.sleep(LOST_SECONDS)
    call.error(500, "CUDA error")


async def _fail_at_once(call):
    call.error(500, "HIP error")


def _traffic(day):
    def post(front, request_id, key, **fields):
        headers = key | {"x-request-id": request_id}
        return front.post(chat(stream=True, **fields), headers=headers)

    async def fail_once_there_is_another(call):
        await undrained.wait()
        await _fail_late(call)

    undrained = asyncio.Event()
    with day.draining("h100-0"):
        for number in range(2):
            assert post(day.leader, f"failed-{number}", GLOBEX, model="small", seed=number).is_error
        day.engines[FAILING].once(fail_once_there_is_another)
        sock = _open(day.leader, "failed-over", chat(model="small", stream=True), GLOBEX)
        wait_until(lambda: len(day.engines[FAILING].served) == 3)
    day.rig.loop.call_soon_threadsafe(undrained.set)
    with sock:
        read_until(sock, b"[DONE]")
    with day.draining(FAILING):
        for number, front in enumerate((day.leader, day.follower)):
            assert post(front, f"ok-{number}", GLOBEX, model="small").is_success


def _open(front, request_id, body, key=ACME):
    return front.open(body, headers=key | {"x-request-id": request_id})
