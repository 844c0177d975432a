"""A pool's `simulated`: the hardware that stands in for it. The gateway does not read this."""

from typing import Annotated

from msgspec import Meta, Struct

MAX_WORKERS = 4096

Amount = Annotated[float, Meta(gt=0, le=1e6)]
Size = Annotated[int, Meta(ge=1, le=1 << 24)]


class Simulated(Struct, frozen=True, forbid_unknown_fields=True):
    """Each figure is for one worker."""

    profile: str | None = None  # A built-in name, ACCELERATOR:MODEL[:GPUS], or a file.
    workers: Annotated[int, Meta(ge=1, le=MAX_WORKERS)] | None = None  # Else as the pool lists.
    link_gbit_per_s: Amount | None = None  # Usable, each way.
    watts: Amount | None = None
    dollars_per_hour: Amount | None = None
    max_running: Size | None = None
    prefill_budget: Size | None = None  # Prompt tokens in one step.
    samples_with_prefill: bool = True  # As vLLM does. The built-in worker takes one more step.
    topology: dict[str, str] = {}  # For workers that have no labels of their own.
