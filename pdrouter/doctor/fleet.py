"""Checks a whole fleet: each worker, then each prefill pool with each decode pool."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pdrouter.config.settings import Settings
from pdrouter.config.workers import ServerConfig, check
from pdrouter.doctor.checks import Check, Level
from pdrouter.doctor.survey import survey
from pdrouter.pair_probe.findings import Finding, Verdict
from pdrouter.pair_probe.pairs import Pair, ProbedWorker
from pdrouter.pair_probe.prober import Prober
from pdrouter.routing.types import Mode

SURVEYS_AT_ONCE = 32
SURVEY_SECONDS = 10.0
LEVELS = {
    Verdict.OK: Level.OK,
    Verdict.PENDING: Level.UNCHECKED,
    Verdict.UNJUDGED: Level.UNCHECKED,
    Verdict.INCOMPATIBLE: Level.FAULT,
    Verdict.FAILED: Level.FAULT,
    Verdict.WRONG: Level.FAULT,
}


@dataclass(frozen=True)
class PairResult:
    pair: Pair
    finding: Finding
    level: Level
    probed: bool


async def check_fleet(settings: Settings, seconds: float) -> tuple[list[Check], list[PairResult]]:
    """`seconds` limits each call to a worker."""
    checks, fleet = await survey_all(check(settings), min(seconds, SURVEY_SECONDS))
    if settings.kubernetes is not None:
        detail = "workers that the gateway finds through Kubernetes are not checked"
        remedy = "Name them by URL, or read the gateway's own verdicts with `pdrouter status`"
        checks.append(Check("kubernetes", Level.UNCHECKED, detail, remedy))
    results = await _check_pairs(fleet, settings.placement, seconds)
    return checks + _check_stranded(fleet, results), _excuse_unrelated(results)


async def survey_all(
    servers: Sequence[ServerConfig], seconds: float
) -> tuple[list[Check], list[ProbedWorker]]:
    found = []
    for start in range(0, len(servers), SURVEYS_AT_ONCE):
        batch = servers[start : start + SURVEYS_AT_ONCE]
        found += await asyncio.gather(*(survey(server, seconds) for server in batch))
    return [check for check, _ in found], [each for _, workers in found for each in workers]


async def _check_pairs(fleet: list[ProbedWorker], mode: Mode, seconds: float) -> list[PairResult]:
    ended = asyncio.Event()
    prober = Prober(mode, seconds, lambda: 0.0, ended.set)  # With no time, no retry falls due.
    prober.set_workers(fleet)
    try:
        prober.start_probes()
        while prober.is_probing:
            await ended.wait()
            ended.clear()
            prober.start_probes()
    finally:
        await prober.close()
    results = []
    for section in prober.sections.values():
        for names, finding in section.findings():
            pair = Pair(prober.workers[names[0]], prober.workers[names[1]])
            level = LEVELS[finding.verdict]
            # The fleet serves without a pair that its roles do not call for.
            if not section.needed and finding.verdict not in (Verdict.OK, Verdict.WRONG):
                level = Level.WARNING
            probed = section.verdicts.last_probe(names) is not None
            results.append(PairResult(pair, finding, level, probed))
    order = {worker: place for place, worker in enumerate(fleet)}
    return sorted(results, key=lambda result: [order[worker] for worker in result.pair])


def _excuse_unrelated(results: list[PairResult]) -> list[PairResult]:
    """Two workers that do not fit are no fault if each has another partner, as with two models."""
    unfit = Verdict.INCOMPATIBLE
    partnered = {worker for r in results if r.finding.verdict is not unfit for worker in r.pair}
    return [
        replace(r, level=Level.INFO)
        if r.finding.verdict is unfit and partnered.issuperset(r.pair)
        else r
        for r in results
    ]


def _check_stranded(fleet: list[ProbedWorker], results: list[PairResult]) -> list[Check]:
    paired = {worker for result in results for worker in result.pair}
    return [
        Check(
            worker.name,
            Level.FAULT,
            "can serve only half of a request, and has no partner",
            "Add a working worker in the other role, and do not pass --placement whole",
        )
        for worker in fleet
        if not worker.spec.serves_whole and worker not in paired
    ]
