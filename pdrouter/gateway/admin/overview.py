"""One look at the fleet and its recent traffic, for the dashboard and `pdrouter status`.

It runs on the loop that relays tokens, so each list that it walks or returns has a cap.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from heapq import nlargest
from itertools import islice, takewhile

import msgspec

from pdrouter.gateway.admin import watch
from pdrouter.gateway.admin.conditions import Conditions
from pdrouter.gateway.admin.explain import milliseconds
from pdrouter.gateway.admin.problems import add_problems
from pdrouter.gateway.admin.requests import Requests, merged
from pdrouter.gateway.admin.workers import describe_workers
from pdrouter.gateway.fleet.membership import Membership
from pdrouter.gateway.kv_events.locator import Locator
from pdrouter.gateway.protocol import admin as s
from pdrouter.gateway.protocol.errors import Outcome
from pdrouter.gateway.protocol.streams import Json
from pdrouter.gateway.proxy.context import Context
from pdrouter.gateway.replicas.calls import Calls
from pdrouter.gateway.telemetry.record import STAGES, Record, Step
from pdrouter.pair_probe.findings import Verdict
from pdrouter.routing.build import policy_name
from pdrouter.routing.types import Role
from pdrouter.workloads.percentiles import percentile

WINDOW_SECONDS = 60.0
MAX_SAMPLES = 1000
MAX_DECISIONS = 20
MAX_WAITS = 10
MAX_TENANTS = 50
MAX_FLAGGED_PAIRS = 50
SHOWN_AS = {Verdict.WRONG: "barred"}


class Sample(msgspec.Struct, array_like=True, gc=False):
    """An ended request."""

    ended: float  # From now, so it is negative.
    outcome: Outcome = Outcome.OK
    prefill_pool: str | None = None
    decode_pool: str | None = None
    stages: tuple[float, ...] | None = None
    tpot: float | None = None
    ttft_met: bool | None = None
    tpot_met: bool | None = None
    tenant: str = ""
    gpu_seconds: float = 0.0


class Open(msgspec.Struct, array_like=True, gc=False):
    """One tenant's requests that have not ended."""

    running: int = 0
    queued: int = 0
    late: int = 0  # Streams that are past their target, and have no first token yet.
    long_waits: int = 0


class Recent(msgspec.Struct):
    """One process's traffic."""

    started: float  # The process, and from now.
    samples: list[Sample]
    decisions: list[s.Decision]
    longest_waits: list[s.Decision]
    open: dict[str, Open]


