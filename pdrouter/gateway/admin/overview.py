"""One look at the fleet and its recent traffic, for the dashboard and `pdrouter status`.

It runs on the loop that relays tokens, so each list that it walks or returns has a cap.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from heapq import nlargest
from itertools import islice, takewhile

import msgspec

from pdrouter.config.settings import Settings
from pdrouter.gateway.admin.explain import milliseconds, newest, own_decisions
from pdrouter.gateway.admin.workers import describe_workers
from pdrouter.gateway.kv_events.locator import Locator
from pdrouter.gateway.protocol import admin as s
from pdrouter.gateway.protocol.errors import Outcome
from pdrouter.gateway.protocol.streams import Json
from pdrouter.gateway.proxy.context import Context
from pdrouter.gateway.telemetry.record import STAGES
from pdrouter.pair_probe.findings import Verdict
from pdrouter.routing.build import policy_name
from pdrouter.routing.types import Role
from pdrouter.workloads.percentiles import percentile

WINDOW_SECONDS = 60.0
MAX_SAMPLES = 1000
MAX_DECISIONS = 20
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


class Recent(msgspec.Struct):
    """One process's traffic."""

    started: float  # The process, and from now.
    samples: list[Sample]
    decisions: list[s.Decision]


def own_recent(context: Context, started: float) -> Recent:
    """`started` is when the process did, by its loop's clock."""
    now = context.loop.time()
    samples = [
        Sample(r.ended - now, r.outcome, r.prefill_pool, r.decode_pool, r.stages(), r.tpot)
        for r in islice(reversed(context.telemetry.recent), MAX_SAMPLES + 1)
    ]
    return Recent(started - now, samples[::-1], own_decisions(context, MAX_DECISIONS))


def overview(
    context: Context,
    locator: Locator,
    settings: Settings,
    verdicts: Sequence[Json],
    recents: Sequence[Recent],
) -> s.Status:
    """In the process that leads."""
    dispatch = context.dispatch.dispatcher
    samples = sorted((it for recent in recents for it in recent.samples), key=lambda it: it.ended)
    records, seconds = window(samples, 0.0, min(recent.started for recent in recents))
    stages = [record.stages for record in records if record.stages is not None]
    tpots = [record.tpot for record in records if record.tpot is not None]
    missed = dispatch.out_of_reach
    return s.Status(
        version=s.STATUS_VERSION,
        ready=context.registry.can_serve(),
        placement=settings.placement,
        prefill_policy=policy_name(settings.prefill_policy or settings.policy),
        decode_policy=policy_name(settings.decode_policy or settings.policy),
        models=list(context.registry.model_cards),
        running=dispatch.active - dispatch.queued,
        queued=dispatch.queued,
        queue_limit=settings.limits.queue_length,
        pools=_pools(context, locator),
        traffic=traffic(records, seconds),
        ttft=latency(list(map(sum, stages)), settings.targets.ttft_seconds, "ttft" in missed),
        tpot=latency(tpots, settings.targets.tpot_seconds, "tpot" in missed),
        ttft_stages_ms={
            stage: milliseconds(sum(times) / len(times))
            for stage, times in zip(STAGES, zip(*stages, strict=True), strict=False)
        },
        pairs=pairs(verdicts),
        decisions=newest((recent.decisions for recent in recents), MAX_DECISIONS),
    )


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


def latency(
    seconds: Sequence[float], target: float | None, out_of_reach: bool = False
) -> s.Latency:
    ranked = sorted(seconds)

    def at(share: float) -> float | None:
        return milliseconds(percentile(ranked, share)) if ranked else None

    return s.Latency(
        samples=len(ranked),
        p50_ms=at(0.5),
        p90_ms=at(0.9),
        p99_ms=at(0.99),
        target_ms=target and milliseconds(target),
        within_target=bisect_right(ranked, target) / len(ranked) if target and ranked else None,
        out_of_reach=out_of_reach,
    )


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


def _pools(context: Context, locator: Locator) -> list[s.PoolStatus]:
    members: dict[str, list[s.WorkerStatus]] = defaultdict(list)
    for row in describe_workers(context, locator):
        row["queued_tokens"] = context.dispatch.workers[row["name"]].queued_tokens
        members[row["pool"]].append(msgspec.convert(row, s.WorkerStatus))
    return [_pool(context, name, rows) for name, rows in members.items()]


def _pool(context: Context, name: str, rows: list[s.WorkerStatus]) -> s.PoolStatus:
    workers = [context.dispatch.workers[row.name] for row in rows]
    up = [worker for worker in workers if worker.takes_work]
    roles = {worker.spec.role for worker in workers}
    return s.PoolStatus(
        name=name,
        roles=[role for role in Role if role in roles],
        dialect=workers[0].spec.dialect,
        kv_dtypes=sorted({worker.kv.dtype for worker in workers if worker.kv.dtype}),
        workers_up=len(up),
        requests=sum(worker.depth for worker in workers),
        kv_usage=sum(worker.kv_usage for worker in up) / max(1, len(up)),
        workers=rows,
    )
