"""Gives a profile the constants of its accelerator and engine."""

from msgspec.structs import replace

from pdrouter.hardware.profile import Profile


def calibrated(profile: Profile) -> Profile:
    chip, model = profile.accelerator, profile.model
    if profile.version < 3 or not (chip and model) or profile.constants:
        return profile
    return replace(profile, basis=chip.basis, source=f"{chip.source} {model.source}")
