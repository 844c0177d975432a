"""What a result records of the profiles that it rests on."""

from pdrouter.hardware.profile import Profile
from pdrouter.measure.results.schema import ProfileRecord


def record_of(pool: str, profile: Profile) -> ProfileRecord:
    return ProfileRecord(pool, profile.name, profile.basis)
