"""What a step asks of the hardware, and the record of whose time it was."""

import time
from collections.abc import Iterable
from pathlib import Path

import msgspec

from pdrouter.errors import UsageError
from pdrouter.hardware.profile import Profile, StepLoad
from pdrouter.worker.engine.scheduler import Chunk

LOG_VERSION = 1


def step_load(chunks: Iterable[Chunk]) -> StepLoad:
    prefill = decode = context = pairs = 0
    for chunk in chunks:
        size = chunk.end - chunk.start
        if chunk.samples:
            decode += 1
        else:
            prefill += size
        context += chunk.end
        pairs += size * (chunk.start + chunk.end + 1) // 2
    return StepLoad(prefill, decode, context, pairs)


def shares(profile: Profile, chunks: list[Chunk]) -> dict[str, float]:
    """A step's seconds by request. Each has what it adds to the step, and as much of the rest."""
    by_request: dict[str, list[Chunk]] = {}
    for chunk in chunks:
        by_request.setdefault(chunk.sequence.request_id, []).append(chunk)
    whole = step_load(chunks)
    seconds = profile.step_seconds(whole)
    added = {
        request: seconds - profile.step_seconds(_without(whole, step_load(own)))
        for request, own in by_request.items()
    }
    # Where a step's time jumps, as past a captured graph's size, the parts exceed the whole.
    if (total := sum(added.values())) > seconds:
        return {request: own * seconds / total for request, own in added.items()}
    return {request: own + (seconds - total) / len(added) for request, own in added.items()}


def _without(whole: StepLoad, part: StepLoad) -> StepLoad:
    return StepLoad(
        whole.prefill_tokens - part.prefill_tokens,
        whole.decode_tokens - part.decode_tokens,
        whole.context_tokens - part.context_tokens,
        whole.attention_pairs - part.attention_pairs,
    )


class StepLog:
    """Appends a line as each step starts."""

    def __init__(self, path: str, profile: Profile) -> None:
        self._profile = profile
        try:
            self._file = Path(path).open("ab", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise UsageError(f"cannot write --step-log {path!r}: {error.strerror}.") from None

    def add(self, chunks: list[Chunk]) -> None:
        seconds = shares(self._profile, chunks)
        line = {"version": LOG_VERSION, "time": time.time(), "seconds": seconds}
        self._file.write(msgspec.json.encode(line) + b"\n")

    def close(self) -> None:
        self._file.close()
