"""Profiles, accelerators and models, by name or from a YAML file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec
import yaml

from pdrouter.errors import UsageError
from pdrouter.files.yaml_file import Format, YamlFile
from pdrouter.hardware.parts import Accelerator, Model
from pdrouter.hardware.profile import Profile

BUILT_IN = Path(__file__).with_name("profiles")
ACCELERATORS = Path(__file__).with_name("accelerators")
MODELS = Path(__file__).with_name("models")
DEFAULT_MODEL = "llama-3.1-8b"
MAX_FILE_BYTES = 64 * 1024
PROFILE_VERSION = 2

Content = TypeVar("Content")
Part = TypeVar("Part", Accelerator, Model)


def built_in_names(folder: Path = BUILT_IN) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.yaml"))


def load_accelerator(name_or_path: str) -> Accelerator:
    return _load_part(name_or_path, ACCELERATORS, Accelerator)


def load_model(name_or_path: str) -> Model:
    return _load_part(name_or_path, MODELS, Model)


def compose(accelerator: Accelerator, model: Model, gpus: int = 1) -> Profile:
    """Raises ValueError, with the cause, if the model cannot run so."""
    return Profile(
        version=2,
        name=f"{accelerator.name}:{model.name}:{gpus}",
        basis=accelerator.basis,
        source=f"{accelerator.source} {model.source}",
        accelerator=accelerator,
        model=model,
        gpus=gpus,
    )


def load_profile(name_or_path: str) -> Profile:
    """A built-in name, a file, or ACCELERATOR[:MODEL[:GPUS]]."""
    path = _locate(name_or_path, BUILT_IN)
    names = sorted({*built_in_names(), *built_in_names(ACCELERATORS)})
    with explained("profile", name_or_path, f"ACCELERATOR:MODEL[:GPUS], or {_one_of(names)}"):
        if not path.exists() and (":" in name_or_path or name_or_path.lower() in names):
            return _composed(*name_or_path.split(":", 2))
        return read(path, Profile, PROFILE_VERSION, name=path.stem)


def profile_text(profile: Profile) -> str:
    return yaml.safe_dump(msgspec.to_builtins(profile), sort_keys=False, allow_unicode=True)


def beside(file: Path, name_or_path: str) -> str:
    """A path in a file starts from that file's folder."""
    path = file.parent / name_or_path
    return str(path) if path.is_file() else name_or_path


def _composed(accelerator: str, model: str = DEFAULT_MODEL, gpus: str = "1") -> Profile:
    if not gpus.strip().isdecimal() or int(gpus) < 1:
        raise ValueError(f"the GPUs of a worker are a whole number from 1, not {gpus!r}")
    return compose(load_accelerator(accelerator.strip()), load_model(model.strip()), int(gpus))


def _load_part(name_or_path: str, folder: Path, kind: type[Part]) -> Part:
    path = _locate(name_or_path, folder)
    with explained(kind.__name__.lower(), name_or_path, _one_of(built_in_names(folder))):
        return read(path, kind, name=path.stem)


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
    return YamlFile(path, form).read(kind, **defaults)
