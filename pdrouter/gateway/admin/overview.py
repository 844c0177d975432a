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
from pdrouter.gateway.admin.explain import decision, milliseconds
from pdrouter.gateway.admin.workers import describe_workers
from pdrouter.gateway.kv_events.locator import Locator
from pdrouter.gateway.protocol import admin as s
from pdrouter.gateway.protocol.errors import Outcome
from pdrouter.gateway.protocol.streams import Json
from pdrouter.gateway.proxy.context import Context
from pdrouter.gateway.telemetry.record import STAGES, Record
from pdrouter.pair_probe.findings import Verdict
from pdrouter.routing.build import policy_name
from pdrouter.routing.types import Role
from pdrouter.workloads.percentiles import percentile

WINDOW_SECONDS = 60.0
MAX_SAMPLES = 1000
MAX_DECISIONS = 20
MAX_FLAGGED_PAIRS = 50
SHOWN_AS = {Verdict.WRONG: "barred"}


def overview(
    context: Context,
    locator: Locator,
    settings: Settings,
    verdicts: Sequence[Json],
    started: float,
) -> s.Status:
    """`started` is when the gateway did, by its loop's clock."""
    now, dispatch = context.loop.time(), context.dispatch
    records, seconds = window(context.telemetry.recent, now, started)
    stages = [parts for record in records if (parts := record.stages()) is not None]
    tpots = [tpot for record in records if (tpot := record.tpot) is not None]
    return s.Status(
        version=s.STATUS_VERSION,
        ready=context.registry.can_serve_anything(),
        placement=settings.placement,
        prefill_policy=policy_name(settings.prefill_policy or settings.policy),
        decode_policy=policy_name(settings.decode_policy or settings.policy),
        models=list(context.registry.model_cards),
        running=dispatch.active - dispatch.queued,
        queued=dispatch.queued,
        queue_limit=settings.limits.queue_length,
        pools=_pools(context, locator),
        traffic=traffic(records, seconds),
        ttft=latency(list(map(sum, stages)), settings.targets.ttft_seconds),
        tpot=latency(tpots, settings.targets.tpot_seconds),
        ttft_stages_ms={
            stage: milliseconds(sum(times) / len(times))
            for stage, times in zip(STAGES, zip(*stages, strict=True), strict=False)
        },
        pairs=pairs(verdicts),
        decisions=[
            decision(r, now) for r in islice(reversed(context.telemetry.recent), MAX_DECISIONS)
        ],
    )


def window(recent: Sequence[Record], now: float, started: float) -> tuple[list[Record], float]:
    """The latest records, and the seconds that they cover: fewer when traffic is heavy."""
    newest = islice(reversed(recent), MAX_SAMPLES + 1)
    records = list(takewhile(lambda record: record.ended > now - WINDOW_SECONDS, newest))
    if len(records) > MAX_SAMPLES:
        started = records.pop().ended
    return records, min(WINDOW_SECONDS, max(now - started, 0.001))  # The clock ticks in ms.


def traffic(records: Sequence[Record], seconds: float) -> s.Traffic:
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
        within_target=bisect_right(ranked, target) / len(ranked) if target and ranked else None,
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