class Overview:
    def __init__(
        self,
        context: Context,
        locator: Locator,
        membership: Membership,
        conditions: Conditions,
        requests: Requests,
        calls: Calls,
        replicas: Callable[[], list[s.ReplicaStatus]],
    ) -> None:
        self._context, self._locator, self._membership = context, locator, membership
        self._conditions, self._requests, self._targets = conditions, requests, requests.targets
        self._replicas = replicas
        self._started = context.loop.time()
        # Each takes the tenant whose requests alone are shown, if any.
        self._recent = calls.offer("recent", self._own, (str | None, Recent))
        self.status = calls.offer("status", self._whole, (str | None, s.Status))

    async def _own(self, viewer: str | None) -> Recent:
        requests, clock = self._requests, self._context.loop.time
        running, ended = [], []
        counts: dict[str, Open] = defaultdict(Open, {viewer: Open()} if viewer else {})
        async for record in requests.own(s.Kind.RUNNING, viewer):
            running.append(record)
            self._count(record, counts[record.tenant], clock())
        async for record in requests.own(s.Kind.ENDED, viewer):
            ended.append(record)
            if len(ended) > MAX_SAMPLES:
                break
        decisions = await requests.first(ended[:MAX_DECISIONS], MAX_DECISIONS)
        waits, now = await requests.first(running, MAX_WAITS), clock()
        return Recent(
            self._started - now,
            [self._sample(record, now) for record in reversed(ended)],
            decisions,
            [it for it in waits if it.outcome == s.RUNNING],
            counts,
        )

    def _count(self, record: Record, counts: Open, now: float) -> None:
        is_queued = record.stands_at[0] is Step.QUEUE
        counts.queued += is_queued
        counts.running += not is_queued
        if record.streamed and record.first_output is None:
            counts.late += self._targets.ttft_met(record, now) is False
        counts.long_waits += (
            not record.flex and (record.wait(now) or 0.0) >= watch.LONG_WAIT_SECONDS
        )

    def _sample(self, record: Record, now: float) -> Sample:
        return Sample(
            record.ended - now,
            record.outcome,
            record.prefill_pool,
            record.decode_pool,
            record.stages(),
            record.tpot,
            self._targets.ttft_met(record, now) if record.streamed else None,
            self._targets.tpot_met(record),
            record.tenant,
            sum(record.gpu_seconds.values()) if record.gpu_seconds else 0.0,
        )

    async def _whole(self, viewer: str | None) -> s.Status:
        """In the process that leads."""
        recents, context = await self._recent.gather(viewer), self._context
        dispatch, settings = context.dispatch.dispatcher, self._membership.settings
        samples = sorted((it for each in recents for it in each.samples), key=lambda it: it.ended)
        records, seconds = window(samples, 0.0, min(recent.started for recent in recents))
        stages = [record.stages for record in records if record.stages is not None]
        tpots = [record.tpot for record in records if record.tpot is not None]
        opens = [pair for recent in recents for pair in recent.open.items()]
        slo, missed = self._targets.of(viewer), dispatch.out_of_reach
        ttft, tpot = latency(list(map(sum, stages)), slo.ttft), latency(tpots, slo.tpot)
        ttft.within_target, tpot.within_target = within(records, sum(it.late for _, it in opens))
        ttft.out_of_reach, tpot.out_of_reach = "ttft" in missed, "tpot" in missed
        ttft.target_ms_per_1k_tokens = milliseconds(slo.ttft_per_token * 1000)
        status = s.Status(
            version=s.STATUS_VERSION,
            ready=context.registry.can_serve(),
            placement=settings.placement,
            prefill_policy=policy_name(settings.prefill_policy or settings.policy),
            decode_policy=policy_name(settings.decode_policy or settings.policy),
            models=list(context.registry.model_cards),
            running=dispatch.active - dispatch.queued,
            queued=dispatch.queued,
            queue_limit=settings.limits.queue_length,
            pools=self._pools(),
            traffic=traffic(records, seconds),
            ttft=ttft,
            tpot=tpot,
            ttft_stages_ms={
                stage: milliseconds(sum(times) / len(times))
                for stage, times in zip(STAGES, zip(*stages, strict=True), strict=False)
            },
            pairs=pairs(self._conditions.verdicts()),
            decisions=merged((recent.decisions for recent in recents), MAX_DECISIONS),
            replicas=self._replicas(),
            longest_waits=merged((recent.longest_waits for recent in recents), MAX_WAITS),
            tenants=tenants(records, opens) if self._targets.has_tenants else [],
            viewer=viewer,
        )
        add_problems(status, sum(it.long_waits for _, it in opens))
        return status

    def _pools(self) -> list[s.PoolStatus]:
        context, conditions = self._context, self._conditions
        conditions.update()
        now = context.loop.time()
        members: dict[str, list[s.WorkerStatus]] = {name: [] for name in conditions.pools}
        for row in describe_workers(context, self._locator):
            finding = conditions.workers[row["name"]]
            row["queued_tokens"] = context.dispatch.workers[row["name"]].queued_tokens
            row["condition"], row["cause"] = finding.condition, finding.cause
            row["since_seconds"] = round(now - finding.since, 1)
            members[row["pool"]].append(msgspec.convert(row, s.WorkerStatus))
        pools = [_pool(context, name, rows) for name, rows in members.items()]
        for pool in pools:
            if (since := conditions.pools[pool.name]) is not None:
                pool.down_seconds = round(now - since, 1)
        return pools


def window(recent: Sequence[Sample], now: float, started: float) -> tuple[list[Sample], float]:
    """The latest records, and the seconds that they cover: fewer when traffic is heavy."""
    latest = islice(reversed(recent), MAX_SAMPLES + 1)
    records = list(takewhile(lambda record: record.ended > now - WINDOW_SECONDS, latest))
    if len(records) > MAX_SAMPLES:
        started = records.pop().ended
    return records, min(WINDOW_SECONDS, max(now - started, 0.001))  # The clock ticks in ms.


