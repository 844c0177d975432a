"""`pdrouter bench run`: one scenario against one endpoint."""

import argparse

from pdrouter.cli import workload_flags
from pdrouter.cli.bench import endpoint_flags, report, scenario_flags, session
from pdrouter.errors import UsageError
from pdrouter.measure.client import mlperf
from pdrouter.measure.results.schema import Basis, Run
from pdrouter.measure.results.setup import now, record_setup
from pdrouter.measure.scenarios.drivers import live
from pdrouter.measure.scenarios.goodput import best_of, search
from pdrouter.measure.scenarios.presets import Scenario
from pdrouter.measure.scenarios.trial import Trial, attempt


def add_arguments(parser: argparse.ArgumentParser) -> None:
    endpoint_flags.add_arguments(parser)
    scenario_flags.add_arguments(parser)
    parser.add_argument(
        "--search",
        action="store_true",
        help="find the highest valid rate, from --rate; the default for server with no --rate",
    )
    workload_flags.add_arguments(parser)
    session.add_arguments(parser)
    report.add_result_arguments(parser)


def run(args: argparse.Namespace) -> int:
    scenario_flags.apply_preset(args)
    workload = workload_flags.build(args)
    settings = scenario_flags.settings_from(args, workload, report.cost_from(args), args.search)
    is_poisson = settings.scenario in (Scenario.SERVER, Scenario.INTERACTIVE)
    searches = args.search or (is_poisson and args.rate is None)
    if searches and settings.scenario is Scenario.OFFLINE:
        raise UsageError("offline has no rate to search for. Choose another --scenario.")
    if searches:
        scenario_flags.require_limits(settings.limits, "with no fixed --rate, the search for one")
    if settings.scenario is not Scenario.REPLAY:
        mlperf.require()
    started, setup = now(), record_setup(report.facts_from(args))
    with (
        session.opened(args, workload) as (runner, journal, logs, out),
        live(runner, endpoint_flags.endpoint_from(args), logs) as driver,
    ):
        done: list[Trial] = []

        def at(rate: float | None) -> Trial:
            step = f"{settings.scenario} at {rate:g} a second" if rate else str(settings.scenario)
            done.append(
                journal.once(step, Trial, lambda: attempt(driver, settings, rate, step, searches))
            )
            return done[-1]

        def deliver(best: Trial, complete: bool) -> None:
            result = Run(
                basis=Basis.EMULATED if best.emulated else Basis.LIVE,
                started=started,
                target=driver.client.url,
                model=driver.client.model or "",
                workload=workload.name,
                scenario=settings.scenario,
                seed=args.seed,
                limits=settings.limits,
                complete=complete,
                warnings=best.warnings,
                notes=[*workload.assumed, *journal.notes],
                setup=setup,
                point=best.point,
                trials=[trial.point for trial in done] if searches else [],
            )
            report.deliver(result, args, out)

        journal.check_same(driver.client.url, driver.client.facts)
        driver.warm_up(settings, args.warm_up)
        try:
            if searches:
                guess = args.rate or journal.once(
                    "guess", float, lambda: driver.guess_rate(settings, "a first guess")
                )
                best = search(at, settings, guess)[0]
            else:
                best = at(args.rate)
        except UsageError:
            if done:  # As when the disk has no room for the next trial's logs.
                deliver(best_of(done), complete=False)
            raise
        deliver(best, complete=True)
    return 0 if best.point.valid else 1
