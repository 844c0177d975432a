"""Reads a YAML fleet file. Every refusal names the line and the key."""

import os
from collections.abc import Mapping
from pathlib import Path

from pdrouter.config.settings import FORMAT_VERSION, BadSetting, Settings
from pdrouter.config.workers import check
from pdrouter.errors import UsageError
from pdrouter.files.yaml_file import Format, YamlFile

MAX_FILE_BYTES = 1024 * 1024


def load(
    path: Path, environment: Mapping[str, str] = os.environ, keys_elsewhere: bool = False
) -> Settings:
    """`keys_elsewhere` says that a flag or a variable gives the API keys."""
    form = Format(FORMAT_VERSION, MAX_FILE_BYTES, aliases=True, environment=environment)
    try:
        file = YamlFile(path, form)
        settings = file.read(Settings)
        # It is what a template makes of `[${KEY}]` when the variable is not set.
        if file.has("api_keys") and not (settings.api_keys or keys_elsewhere):
            raise file.refusal(("api_keys",), "it lists no key. Give one, or take the line out")
        try:
            check(settings)
        except BadSetting as error:
            raise file.refusal(error.path, error) from None
    except OSError as error:
        raise UsageError(f"cannot read the fleet file {path}: {error.strerror}.") from None
    except ValueError as error:
        raise UsageError(f"{path}: {error}.") from None
    return settings
