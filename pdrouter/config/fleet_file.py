"""Reads a YAML fleet file. Every refusal names the line and the key."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from pdrouter.config.settings import FORMAT_VERSION, BadSetting, Settings
from pdrouter.config.workers import check
from pdrouter.errors import UsageError
from pdrouter.files.yaml_file import Format, KeyPath, YamlFile

MAX_FILE_BYTES = 1024 * 1024


def load(
    path: Path, environment: Mapping[str, str] = os.environ, keys_elsewhere: bool = False
) -> Settings:
    """`keys_elsewhere` says that a flag or a variable gives the API keys."""
    form = Format(FORMAT_VERSION, MAX_FILE_BYTES, aliases=True, environment=environment)
    try:
        file = YamlFile(path, form)
        settings = file.read(Settings)
        for at, listed, advice in _access_lists(settings, keys_elsewhere):
            if file.has(*at) and not listed:
                raise file.refusal(at, f"it lists no {advice}")
        try:
            check(settings)
        except BadSetting as error:
            raise file.refusal(error.path, error) from None
    except OSError as error:
        raise UsageError(f"cannot read the fleet file {path}: {error.strerror}.") from None
    except ValueError as error:
        raise UsageError(f"{path}: {error}.") from None
    return settings


def _access_lists(
    settings: Settings, keys_elsewhere: bool
) -> Iterator[tuple[KeyPath, object, str]]:
    """An empty one is what a template makes of `[${NAME}]` when the variable is not set."""
    remedy = "Give one, or take the line out"
    if not keys_elsewhere:
        yield ("api_keys",), settings.api_keys, f"key. {remedy}"
    if not (keys_elsewhere or settings.api_keys):
        yield ("tenants",), settings.tenants, f"tenant. {remedy}"
    for index, tenant in enumerate(settings.tenants):
        yield ("tenants", index, "keys"), tenant.keys, "key. Give one, or take the tenant out"
        yield ("tenants", index, "models"), tenant.models, f"model. {remedy} to allow all"
