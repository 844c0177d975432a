"""What a result records of the profiles that it rests on."""

from pdrouter.hardware.profile import Profile
from pdrouter.measure.results.schema import ProfileRecord


def record_of(pool: str, profile: Profile) -> ProfileRecord:
    errors = (profile.error.median, profile.error.p95) if profile.error else (None, None)
    return ProfileRecord(pool, profile.name, profile.basis, *errors)
