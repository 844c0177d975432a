"""Plays requests through a real dispatcher, and carries out its actions on simulated workers."""

from collections.abc import Callable
from collections.abc import Sequence as Many
from itertools import count
from math import inf
from random import Random
from typing import Final

from pdrouter.config.routing import build_dispatcher
from pdrouter.config.settings import Settings
from pdrouter.errors import UsageError
from pdrouter.routing import events as m
from pdrouter.routing.dispatcher import Dispatcher
from pdrouter.routing.types import TICK_SECONDS, Fault, Job, Leg, Phase, WorkerSpec
from pdrouter.simulate.clock import Clock
from pdrouter.simulate.engine import Engine, Sequence
from pdrouter.simulate.links import Port, Transfer
from pdrouter.simulate.replicas import Replicas
from pdrouter.simulate.setup import Machine, Router, Setup
from pdrouter.workloads.request import BLOCK_TOKENS, UNFINISHED, Request, Stop, Timing, sessions_of
from pdrouter.workloads.shaping import numbered_from

TOO_LONG: Final = "too_long"
EMPTY: Final = "empty"
DIALECT: Final = "simulated"
GIVE_WAY_SECONDS: Final = 10.0
MAX_SECONDS: Final = 7 * 24 * 3600.0
SPLITTABLE: Final = frozenset({DIALECT})

More = Callable[[Many[Timing]], Many[Request]]


def simulate(
    setup: Setup,
    requests: Many[Request],
    concurrency: int | None = None,
    stop: Stop | None = None,
    more: More | None = None,
) -> list[Timing]:
    """One timing for each request. With `concurrency`, each conversation starts as another ends.

    `stop` sees each request as it ends. If it returns True, the rest are left unfinished.
    `more` is asked for further requests whenever every conversation has begun, until it has none.
    A request that has not been sent is due at infinity.
    """
    return Simulation(setup, requests, concurrency, stop, more).run()


class SimulatedWorker:
    def __init__(self, engine: Engine) -> None:
        machine = engine.machine
        self.name = machine.name
        self.spec = WorkerSpec(
            machine.name,
            machine.role,
            DIALECT,
            max_inflight=machine.max_inflight,
            kv=machine.kv,
            topology=machine.topology,
            gpus=machine.profile.gpus,
        )
        self.engine = engine
        self.kv_bytes_per_token = float(machine.profile.kv_bytes_per_token)
        self.request_seconds = machine.profile.request_ms / 1000
        self.outbound = Port(machine.link_gbit_per_s)
        self.inbound = Port(machine.link_gbit_per_s)
        self.last_heard = self.report()  # A fresher one would make the next look like a restart.

    def report(self) -> m.WorkerReport:
        engine = self.engine
        return m.WorkerReport(
            self.name,
            m.Probe.HEALTHY,
            requests=engine.running + len(engine.waiting),
            waiting=len(engine.waiting),
            kv_usage=min(1.0, engine.memory.used / engine.memory.capacity),
            kv_tokens=engine.memory.capacity,
            prompt_tokens=engine.prompt_tokens,
            output_tokens=engine.output_tokens,
        )


class Call(Sequence):
    """A leg on its worker, which tells the gateway what a real one would."""

    def __init__(self, world: "Simulation", leg: Leg) -> None:
        request = world.requests[leg.job]
        prefills = leg.phase is Phase.PREFILL
        output = 1 if prefills else max(1, request.output_tokens)
        super().__init__(max(1, request.input_tokens), output, request.kept_blocks)
        self.holds_kv = prefills
        self.worker = world.workers[leg.worker]
        self.source: Call | None = None
        self._world = world
        self.leg = leg
        self._streamed: bool = request.streamed
        self._timing = world.timings[leg.job]

    def enter(self, _: int) -> None:
        machine, now = self.worker.engine.machine, self._world.clock.now
        if machine.fails_at <= now < machine.recovers_at:
            self._world.tell(m.Failed(self.leg, Fault.ERROR))
        elif machine.empties_at <= now < machine.recovers_at:
            self._answer_nothing()
        else:
            self.worker.engine.add(self)

    def _answer_nothing(self) -> None:
        world = self._world
        if self.holds_kv:
            world.tell(m.Failed(self.leg, Fault.NO_HANDOFF))
            return
        if self.source is not None:
            self.source.free_after_lease()
        if self._streamed:
            world.tell(m.FirstToken(self.leg))
        world.tell(m.Finished(self.leg, 0))
        world.end(self.leg.job, EMPTY)

    def free(self, _: int) -> None:
        self.worker.engine.free(self)

    def free_after_lease(self) -> None:
        clock = self._world.clock
        clock.call_at(clock.now + self.worker.spec.lease_seconds, self.free)

    def on_room_for_kv(self) -> None:
        source, worker, world = self.source, self.worker, self._world
        assert source is not None
        tokens = self.prompt - self.computed
        size = (tokens + worker.engine.window.tokens(tokens)) * worker.kv_bytes_per_token
        cap = world.cap_between(source.worker.engine.machine, worker.engine.machine)
        ends = (source.worker.outbound, worker.inbound)
        Transfer(world.clock, ends, size, cap, self._on_received).start()

    def _on_received(self, _: int) -> None:
        self.on_kv_unwanted()
        self.worker.engine.received(self)

    def on_kv_unwanted(self) -> None:
        source, self.source = self.source, None
        assert source is not None
        source.free(0)

    def on_first_token(self) -> None:
        if self.leg.phase is Phase.WHOLE:
            self._timing.cached_tokens = self.cached
        if not self.holds_kv:
            self._timing.first_token = self._world.clock.now
            if self._streamed:
                self._world.tell(m.FirstToken(self.leg))

    def on_end(self) -> None:
        if self.holds_kv:
            self._timing.cached_tokens = self.cached
            self._world.tell(m.Prefilled(self.leg, self.cached))
        else:
            self._timing.output_tokens = self.output
            self._world.tell(m.Finished(self.leg, self.output))
            self._world.end(self.leg.job, "")


