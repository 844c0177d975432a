"""`pdrouter bench sweep`: one endpoint at several concurrencies."""

import argparse
from functools import partial

from pdrouter.cli import workload_flags
from pdrouter.cli.bench import endpoint_flags, report, session
from pdrouter.measure.client.sender import Options
from pdrouter.measure.results.schema import Basis, Sweep
from pdrouter.measure.results.setup import now, record_setup
from pdrouter.measure.scenarios.drivers import live
from pdrouter.measure.scenarios.presets import Scenario
from pdrouter.measure.scenarios.run_settings import RunSettings
from pdrouter.measure.scenarios.trial import Trial, at_concurrency, merged_warnings

MAX_POINTS = 64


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
        help="how long each point sends (default: until it is steady, or --requests once)",
    )
    parser.add_argument("--count-all", action="store_true", help="count the ramp and the drain too")
    workload_flags.add_arguments(parser, rate=False)
    session.add_arguments(parser)
    report.add_result_arguments(parser)


def run(args: argparse.Namespace) -> int:
    workload = workload_flags.build(args)
    settings = RunSettings(
        Scenario.REPLAY,
        workload.requests,
        seconds=args.duration,
        options=Options(workload.texts),
        cost=report.cost_from(args),
        until_steady=not (args.duration or args.requests),
        count_all=args.count_all,
    )
    started, setup = now(), record_setup(report.facts_from(args))
    with (
        session.opened(args, workload) as (runner, journal, logs, out),
        live(runner, endpoint_flags.endpoint_from(args), logs) as driver,
    ):
        journal.check_same(driver.client.url, driver.client.facts)
        trials: dict[str, Trial] = {}
        try:
            driver.warm_up(settings, args.warm_up)
            for users in args.concurrency:
                step = f"concurrency {users}"
                trials[step] = journal.once(
                    step, Trial, partial(at_concurrency, driver, settings, users, step)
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
                report.deliver(result, args, out)
    return 1 if all(trial.point.valid is False for trial in trials.values()) else 0
