"""`pdrouter bench sweep`: one endpoint at several concurrencies."""

import argparse
import logging
from functools import partial

from msgspec.structs import replace

from pdrouter.cli import workload_flags
from pdrouter.cli.bench import endpoint_flags, report, session
from pdrouter.measure.client.sender import Options
from pdrouter.measure.results.schema import Basis, Sweep
from pdrouter.measure.results.setup import now, record_setup
from pdrouter.measure.results.stats import summarize
from pdrouter.measure.scenarios.drivers import Live, live
from pdrouter.measure.scenarios.presets import Scenario
from pdrouter.measure.scenarios.trial import RunSettings, Trial, merged_warnings

DEFAULT_SECONDS = 30.0
MAX_POINTS = 64
FULL_SHARE = 0.85

log = logging.getLogger(__name__)


def concurrencies(text: str) -> list[int]:
    points = sorted({session.connections(word) for word in text.replace(",", " ").split()})
    if not 1 <= len(points) <= MAX_POINTS:
        raise argparse.ArgumentTypeError(f"give 1 to {MAX_POINTS} numbers, such as 1,8,64")
    return points


def add_arguments(parser: argparse.ArgumentParser) -> None:
    endpoint_flags.add_arguments(parser)
    parser.add_argument(
        "--concurrency",
        type=concurrencies,
        default="1,4,16,64",
        metavar="N,N,...",
        help="users at each point (default: %(default)s)",
    )
    parser.add_argument(
        "--duration",
        type=session.seconds,
        metavar="S",
        help=f"how long each point sends (default: {DEFAULT_SECONDS:g}, or --requests once)",
    )
    workload_flags.add_arguments(parser, rate=False)
    session.add_arguments(parser)
    report.add_result_arguments(parser)


def run(args: argparse.Namespace) -> int:
    workload = workload_flags.build(args)
    settings = RunSettings(
        Scenario.REPLAY,
        workload.requests,
        seconds=args.duration or (None if args.requests else DEFAULT_SECONDS),
        options=Options(workload.texts),
        cost=report.cost_from(args),
    )
    started, setup = now(), record_setup(report.facts_from(args))
    with (
        session.opened(args, workload) as (runner, journal, logs),
        live(runner, endpoint_flags.endpoint_from(args), logs) as driver,
    ):
        trials: dict[str, Trial] = {}
        try:
            driver.warm_up(settings, args.warm_up)
            for users in args.concurrency:
                step = f"concurrency {users}"
                trials[step] = journal.once(
                    step, Trial, partial(_point, driver, settings, users, step)
                )
        finally:
            if trials:  # Also after an interruption.
                emulated = any(trial.emulated for trial in trials.values())
                result = Sweep(
                    basis=Basis.EMULATED if emulated else Basis.LIVE,
                    started=started,
                    target=driver.client.url,
                    model=driver.client.model or "",
                    workload=workload.name,
                    seed=args.seed,
                    complete=len(trials) == len(args.concurrency),
                    warnings=merged_warnings({s: trial.warnings for s, trial in trials.items()}),
                    notes=[*workload.assumed, *journal.notes],
                    setup=setup,
                    points=[trial.point for trial in trials.values()],
                )
                report.deliver(result, args)
    return 0


def _point(driver: Live, settings: RunSettings, users: int, step: str) -> Trial:
    outcome = driver.users(settings, users, settings.seconds, step)
    point = summarize(outcome.timings, concurrency=users, cost=settings.cost)
    waited = sum(timing.ended - timing.due for timing in outcome.timings)
    if not point.failed and waited < FULL_SHARE * users * point.seconds:
        outcome.warnings.append(
            "Many users were idle while the last answers ended, so tokens/s is low. "
            f"Raise {'--duration' if settings.seconds else '--requests'}."
        )
    log.info("%s: %.1f tokens/s, %d failed", step, point.tokens_per_s, point.failed)
    point = replace(point, generator_bound=outcome.generator_bound)
    return Trial(point, outcome.warnings, outcome.emulated)
