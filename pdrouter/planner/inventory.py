"""The hardware that there is to arrange."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from kvtransfer.format import KvDtype
from pdrouter.config.workers import normal_url
from pdrouter.errors import UsageError
from pdrouter.hardware import files
from pdrouter.hardware.capacity import WindowKv
from pdrouter.hardware.constants import DEFAULT_ENGINE
from pdrouter.hardware.parts import Accelerator, Count, Model, Quantity
from pdrouter.hardware.profile import Profile
from pdrouter.net import authority

MAX_KINDS = 6
MAX_GPUS = 4096  # Of one kind.
MIN_PRICE, MAX_PRICE = 1e-4, 1e5
WIDTHS = (1, 2, 4, 8, 16)
DEFAULT_LINK_GBIT_PER_S = 400.0
DEFAULT_PER_HOST = 8
CPU_VENDOR = "intel"
NAME_CHARACTERS = 24  # With a role after it, a pool's name fits the chart's 32.


class Entry(Struct, frozen=True, forbid_unknown_fields=True):
    """So many GPUs of an accelerator, or so many workers of a profile."""

    count: Annotated[int, Meta(ge=1, le=MAX_GPUS)]
    accelerator: str | None = None
    profile: str | None = None
    link_gbit_per_s: Quantity | None = None  # Of each GPU.
    per_host: Annotated[int, Meta(ge=1, le=256)] | None = None
    hosts: list[str] = []
    dollars_per_hour: Annotated[float, Meta(ge=MIN_PRICE, le=MAX_PRICE)] | None = None  # Of each.

    def __post_init__(self) -> None:
        if (self.accelerator is None) == (self.profile is None):
            raise ValueError("give either `accelerator` or `profile`")


class _File(Struct, forbid_unknown_fields=True):
    version: Count
    hardware: list[Entry]


@dataclass(frozen=True, eq=False)
class AcceleratorGroup:
    """All the GPUs of one kind."""

    name: str
    gpus: int
    profiles: Mapping[int, Profile]  # By the GPUs of a worker.
    references: Mapping[int, str]  # What `load_profile` takes for each.
    link_gbit_per_s: float = DEFAULT_LINK_GBIT_PER_S
    per_host: int = DEFAULT_PER_HOST
    hosts: Sequence[str] = ()
    # With the experts spread over a worker's GPUs, each of which is a rank of attention.
    expert_profiles: Mapping[int, Profile] = field(default_factory=dict)
    dollars_per_hour: float = 0.0  # Of each GPU, if it is known.
    converts: bool = False  # Whether its engines hand KV over with KvTransferConnector.

    @property
    def sample(self) -> Profile:
        return next(iter(self.profiles.values()))

    @property
    def chip(self) -> str:
        """The accelerator's name, which kinds of workers can share."""
        return _pool_name(self.sample.accelerator.name) if self.sample.accelerator else self.name

    @property
    def vendor(self) -> str:
        return self.sample.accelerator.vendor if self.sample.accelerator else ""

    @property
    def kv_dtype(self) -> KvDtype | None:
        """None where the profile does not tell."""
        chip, model = self.sample.accelerator, self.sample.model
        if chip is None or model is None:
            return None
        in_fp8 = model.bytes_per_kv_value == 1
        return KvDtype(f"fp8_{chip.fp8_encoding}") if in_fp8 else KvDtype.BFLOAT16

    @property
    def fp8_encoding(self) -> str | None:
        """Of its KV: fn or fnuz."""
        return (self.kv_dtype or "").partition("fp8_e4m3")[2] or None

    @property
    def longest_held(self) -> int:
        return max(map(longest_held, self.profiles.values()))

    def holding(self, tokens: int) -> "AcceleratorGroup":
        """Without the widths that have no room for a request of so many tokens."""
        plain, spread = (
            {width: it for width, it in profiles.items() if longest_held(it) >= tokens}
            for profiles in (self.profiles, self.expert_profiles)
        )
        return replace(self, profiles=plain, expert_profiles=spread)