class Simulation:
    def __init__(
        self,
        setup: Setup,
        requests: Many[Request],
        concurrency: int | None,
        stop: Stop | None,
        more: More | None = None,
    ) -> None:
        if not setup.machines:
            raise UsageError("the simulated fleet has no workers.")
        self.requests: list[Request] = []
        self.timings: list[Timing] = []
        self.clock = Clock()
        self._setup = setup
        self._stop = stop
        self._rng = Random(setup.seed)
        self._token_errors = [self._rng.uniform(-1, 1) * setup.token_error for _ in range(251)]
        block_tokens = requests[0].block_tokens if requests else BLOCK_TOKENS
        self.workers = {
            machine.name: SimulatedWorker(
                Engine(machine, self.clock, setup.noise, self._fork_rng(), block_tokens)
            )
            for machine in setup.machines
        }
        self._longest = min(machine.longest_tokens for machine in setup.machines)
        self.dispatcher = self._start_routing()
        self._calls: dict[int, Call] = {}  # Each running request's latest.
        self._left = 0
        self._concurrency = concurrency
        self._more = more
        self._openers: list[int] = []  # They go last first.
        self._followers: dict[int, list[int]] = {}
        self._add(requests)

    def _add(self, requests: Many[Request]) -> None:
        first = len(self.requests)
        self.requests += numbered_from(requests, first)
        self.timings += [
            Timing(inf, r.input_tokens, error=UNFINISHED, tenant=r.tenant, flex=r.flex)
            for r in requests
        ]
        self._left += len(requests)
        openers, followers = sessions_of(requests)
        if self._concurrency is None:
            openers.sort(key=lambda index: requests[index].at)
        self._openers = [first + index for index in reversed(openers)]
        self._followers |= {first + i: [first + f for f in fs] for i, fs in followers.items()}

    def _fork_rng(self) -> Random:
        return Random(self._rng.getrandbits(64))

    def _start_routing(self) -> Router:
        setup = self._setup
        if setup.router is not None:
            router = setup.router(self.requests)
            self._list_workers(router)
            return router
        if setup.gateways == 1:
            return self._new_dispatcher()
        # With a source of their own, so that the dispatcher draws as it would alone.
        rng = Random(f"gateways {setup.seed}")
        return Replicas(setup, self.clock, rng, self._new_dispatcher, self._perform)

    def _new_dispatcher(self) -> Dispatcher:
        setup = self._setup
        settings = Settings(
            placement=setup.placement,
            policy=setup.policy,
            prefill_policy=setup.prefill_policy,
            decode_policy=setup.decode_policy,
            targets=setup.targets,
            limits=setup.limits,
        )
        dispatcher = build_dispatcher(settings, self._fork_rng(), self.clock.now)
        dispatcher.handle(m.TenantsChanged(tuple(setup.tenants)), self.clock.now)
        self._list_workers(dispatcher)
        return dispatcher

    def _list_workers(self, router: Router) -> None:
        for worker in self.workers.values():
            router.handle(m.WorkerListed(worker.spec), self.clock.now)
            router.handle(worker.last_heard, self.clock.now)

    def run(self) -> list[Timing]:
        if self.requests:
            for _ in range(self._concurrency or 1):
                self._open_next()
            self._tick(0)
            self._scrape(0)
            self.clock.run()
        return self.timings

    def cap_between(self, prefill: Machine, decode: Machine) -> float:
        cap = inf
        for label, gbit_per_s in self._setup.crossing_gbit_per_s.items():
            if prefill.topology.get(label) != decode.topology.get(label):
                cap = min(cap, gbit_per_s)
        return cap

    def tell(self, event: m.Event) -> None:
        if actions := self.dispatcher.handle(event, self.clock.now):
            self._perform(actions)

    def _perform(self, actions: list[m.Action]) -> None:
        for action in actions:
            if isinstance(action, m.StartLeg):
                self._start_leg(action)
            elif isinstance(action, m.Release):
                self._release(action)
            elif isinstance(action, m.Billed):
                self.timings[action.job].gpu_seconds = sum(action.gpu_seconds.values(), 0.0)
            else:
                # A leg fails only as it begins, and clients do not leave, so none is cancelled.
                assert isinstance(action, m.Refuse), action
                self.end(action.job, action.reason.value)

    def _release(self, action: m.Release) -> None:
        latest = self._calls[action.leg.job]
        holder = latest.source or latest
        if action.via is None:
            holder.free_after_lease()
        else:
            self.clock.call_at(self.clock.now, holder.free)

    def end(self, index: int, error: str) -> None:
        now, timing = self.clock.now, self.timings[index]
        timing.ended, timing.error = now, error
        self._calls.pop(index, None)
        self._left -= 1
        if index in self._followers:
            for follower in self._followers[index]:
                pauses = self._setup.users_pause or not self._concurrency
                pause = self.requests[follower].at if pauses else 0.0
                self.clock.call_at(now + pause, self._arrive, follower)
        elif self._concurrency:
            self._open_next()
        if (self._stop is not None and self._stop(index, timing)) or not self._left:
            self.clock.stopped = True

    def _open_next(self) -> None:
        if not self._openers and self._more is not None:
            self._add(self._more(self.timings))
            self._more = self._more if self._openers else None
        if self._openers:
            index = self._openers.pop()
            at = self.clock.now if self._concurrency else self.requests[index].at
            self.clock.call_at(at, self._arrive, index)

    def _arrive(self, index: int) -> None:
        request = self.requests[index]
        self.timings[index].due = self.clock.now
        if request.follows is None and not self._concurrency:
            self._open_next()
        if request.input_tokens + request.output_tokens > self._longest:
            self.end(index, TOO_LONG)
            return
        self.tell(m.Arrived(self._job(index, request)))

    def _job(self, index: int, request: Request) -> Job:
        """What the gateway would know. Without a tokenizer, it misjudges each conversation."""
        blocks = request.whole_blocks
        scale, held = 1.0, None
        if not self._setup.kv_events:
            conversation = blocks[1] if len(blocks) > 1 else index
            scale += self._token_errors[conversation % len(self._token_errors)]
        elif blocks:
            held = {
                name: worker.engine.memory.cached_blocks(blocks) * request.block_tokens
                for name, worker in self.workers.items()
            }
        step = int(request.block_tokens * scale)
        if cuts := request.cuts:
            prefix_hashes = tuple([(blocks[cut - 1], cut * step) for cut in cuts])
        else:
            prefix_hashes = tuple(zip(blocks, count(step, step)))
        tokens = int(request.input_tokens * scale)
        return Job(
            index,
            None,
            tokens,
            prefix_hashes,
            SPLITTABLE,
            session=request.session,
            streamed=request.streamed,
            priority=request.priority,
            flex=request.flex,
            held=held,
            tenant=request.tenant,
        )

    def _start_leg(self, action: m.StartLeg) -> None:
        leg = action.leg
        call, timing = Call(self, leg), self.timings[leg.job]
        if leg.phase is Phase.DECODE:
            call.source, call.expects_kv = self._calls[leg.job], True
        else:
            timing.prefill, timing.decode = leg.worker, action.placement.decode
        self._calls[leg.job] = call
        self.clock.call_at(self.clock.now + call.worker.request_seconds, call.enter)

    def _tick(self, _: int) -> None:
        if self.clock.now > MAX_SECONDS:
            raise UsageError("the run would last over a week of simulated time. Raise its rate.")
        for leg in self.dispatcher.watched:
            call = self._calls[leg.job]
            self.tell(m.Streamed(leg, call.worker.engine.tokens_of(call)))
        self.tell(m.Tick())
        self.clock.call_at(self.clock.now + TICK_SECONDS, self._tick)

    def _scrape(self, _: int) -> None:
        now = self.clock.now
        reports = [worker.report() for worker in self.workers.values()]

        def deliver(_: int) -> None:
            for report in reports:
                self.workers[report.worker].last_heard = report
                self.tell(report)

        self.clock.call_at(now + self._setup.metrics_age_seconds, deliver)
        self.clock.call_at(now + self._setup.limits.probe_interval_seconds, self._scrape)
        for worker in self.workers.values():
            since = worker.engine.stalled_since
            if since is not None and now - since > GIVE_WAY_SECONDS:
                worker.engine.do_without_kv()
