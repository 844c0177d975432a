"""Constants for each accelerator and engine, by robust least squares on the logarithms of times.

The logarithm of a constant is a usual value, plus one offset for each thing that the worker has
in common with others: its engine, its architecture, the two together, and its accelerator. The
offsets are pulled towards zero, so what a pair's own runs leave open comes from its relatives'.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import product

import numpy as np
from msgspec.structs import replace

from bench.calibration import stand_in
from bench.calibration.runs import Run, Worker, accelerator, architecture
from pdrouter.errors import UsageError
from pdrouter.hardware.calibration import Calibration, Entry, calibrated
from pdrouter.hardware.constants import DEFAULT_ENGINE, Constants
from pdrouter.hardware.files import load_profile
from pdrouter.hardware.profile import Profile

# Each one's usual value, and how freely relatives may differ in it.
USUAL = {
    "dense_compute": (0.6, 0.6),
    "expert_compute": (0.4, 1.0),
    "attention_compute": (0.5, 0.05),  # No run's prompts are long enough to show it well.
    "dense_bandwidth": (0.8, 0.4),
    "expert_bandwidth": (0.8, 0.4),
    "kv_bandwidth": (0.7, 0.7),
    "link_bandwidth": (0.7, 0.7),
    "fp4_compute": (0.9, 0.4),
    "fp4_bandwidth": (0.8, 0.4),
    "latent_speed": (0.7, 1.0),
    "exposed": (0.3, 0.7),
    "step_ms": (0.3, 1.0),
    "sequence_ms": (0.005, 1.5),
    "layer_ms": (0.04, 1.0),
    "router_ms": (0.02, 1.0),
    "latent_ms": (0.03, 1.0),
    "collective_ms": (0.005, 1.0),
    "hop_ms": (0.002, 1.0),
    "rank_ms": (0.02, 1.0),
    "launch_ms": (0.5, 1.5),
    "activation_passes": (20.0, 1.0),
    "dispatch_passes": (4.0, 1.0),
    "latent_passes": (20.0, 1.5),
    "expert_skew": (1.0, 0.5),
    "split_compute": (0.1, 1.0),
    "split_bandwidth": (0.1, 1.0),
    "rank_imbalance": (0.15, 1.0),
    "request_ms": (20.0, 2.0),
}
# The deviation of each kind of offset.
SPREADS = {"all": 1.0, "engine": 0.4, "architecture": 0.45, "both": 0.3, "accelerator": 0.15}
SCATTER = np.array([0.05, 0.2])  # Of TPOT and TTFT. A run further off than this counts for less.
DOUBTFUL = 0.2  # The weight of a run that is not sound.
ALIKE = 10  # However many runs a layout has, they weigh no more than this many apart.
ROUNDS = 4
STEPS_A_ROUND = 4  # Which share one Jacobian.
LONGEST_MOVE = 0.4
NUDGE = 0.02

Pair = tuple[str, str]  # An accelerator and an engine.


def profile_of(worker: Worker, calibration: Calibration) -> Profile:
    blank = replace(_profile(worker), constants=None, request_ms=0.0, error=None, basis="assumed")
    return calibrated(blank, calibration)


def can_fit(run: Run) -> bool:
    """An accelerator that names a sibling has too few runs of its own."""
    has_sibling = accelerator(run.worker.accelerator).sibling
    return run.is_one_worker and not has_sibling and runs_here(run.worker)


def runs_here(worker: Worker) -> bool:
    try:
        _profile(worker)
    except UsageError:
        return False
    return True


def quick_times(profile: Profile, run: Run) -> tuple[float, float]:
    loop = stand_in.Loops([(0, _schedule(run))])
    return tuple(loop.times_ms([profile.timer()], profile.request_ms)[0].tolist())


def fit(runs: Sequence[Run]) -> Calibration:
    by_pair = defaultdict(list)
    for run in runs:
        by_pair[run.pair].append(run)
    parts = [_Part(each) for each in by_pair.values()]
    groups = sorted({group for pair in by_pair for group in _groups(pair)})
    member = np.array([[group in _groups(pair) for group in groups] for pair in by_pair], float)
    freedom = np.array([free for _, free in USUAL.values()])
    spreads = [SPREADS[kind] * freedom ** (0.5 if kind == "all" else 1) for kind, *_ in groups]
    pull = np.concatenate(spreads) ** -2.0
    offsets = np.zeros((len(groups), len(USUAL)))
    for round_ in range(ROUNDS):
        slopes = [part.slopes(logs) for part, logs in zip(parts, member @ offsets, strict=True)]
        for _ in range(STEPS_A_ROUND):
            curvature, gradient = np.diag(pull), pull * offsets.ravel()
            for part, row, slope in zip(parts, member, slopes, strict=True):
                errors = part.errors(row @ offsets)
                # Cauchy's weights, which tighten as the fit comes near.
                weighted = slope * part.weights / (1 + errors**2 / max(1, 16 >> 2 * round_))
                block = weighted @ slope.T
                for one, other in product(np.flatnonzero(row), repeat=2):
                    curvature.reshape(offsets.shape * 2)[one, :, other] += block
                gradient += np.kron(row, weighted @ errors)
            move = np.linalg.solve(curvature, gradient).reshape(offsets.shape)
            offsets -= move * min(0.8, LONGEST_MOVE / np.abs(member @ move).max())
    entries = [
        _entry(pair, len(each), logs)
        for (pair, each), logs in zip(by_pair.items(), member @ offsets, strict=True)
    ]
    entries.sort(key=lambda entry: (entry.accelerator, entry.engine != DEFAULT_ENGINE, -entry.runs))
    common = np.array([group in _groups(("", DEFAULT_ENGINE)) for group in groups]) @ offsets
    return Calibration([], entries, _entry(("", DEFAULT_ENGINE), len(runs), common))


def _entry(pair: Pair, runs: int, logs: np.ndarray) -> Entry:
    values = {name: float(f"{value:.4g}") for name, value in _values(logs).items()}
    return Entry(*pair, runs, values.pop("request_ms"), Constants(**values))


class _Part:
    """The runs of one accelerator and engine."""

    def __init__(self, runs: Sequence[Run]) -> None:
        workers = list(dict.fromkeys(run.worker for run in runs))
        self._profiles = list(map(_profile, workers))
        self._loops = stand_in.Loops([(workers.index(run.worker), _schedule(run)) for run in runs])
        self._measured = np.log([(run.tpot_ms, run.ttft_ms) for run in runs])
        sizes = Counter(run.layout for run in runs)
        trust = [1.0 if run.is_sound else DOUBTFUL for run in runs]
        crowding = [1 + sizes[run.layout] / ALIKE for run in runs]
        self.weights = np.repeat(np.divide(trust, crowding), len(SCATTER))

    def errors(self, logs: np.ndarray) -> np.ndarray:
        values = _values(logs)
        request_ms, constants = values.pop("request_ms"), Constants(**values)
        timers = [replace(profile, constants=constants).timer() for profile in self._profiles]
        times = self._loops.times_ms(timers, request_ms)
        return ((np.log(times) - self._measured) / SCATTER).ravel()

    def slopes(self, logs: np.ndarray) -> np.ndarray:
        here = self.errors(logs)
        return np.array([self.errors(logs + n) - here for n in NUDGE * np.eye(len(logs))]) / NUDGE


def _groups(pair: Pair) -> list[tuple[str, ...]]:
    chip, engine = pair
    family = architecture(chip)
    return [
        ("all",),
        ("engine", engine),
        ("architecture", family),
        ("both", family, engine),
        ("accelerator", chip),
    ]


def _values(logs: np.ndarray) -> dict[str, float]:
    values = np.array([usual for usual, _ in USUAL.values()]) * np.exp(logs)
    return dict(zip(USUAL, values.tolist(), strict=True))


@cache
def _profile(worker: Worker) -> Profile:
    return replace(load_profile(worker.name), constants=Constants())


def _schedule(run: Run) -> stand_in.Schedule:
    return stand_in.schedule(run.load, _profile(run.worker).kv_tokens)