def longest_held(profile: Profile) -> int:
    """The tokens of one request, which lies on one rank."""
    room = WindowKv.of(profile).longest(profile.kv_tokens // profile.data_parallel)
    return min(profile.context_tokens, room)


def read_entries(path: Path) -> list[Entry]:
    with files.explained("inventory", str(path), "use --gpus", "planner"):
        entries = files.read(path, _File).hardware
    return [
        msgspec.structs.replace(
            entry,
            accelerator=entry.accelerator and files.beside(path, entry.accelerator),
            profile=entry.profile and files.beside(path, entry.profile),
        )
        for entry in entries
    ]


def resolve_inventory(
    entries: Sequence[Entry], model: str | None, engine: str = DEFAULT_ENGINE
) -> tuple[list[AcceleratorGroup], list[str]]:
    """The kinds that can run the model, and why the others cannot."""
    if not 1 <= len(entries) <= MAX_KINDS:
        raise UsageError(
            f"an inventory has 1 to {MAX_KINDS} kinds of hardware, not {len(entries)}. "
            "Give --gpus, --workers or --inventory."
        )
    inventory: list[AcceleratorGroup] = []
    left_out = []
    for entry in entries:
        try:
            hardware = (
                _of_gpus(entry, model, engine)
                if entry.profile is None
                else _of_workers(entry, model, engine)
            )
        except _DoesNotFit as error:
            left_out.append(str(error))
            continue
        if any(hardware.name == other.name for other in inventory):
            raise UsageError(f"the inventory has {hardware.name} twice. Add up the counts.")
        _check_hosts(hardware, inventory)
        inventory.append(hardware)
    if not inventory:
        raise UsageError(" ".join(left_out))
    if len(models := {s.sample.model.name for s in inventory if s.sample.model}) > 1:
        raise UsageError(f"the inventory mixes models: {', '.join(sorted(models))}.")
    return inventory, left_out


class _DoesNotFit(UsageError):
    pass


def _of_gpus(entry: Entry, model_name: str | None, engine: str) -> AcceleratorGroup:
    assert entry.accelerator is not None
    if model_name is None:
        known = ", ".join(files.built_in_names(files.MODELS))
        raise UsageError(f"give --model: a config.json, a folder, a hub name, or one of {known}.")
    chip, model = files.load_accelerator(entry.accelerator), files.load_model(model_name)
    group = of_accelerator(entry, chip, model, engine)
    parts = f"{_anchored(entry.accelerator)}:{_anchored(model_name)}"
    return replace(group, references={width: f"{parts}:{width}" for width in group.profiles})


def of_accelerator(entry: Entry, chip: Accelerator, model: Model, engine: str) -> AcceleratorGroup:
    """At each width that holds the model, with no references."""
    per_host = entry.per_host or chip.per_host
    profiles = _at_each_width(chip, model, entry.count, per_host, engine)
    spread = {}
    for width in profiles.keys() - {1} if model.experts else ():
        with suppress(ValueError):  # Each rank holds a copy of all but the experts.
            spread[width] = files.compose(
                chip, model, width, engine, expert_parallel=True, data_parallel=width
            )
    return AcceleratorGroup(
        _pool_name(chip.name),
        entry.count,
        profiles,
        {},
        entry.link_gbit_per_s or chip.network_gbit_per_s,
        per_host,
        entry.hosts,
        spread,
        entry.dollars_per_hour or 0.0,
    )


def _at_each_width(
    chip: Accelerator, model: Model, gpus: int, per_host: int, engine: str
) -> dict[int, Profile]:
    profiles, reason = {}, ""
    for width in WIDTHS:
        if width <= min(gpus, chip.per_node) and per_host % width == 0:
            try:
                profiles[width] = files.compose(chip, model, width, engine)
            except ValueError as error:
                reason = str(error).split(". ")[0]
    if not profiles:
        raise _DoesNotFit(f"{model.name} does not fit on one host of {chip.name}: {reason}.")
    return profiles


def _of_workers(entry: Entry, model_name: str | None, engine: str) -> AcceleratorGroup:
    assert entry.profile is not None
    profile = files.load_profile(entry.profile, engine)
    if model_name and profile.model and profile.model.name != files.load_model(model_name).name:
        raise UsageError(
            f"the profile {entry.profile!r} is of {profile.model.name}, not of {model_name}. "
            "Leave out --model, or give ACCELERATOR:MODEL:GPUS as the profile."
        )
    chip, width = profile.accelerator, profile.gpus
    if profile.timer().seconds(0, 1, 1, 1) <= 0:
        raise UsageError(
            f"the profile {entry.profile!r} takes no time, so it has no limit to find."
        )
    per_host = entry.per_host or max(width, chip.per_host if chip else DEFAULT_PER_HOST)
    if per_host % width:
        raise UsageError(f"workers of {width} GPUs do not fill a host of {per_host}. Set per_host.")
    parts = files.name_parts(entry.profile)
    return AcceleratorGroup(
        _pool_name(profile.name),
        entry.count * width,
        {width: profile},
        {width: ":".join([*map(_anchored, parts[:2]), *parts[2:]])},
        entry.link_gbit_per_s or (chip.network_gbit_per_s if chip else DEFAULT_LINK_GBIT_PER_S),
        per_host,
        entry.hosts,
        dollars_per_hour=(entry.dollars_per_hour or 0.0) / width,
    )


def _anchored(name_or_path: str) -> str:
    """So that the fleet file can lie in any folder."""
    if name_or_path.lower() in files.built_in_names(files.MODELS):
        return name_or_path  # Even beside a checkpoint of that name.
    # A link is not followed: in Hugging Face's cache, it leads to a file with no name.
    found = files.beside(Path.cwd() / "fleet.yaml", name_or_path)
    return os.path.normpath(found) if found != name_or_path else found


def _pool_name(name: str) -> str:
    """It also stands for a host's name. A long one keeps its end, where a profile has its width."""
    plain, half = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-"), NAME_CHARACTERS // 2
    return plain[:half] + plain[half:][-half:] or "pool"


def _check_hosts(hardware: AcceleratorGroup, others: Sequence[AcceleratorGroup]) -> None:
    needed = -(-hardware.gpus // hardware.per_host)
    if hardware.hosts and len(hardware.hosts) != needed:
        raise UsageError(
            f"{hardware.gpus} of {hardware.name} at {hardware.per_host} a host need {needed} "
            f"hosts, but {len(hardware.hosts)} are listed. Correct `hosts` or `per_host`."
        )
    taken = {host for other in others for host in other.hosts}
    for host in hardware.hosts:
        if not _is_host(host):
            raise UsageError(f"{host!r} in the inventory is not a host's name or address.")
        if host in taken:
            raise UsageError(f"the inventory lists the host {host} twice.")
        taken.add(host)


def _is_host(text: str) -> bool:
    url = f"http://{authority(text, 1)}"
    try:
        return normal_url(url) == url
    except ValueError:
        return False
