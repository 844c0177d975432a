"""Profiles, accelerators and models, by name or from a YAML file."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml

from pdrouter.errors import UsageError
from pdrouter.files.yaml_file import Format, YamlFile
from pdrouter.hardware import hf_config, hf_files
from pdrouter.hardware.calibration import calibrated
from pdrouter.hardware.constants import DEFAULT_ENGINE, ENGINES
from pdrouter.hardware.parts import WEIGHT_BYTES, Accelerator, Model
from pdrouter.hardware.profile import MAX_DRAFT_TOKENS, Profile, Speculation

BUILT_IN = Path(__file__).with_name("profiles")
ACCELERATORS = Path(__file__).with_name("accelerators")
MODELS = Path(__file__).with_name("models")
DEFAULT_MODEL = "llama-3.1-8b"
MAX_FILE_BYTES = 64 * 1024
MAX_NAME_COLONS = 32
PROFILE_VERSION = 3
PART_VERSION = 2
NAME_OPTIONS = "bf16, fp8, fp4, ep, dpN, specN or an engine"

Content = TypeVar("Content")


def built_in_names(folder: Path = BUILT_IN) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.yaml"))


def load_accelerator(name_or_path: str) -> Accelerator:
    path = _locate(name_or_path, ACCELERATORS)
    with explained("accelerator", name_or_path, _one_of(built_in_names(ACCELERATORS))):
        return read(path, Accelerator, PART_VERSION, name=path.stem)


def load_model(name_or_path: str) -> Model:
    """A built-in name, a YAML file, or a checkpoint: its config.json, folder or hub name."""
    names = built_in_names(MODELS)
    choices = f"a config.json, a folder, a hub name, or {_one_of(names)}"
    with explained("model", name_or_path, choices, "models"):
        if name_or_path.lower() not in names and hf_files.is_checkpoint(name_or_path):
            return hf_config.load(name_or_path)
        path = _locate(name_or_path, MODELS)
        file = _open(path, PART_VERSION)
        # A file that is older than the fitted constants keeps its times, by stating its default.
        older = {"step_ms": 0.0} if file.version() == 1 else {}
        return file.read(Model, name=path.stem, **older)


def compose(
    accelerator: Accelerator,
    model: Model,
    gpus: int = 1,
    engine: str = DEFAULT_ENGINE,
    *,
    expert_parallel: bool = False,
    data_parallel: int = 1,
    speculation: Speculation | None = None,
) -> Profile:
    """Raises ValueError, with the cause, if the model cannot run so."""
    profile = Profile(
        version=3,
        name=f"{accelerator.name}:{model.name}:{gpus}",
        accelerator=accelerator,
        model=model,
        gpus=gpus,
        engine=next((known for known in ENGINES if known == engine.lower()), DEFAULT_ENGINE),
        expert_parallel=expert_parallel,
        data_parallel=data_parallel,
        speculation=speculation,
    )
    return calibrated(profile)


def load_profile(name_or_path: str, engine: str = DEFAULT_ENGINE) -> Profile:
    """A built-in name, a file, or ACCELERATOR[:MODEL[:GPUS[:OPTION...]]].

    `engine` is for a name that has none among its options. A file names its own.
    """
    path = _locate(name_or_path, BUILT_IN)
    names = sorted({*built_in_names(), *built_in_names(ACCELERATORS)})
    with explained("profile", name_or_path, f"ACCELERATOR:MODEL[:GPUS], or {_one_of(names)}"):
        if not path.exists() and (":" in name_or_path or name_or_path.lower() in names):
            return _composed(engine, *name_parts(name_or_path))
        return calibrated(read(path, Profile, PROFILE_VERSION, name=path.stem))


def name_parts(name: str) -> list[str]:
    """Split at each colon, but for those in the path of a file or folder."""
    pieces, parts = name.split(":", MAX_NAME_COLONS), []
    while pieces:
        joined = (":".join(pieces[:count]).strip() for count in range(len(pieces), 1, -1))
        parts.append(next(filter(os.path.exists, joined), pieces[0].strip()))
        del pieces[: parts[-1].count(":") + 1]
    return parts


def profile_text(profile: Profile) -> str:
    return yaml.safe_dump(msgspec.to_builtins(profile), sort_keys=False, allow_unicode=True)


def beside(file: Path, name_or_path: str) -> str:
    """A path in a file starts from that file's folder."""
    path = file.parent / name_or_path
    return str(path) if path.is_file() or (path / hf_files.CONFIG).is_file() else name_or_path


def _composed(
    engine: str, accelerator: str, model: str = DEFAULT_MODEL, gpus: str = "1", *options: str
) -> Profile:
    if not gpus.isdecimal() or int(gpus) < 1:
        raise ValueError(f"the GPUs of a worker are a whole number from 1, not {gpus!r}")
    chip, shape = load_accelerator(accelerator), load_model(model)
    chosen: dict[str, Any] = {"engine": engine}
    for option in map(str.lower, options):
        counted = re.fullmatch(r"(dp|spec)([1-9][0-9]{0,3})", option)
        if option in WEIGHT_BYTES:
            shape = shape.at_precision(option)
        elif option in ENGINES:
            chosen["engine"] = option
        elif option == "ep":
            chosen["expert_parallel"] = True
        elif not counted:
            raise ValueError(f"after the GPUs come {NAME_OPTIONS}, not {option!r}")
        elif counted[1] == "dp":
            chosen["data_parallel"] = int(counted[2])
        elif int(counted[2]) <= MAX_DRAFT_TOKENS:
            chosen["speculation"] = Speculation(int(counted[2]))
        else:
            raise ValueError(f"a step verifies at most {MAX_DRAFT_TOKENS} draft tokens")
    profile = compose(chip, shape, int(gpus), **chosen)
    return msgspec.structs.replace(profile, name=":".join([profile.name, *options]))


def _locate(name_or_path: str, folder: Path) -> Path:
    name = name_or_path.lower()
    return folder / f"{name}.yaml" if name in built_in_names(folder) else Path(name_or_path)


def _one_of(names: list[str]) -> str:
    return f"one of: {', '.join(names)}"


@contextmanager
def explained(kind: str, given: str, choices: str, page: str = "profiles") -> Iterator[None]:
    """Turns whatever goes wrong in reading a file into a UsageError."""
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"cannot read the {kind} {given!r}: {error.strerror}. Give a YAML file or {choices}."
        ) from None
    except ValueError as error:
        raise UsageError(
            f"the {kind} {given!r} is not valid: {error}. See docs/{page}.md."
        ) from None


def read(path: Path, kind: type[Content], newest_version: int = 1, **defaults: object) -> Content:
    """A profile, a part or an inventory. Raises OSError, or ValueError with the cause."""
    return _open(path, newest_version).read(kind, **defaults)


def _open(path: Path, newest_version: int) -> YamlFile:
    form = Format(
        newest_version,
        MAX_FILE_BYTES,
        blank_is_default=True,
        lower_case=("vendor", "quantization", "hosts"),
        named={
            Accelerator: lambda name: load_accelerator(beside(path, name)),
            Model: lambda name: load_model(beside(path, name)),
        },
    )
    return YamlFile(path, form)
