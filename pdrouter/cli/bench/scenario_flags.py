"""The flags that choose a scenario and its limits."""

import argparse

from pdrouter.cli.arguments import bounded
from pdrouter.cli.bench import session
from pdrouter.cli.workload_flags import Workload
from pdrouter.errors import UsageError
from pdrouter.measure.client.sender import Options
from pdrouter.measure.results.schema import Cost, LatencyLimits
from pdrouter.measure.scenarios.drivers import LIVE_LENGTHS
from pdrouter.measure.scenarios.goodput import SIMULATED_PRECISION
from pdrouter.measure.scenarios.presets import PRESETS, Scenario, scenario_for
from pdrouter.measure.scenarios.run_settings import RunSettings
from pdrouter.workloads.request import MAX_REQUESTS

milliseconds = bounded(float, 0, 1e9, above=True)


def preset(text: str) -> str:
    """MLPerf writes `llama3.1-8b` and `llama3_1-8b`."""
    wanted = "".join(filter(str.isalnum, text.lower()))
    return next((name for name in PRESETS if "".join(filter(str.isalnum, name)) == wanted), text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("scenario").add_argument
    add(
        "--scenario",
        type=str.lower,
        choices=[scenario.value for scenario in Scenario],
        help="default: replay for a trace or sessions, server with a rate or limits, else offline",
    )
    add(
        "--preset",
        type=preset,
        choices=list(PRESETS),
        help="MLPerf's limits for this model, and its lengths unless a workload is given",
    )
    add("--ttft-ms", type=milliseconds, metavar="MS", help="the limit on p99 time to first token")
    add("--tpot-ms", type=milliseconds, metavar="MS", help="the limit on p99 time per token")
    add(
        "--duration",
        type=session.seconds,
        metavar="S",
        help="how long each run sends (default: until it is steady, or all of a replay)",
    )
    add(
        "--precision",
        type=bounded(float, 0.001, 1),
        metavar="SHARE",
        help=f"a search ends this close to a rate that fails (default: {RunSettings.precision}, "
        f"or {SIMULATED_PRECISION} in the simulator)",
    )
    add("--strict", action="store_true", help="a run is valid only if MLPerf's rule also says so")
    add(
        "--max-inflight",
        type=session.connections,
        default=Options.max_inflight,
        metavar="N",
        help="most requests at once; the others wait here (default: %(default)s)",
    )


def apply_preset(args: argparse.Namespace) -> None:
    sized = args.input_tokens or args.output_tokens
    if not (args.trace or args.prompts or args.workload or sized):
        args.workload = args.preset


def settings_from(
    args: argparse.Namespace, workload: Workload, cost: Cost, searches: bool
) -> RunSettings:
    scenario = Scenario(args.scenario or _implied(args, workload, searches))
    limits = _limits(args, scenario)
    seconds = args.duration
    if scenario is Scenario.OFFLINE:
        if given := [f for f in ("rate", "duration", "ttft_ms", "tpot_ms") if getattr(args, f)]:
            raise UsageError(
                f"offline sends --requests all at once, with no limits. "
                f"Leave out --{given[0].replace('_', '-')}, or choose another --scenario."
            )
    elif scenario is not Scenario.REPLAY:
        longest = seconds or LIVE_LENGTHS.most_seconds / 2
        if args.rate and args.rate * longest < 1:  # LoadGen would wait for the next one.
            raise UsageError(f"--rate gives under one request in {longest:g} s. Raise --duration.")
    if scenario is Scenario.INTERACTIVE:
        require_limits(limits, "the interactive scenario")
    check_size(args.rate, seconds)
    options = Options(workload.texts, max_inflight=args.max_inflight)
    return RunSettings(
        scenario,
        workload.requests,
        limits,
        seconds,
        args.seed,
        args.strict,
        args.precision or RunSettings.precision,
        options,
        cost,
        until_steady=not seconds and _has_no_length(args, scenario, searches),
    )


def _has_no_length(args: argparse.Namespace, scenario: Scenario, searches: bool) -> bool:
    """Offline and a replay send a file, or --requests, once."""
    is_counted = args.requests or args.trace or args.prompts
    if scenario is Scenario.OFFLINE:
        return not is_counted
    return scenario is not Scenario.REPLAY or searches or bool(args.rate and not is_counted)


def check_size(rate: float | None, seconds: float | None) -> None:
    if (rate or 0) * (seconds or 0) > MAX_REQUESTS:
        raise UsageError(
            f"a run has at most {MAX_REQUESTS:,} requests. Lower --rate or --duration."
        )


def require_limits(limits: LatencyLimits, what: str) -> None:
    if limits == LatencyLimits():
        raise UsageError(f"{what} needs limits. Pass --preset, or --ttft-ms and --tpot-ms.")


def _implied(args: argparse.Namespace, workload: Workload, searches: bool) -> Scenario:
    timed = args.rate or args.duration or args.ttft_ms or args.tpot_ms or args.preset or searches
    if scenario_for(workload.requests, bool(args.trace)) is Scenario.REPLAY:
        return Scenario.REPLAY
    return Scenario.SERVER if timed else Scenario.OFFLINE


def _limits(args: argparse.Namespace, scenario: Scenario) -> LatencyLimits:
    if scenario is Scenario.OFFLINE:
        return LatencyLimits()
    published = PRESETS.get(args.preset or args.workload)
    ttft_ms, tpot_ms = published.limits(scenario) if published else (None, None)
    return LatencyLimits(args.ttft_ms or ttft_ms, args.tpot_ms or tpot_ms)
