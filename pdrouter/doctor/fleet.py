"""Checks a whole fleet: each worker, then each prefill pool with each decode pool."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random

from pdrouter.config.settings import Settings
from pdrouter.config.workers import ServerConfig, check
from pdrouter.doctor.survey import survey
from pdrouter.pair_probe.findings import Check, Finding, Level, Verdict
from pdrouter.pair_probe.judge import judge
from pdrouter.pair_probe.pairs import Endpoint, Pair, pairs_by_pools, spare_pairs, splits_at_will
from pdrouter.pair_probe.probe import has_connector
from pdrouter.pair_probe.prompts import recall_prompt
from pdrouter.pair_probe.verdicts import Ledger

SURVEYS_AT_ONCE = 32
SURVEY_SECONDS = 10.0
LEVELS = {
    Verdict.OK: Level.OK,
    Verdict.PENDING: Level.WARNING,
    Verdict.UNJUDGED: Level.WARNING,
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
        checks.append(Check("kubernetes", Level.WARNING, detail, remedy))
    results = []
    willing = [
        pair.prefill.name
        for pair in (spare_pairs(fleet) if splits_at_will(settings) else ())
        if await has_connector(pair, recall_prompt(Random()), seconds)
    ]
    for pairs in pairs_by_pools(fleet, settings.placement, willing).values():
        results += await _check_pools(pairs, fleet, seconds)
    return checks + _check_stranded(fleet, results), _excuse_strangers(results)


async def survey_all(
    servers: Sequence[ServerConfig], seconds: float
) -> tuple[list[Check], list[Endpoint]]:
    found = []
    for start in range(0, len(servers), SURVEYS_AT_ONCE):
        batch = servers[start : start + SURVEYS_AT_ONCE]
        found += await asyncio.gather(*(survey(server, seconds) for server in batch))
    return [check for check, _ in found], [each for _, endpoints in found for each in endpoints]


async def _check_pools(
    pairs: list[Pair], fleet: list[Endpoint], seconds: float
) -> list[PairResult]:
    fitting = {pair.names: pair for pair in pairs if not pair.conflict()}
    ledger, rng = Ledger(), Random()
    while names := ledger.next_probe(fitting):
        ledger.record(names, await judge(fitting[names], fleet, rng, seconds))
    findings = ledger.findings(fitting)
    results = []
    for pair in pairs:
        cause, _, remedy = (pair.conflict() or "").rpartition(". ")
        finding = findings.get(pair.names) or Finding(Verdict.INCOMPATIBLE, cause, remedy)
        probed = ledger.was_probed(pair.names)
        # The fleet serves without an optional pair.
        excused = pair.optional and finding.verdict is Verdict.FAILED
        level = Level.WARNING if excused else LEVELS[finding.verdict]
        results.append(PairResult(pair, finding, level, probed))
    return results


def _excuse_strangers(results: list[PairResult]) -> list[PairResult]:
    """Two workers that do not fit are no fault if each has another partner, as with two models."""
    partnered = {worker for r in results if not r.pair.conflict() for worker in r.pair}
    return [
        replace(r, level=Level.INFO) if r.pair.conflict() and partnered.issuperset(r.pair) else r
        for r in results
    ]


def _check_stranded(fleet: list[Endpoint], results: list[PairResult]) -> list[Check]:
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
