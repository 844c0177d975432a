"""The fitted constants, which `python -m bench.calibration` writes, and who gets which."""

from functools import cache
from pathlib import Path

import msgspec
from msgspec.structs import replace

from pdrouter.hardware.constants import Constants, EngineName, Error
from pdrouter.hardware.parts import Accelerator, Milliseconds, Provenance
from pdrouter.hardware.profile import Profile
from pdrouter.hardware.stated_efficiency import states_efficiency

FITTED = Path(__file__).with_name("fitted.json")
COMPUTE_SHARES = ("dense_compute", "expert_compute", "attention_compute")


class Entry(msgspec.Struct, frozen=True):
    accelerator: str
    engine: EngineName
    runs: int
    request_ms: Milliseconds
    constants: Constants
    error: Error | None = None


class Calibration(msgspec.Struct, frozen=True):
    credits: list[str]
    entries: list[Entry]  # An accelerator's first one stands in for an engine that has none.
    usual: Entry  # For an accelerator with neither runs nor a sibling.
    compute_scales: dict[str, float] = {}  # On a sibling's shares of the peak arithmetic.
    # What an entry is off by, when it stands in.
    other_engine: Error | None = None
    other_accelerator: Error | None = None


@cache
def shipped() -> Calibration:
    return msgspec.json.decode(FITTED.read_bytes(), type=Calibration)


def calibrated(profile: Profile, calibration: Calibration | None = None) -> Profile:
    """A profile that is older than the constants, or has figures of its own, keeps its times."""
    chip, model = profile.accelerator, profile.model
    if profile.version < 3 or not (chip and model) or profile.constants:
        return profile
    parts = f"{chip.source} {model.source}".strip()
    if states_efficiency(model):
        return replace(profile, source=profile.source or parts)
    entry, basis, origin = _choose(calibration or shipped(), chip, profile.engine)
    return replace(
        profile,
        basis=basis if profile.basis == "assumed" else profile.basis,
        source=profile.source or f"{origin} {parts}",
        error=profile.error or entry.error,
        request_ms=profile.request_ms or entry.request_ms,
        constants=entry.constants,
    )


def _choose(
    calibration: Calibration, chip: Accelerator, engine: EngineName
) -> tuple[Entry, Provenance, str]:
    name = chip.name.lower()
    near = [e for e in calibration.entries if e.accelerator in (name, chip.sibling.lower())]
    if not near:
        basis: Provenance = "assumed" if chip.basis == "assumed" else "datasheet"
        return calibration.usual, basis, "Its own peaks, at the efficiencies that GPUs reach."
    entry = min(near, key=lambda e: (e.engine != engine, e.accelerator != name))
    runs = f"{entry.runs} published runs of {entry.engine} on {entry.accelerator}."
    if (entry.accelerator, entry.engine) == (name, engine):
        return entry, "fitted", f"Fitted to {runs}"
    errors = [
        error
        for error, applies in (
            (entry.error, True),
            (calibration.other_engine, entry.engine != engine),
            (calibration.other_accelerator, entry.accelerator != name),
        )
        if error and applies
    ]
    worst = Error(max(e.median for e in errors), max(e.p95 for e in errors)) if errors else None
    scale = calibration.compute_scales.get(name, 1.0)
    shares = {key: round(getattr(entry.constants, key) * scale, 4) for key in COMPUTE_SHARES}
    entry = replace(entry, error=worst, constants=replace(entry.constants, **shares))
    return entry, "derived", f"Derived from {runs}"
