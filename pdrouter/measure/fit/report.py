"""A fitted profile and its errors: the JSON's schema, and what the report says."""

from collections.abc import Sequence

from msgspec import Struct

from pdrouter.hardware.profile import Profile
from pdrouter.measure.fit.profile import Burst, Timed
from pdrouter.output.document import Document, Table

POOR_FIT = 0.15


class Row(Struct, frozen=True):
    burst: Burst
    measured_ms: float
    fitted_ms: float
    error: float


class Fitted(Struct, frozen=True):
    basis: str  # Of the times: measured or emulated.
    profile: Profile
    bursts: list[Row]
    warnings: list[str]
    version: int = 1


def report_of(
    basis: str,
    profile: Profile,
    observed: Sequence[Timed],
    predicted: Sequence[Timed],
    warnings: Sequence[str],
) -> Fitted:
    rows, found = list(map(_row, observed, predicted)), list(warnings)
    if (worst := max(abs(row.error) for row in rows)) > POOR_FIT:
        found.append(f"The fit is up to {worst:.0%} off. Was the worker idle? Try --repeats 5.")
    if not profile.kv_bytes_per_token:
        found.append("Its KV size is unknown, so transfers are free. Pass --kv-bytes-per-token.")
    if not (profile.stated.kv_tokens or profile.model):
        found.append(f"Its KV pool is taken to be {profile.kv_tokens:,} tokens: see --kv-tokens.")
    return Fitted(basis, profile, rows, found)


def _row(observed: Timed, predicted: Timed) -> Row:
    measured, fitted = max(observed.last_token, 1e-6), predicted.last_token
    return Row(observed.burst, 1000 * measured, 1000 * fitted, fitted / measured - 1)


def describe(fitted: Fitted) -> Document:
    rows = [
        (str(row.burst), f"{row.measured_ms:,.1f}", f"{row.fitted_ms:,.1f}", f"{row.error:+.1%}")
        for row in fitted.bursts
    ]
    table = Table("Bursts", ("Burst", f"{fitted.basis.title()}, ms", "Fitted, ms", "Error"), rows)
    return Document("Fit", fitted.basis, [], [], [], [table], fitted.warnings)