def traffic(records: Sequence[Sample], seconds: float) -> s.Traffic:
    outcomes = Counter([record.outcome for record in records])
    ok = Outcome.OK
    flows = Counter(
        [(r.prefill_pool, r.decode_pool) for r in records if r.outcome is ok and r.decode_pool]
    )
    return s.Traffic(
        seconds=round(seconds, 3),
        requests_per_s=round(len(records) / seconds, 3),
        outcomes={outcome.value: outcomes[outcome] for outcome in Outcome},
        flows=[s.Flow(*pools, requests) for pools, requests in flows.most_common()],
    )


def latency(seconds: Sequence[float], target: float | None) -> s.Latency:
    ranked = sorted(seconds)

    def at(share: float) -> float | None:
        return milliseconds(percentile(ranked, share)) if ranked else None

    return s.Latency(
        samples=len(ranked),
        p50_ms=at(0.5),
        p90_ms=at(0.9),
        p99_ms=at(0.99),
        target_ms=target and milliseconds(target),
        within_target=None,
    )


def within(records: Sequence[Sample], late: int) -> tuple[float | None, float | None]:
    """The shares that met their own TTFT and TPOT targets. The `late` have not ended."""

    def share(verdicts: Iterable[bool | None], more: int = 0) -> float | None:
        counts = Counter(verdicts)
        judged = counts[True] + counts[False] + more
        return counts[True] / judged if judged else None

    return share((it.ttft_met for it in records), late), share(it.tpot_met for it in records)


def tenants(records: Sequence[Sample], opens: Sequence[tuple[str, Open]]) -> list[s.TenantStatus]:
    samples: dict[str, list[Sample]] = defaultdict(list)
    counts: dict[str, list[Open]] = defaultdict(list)
    for record in records:
        samples[record.tenant].append(record)
    for name, each in opens:
        counts[name].append(each)
    rows = [
        s.TenantStatus(
            name,
            sum(each.running for each in counts[name]),
            sum(each.queued for each in counts[name]),
            len(samples[name]),
            sum(it.outcome in (Outcome.FAILED, Outcome.REFUSED) for it in samples[name]),
            round(sum(it.gpu_seconds for it in samples[name]), 3),
            *within(samples[name], sum(each.late for each in counts[name])),
        )
        for name in sorted({*samples, *counts} - {""})
    ]
    busiest = nlargest(MAX_TENANTS, rows, key=lambda it: it.running + it.queued + it.ended)
    return sorted(busiest, key=lambda it: it.name)


def pairs(verdicts: Sequence[Json]) -> s.Pairs:
    counts: Counter[str] = Counter()
    for row in verdicts:
        counts[row["verdict"]] += row["pairs"]
    flagged = [row for row in verdicts if row["verdict"] != Verdict.OK]
    worst = nlargest(MAX_FLAGGED_PAIRS, flagged, key=lambda row: Verdict(row["verdict"]).severity)
    return s.Pairs(
        verdicts=dict(counts),
        barred_count=counts[Verdict.WRONG],
        flagged_count=counts.total() - counts[Verdict.OK],
        flagged=[
            msgspec.convert(
                row | {"verdict": SHOWN_AS.get(row["verdict"], row["verdict"])}, s.FlaggedPair
            )
            for row in worst
        ],
    )


def _pool(context: Context, name: str, rows: list[s.WorkerStatus]) -> s.PoolStatus:
    workers = [context.dispatch.workers[row.name] for row in rows]
    up = [row for row in rows if row.condition in s.UP]
    roles = {worker.spec.role for worker in workers}
    return s.PoolStatus(
        name=name,
        roles=[role for role in Role if role in roles],
        dialect=workers[0].spec.dialect if workers else "",
        kv_dtypes=sorted({worker.kv.dtype for worker in workers if worker.kv.dtype}),
        workers_up=len(up),
        requests=sum(worker.depth for worker in workers),
        kv_usage=sum(row.kv_usage for row in up) / max(1, len(up)),
        workers=sorted(rows, key=lambda row: s.SEVERITY[row.condition]),
    )
