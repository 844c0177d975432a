"""Made-up results of each kind."""

from msgspec.structs import replace

from pdrouter.measure.results.schema import (
    Accuracy,
    ArmResult,
    Basis,
    Cost,
    LatencyLimits,
    PolicyRun,
    PoolShare,
    ProfileRecord,
    Run,
    SetupRecord,
    SimulationResult,
    Sweep,
    VsSum,
)
from pdrouter.measure.results.stats import _priced, ratio_of, summarize
from pdrouter.planner.schema import Gateways, Option, Pool, Report, TracePace
from pdrouter.routing.types import Mode
from pdrouter.workloads.request import Timing

LIMITS = LatencyLimits(ttft_ms=2000, tpot_ms=80)


def point(users=1, tpot=0.01, error="", **options):
    """Each user gets 101 tokens. One more request fails, if `error` says how."""
    starts = [0.1 + user / 100 for user in range(users)]
    timings = [Timing(0, 50, 101, 10, at, at + 100 * tpot, "", "a", "b") for at in starts]
    return summarize(timings + [Timing(0, 50, error=error)] * bool(error), **options)


def arm(name, pools, *speeds, layout=""):
    base = point(limits=LIMITS)
    runs = [_priced(replace(base, tokens_per_s=speed), Cost(700, 4)) for speed in speeds]
    return ArmResult(name=name, pools=pools, placement="whole", layout=layout, runs=runs)


def plan(text="plain", together=4200, multiple=2.0):
    """Of two kinds, which serve 4,000 apart, for a trace. The profiles are within 5%."""

    def option(speed, *kinds):
        pools = [Pool(kind, "both", 2, 4, text, text, kind=kind) for kind in kinds]
        run = replace(point(), tokens_per_s=speed, steady=True, mlperf_tokens_per_s=0.9 * speed)
        return Option(text, Mode.WHOLE, pools, speed / 100, speed, None, run)

    return Report(
        **dict.fromkeys(("basis", "model", "workload", "policy", "fleet_file"), text),
        version=2,
        ttft_ms=2000,
        tpot_ms=80,
        run_seconds=60,
        best=option(together, text, "b"),
        runners_up=[option(3000, text, "b")],
        alone=[option(1000, text), option(3000, "b")],
        ratio_to_sum=together / 4000,
        splitting_gain=None,
        break_even_gbit_per_s=None,
        profiles=[ProfileRecord(kind, text, text, 0.02, 0.05) for kind in (text, "b")],
        trace=multiple and TracePace(3600, together / 100 / multiple, 90, multiple),
        gateways=Gateways(0.5, 2),
        notes=[text],
        launch={},
    )


def results(text="plain"):
    """`text` is in every field that a user or a server can fill."""
    header = dict.fromkeys(("target", "model", "workload", "scenario", "started"), text) | {
        "basis": Basis.EMULATED,
        "limits": LIMITS,
        "warnings": [text],
        "notes": [text],
        "setup": SetupRecord({text: text}, {text: text}, {text: text}),
    }
    trials = [point(rate=rate, tpot=rate / 50, limits=LIMITS) for rate in (2.0, 8.0, 3.0)]
    points = [point(n, 0.01 + n / 2000, concurrency=n) for n in (1, 8, 64)]
    alone = [arm(text, [text], 1000, 1010, 990, layout=text), arm("b", ["b"], 3000, 3030, 2970)]
    together = arm("together", [text, "b"], 4200, 4230, 4170)
    policy = PolicyRun(
        policy=text,
        placement="auto",
        point=point(200, error=text),
        goodput_per_s=3,
        pools=[PoolShare(text, 1, 1)],
    )
    return {
        "run": Run(**header, point=trials[2], trials=trials),
        "sweep": Sweep(**header, points=points),
        "vs-sum": VsSum(
            **header,
            arms=[*alone, together],
            ratios=[ratio_of(text, together, alone)],
            accuracy=[Accuracy("together", text, 20, 0.95, True, text)],
            profiles=[ProfileRecord(text, text, text)],
        ),
        "simulation": SimulationResult(**header, runs=[policy]),
    }
