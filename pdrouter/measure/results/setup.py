"""The set-up that a result records: versions, and the machine that ran the command."""

import contextlib
import platform
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version

from pdrouter.host.facts import copy_speed, host_facts
from pdrouter.measure.results.schema import SetupRecord

PACKAGES = ("pdrouter", "mlcommons-loadgen", "torch", "transformers", "nixl-cu12", "ucxx-cu12")


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def record_setup(fleet: Mapping[str, str] | None = None, *, host: bool = True) -> SetupRecord:
    """Call it before the load: it copies memory for a moment. A simulation needs no `host`."""
    versions = {"python": platform.python_version()}
    for package in PACKAGES if host else PACKAGES[:1]:
        with contextlib.suppress(PackageNotFoundError):
            versions[package] = version(package)
    facts = host_facts() | {"memory bandwidth": copy_speed()} if host else {}
    return SetupRecord(versions, facts, dict(fleet or {}))
