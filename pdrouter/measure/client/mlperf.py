"""MLCommons LoadGen as the source of send times, for the Offline and Server scenarios."""

import asyncio
import contextlib
import json
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path

from pdrouter.errors import UsageError
from pdrouter.measure.client.endpoint import Client
from pdrouter.measure.client.sender import Options, Outcome, Sender
from pdrouter.workloads.request import Request, Stop, Timing

FEWEST_TOKENS = 2  # LoadGen logs an error for an answer with no gap between tokens.
ISSUED_LATE = re.compile(rb'"sample_seq":(\d+),.*?"issue_start_ns":(\d+)')
VERDICT = re.compile(r"^Result is : (\w+)", re.MULTILINE)


@dataclass(frozen=True)
class LoadGenSettings:
    queries: int  # At least.
    rate: float | None = None  # Poisson arrivals a second. Without it, Offline.
    seconds: float = 0.0  # At least.
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    seed: int = 0


def require() -> None:
    if find_spec("mlperf_loadgen") is None:
        raise UsageError(
            "this scenario needs MLCommons LoadGen. Install the extra "
            "(in a clone: `pip install '.[bench]'`). A sweep and a replay run without it."
        )


async def run(
    client: Client,
    requests: Sequence[Request],
    options: Options,
    plan: LoadGenSettings,
    folder: Path,
    stop: Stop | None = None,
) -> Outcome:
    """A run that `stop` ends has no verdict from LoadGen.

    Each query is the next of `requests`, which start again when they run out. LoadGen's logs
    go into `folder`.
    """
    require()
    try:
        await asyncio.to_thread(folder.mkdir, parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write LoadGen's logs in {folder}: {error.strerror}.") from None
    told = asdict(plan) | {"folder": str(folder)}
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", f"{__name__}_child", json.dumps(told)),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        start_new_session=True,
    )
    bridge = _Bridge(child, client, requests, options, stop)
    bridge.sender.expected = plan.queries if plan.rate is None else None
    try:
        outcome = await bridge.run(counts_waiting=plan.rate is not None)
    finally:
        with contextlib.suppress(ProcessLookupError):
            child.kill()
        await child.wait()
        bridge.answers.close()
    if not bridge.loadgen_ended:
        return outcome
    if child.returncode != 0 or not outcome.timings:
        raise UsageError(f"LoadGen ended with status {child.returncode}. Its logs are in {folder}.")
    with contextlib.suppress(OSError):
        outcome.verdict = _read_logs(folder, outcome.timings)
    if outcome.verdict is None:
        outcome.warnings.append("LoadGen's logs are cut short or missing. Is the disk full?")
    return outcome


class _Bridge:
    def __init__(
        self,
        child: asyncio.subprocess.Process,
        client: Client,
        requests: Sequence[Request],
        options: Options,
        stop: Stop | None,
    ) -> None:
        assert child.stdin is not None
        self.answers = child.stdin
        self.sender = Sender(client, requests, options, self._on_end, self._on_first_token)
        self.loadgen_ended = False
        self._child = child
        self._stop = stop

    async def run(self, counts_waiting: bool) -> Outcome:
        listening = asyncio.create_task(self._listen())
        try:
            return await self.sender.run(counts_waiting)
        finally:
            listening.cancel()

    async def _listen(self) -> None:
        assert self._child.stdout is not None
        try:
            async for line in self._child.stdout:
                query, issued = line.split()
                self.sender.schedule(int(query), float(issued) - self.sender.origin)
            await self._child.wait()
            self.loadgen_ended = True
        finally:
            self.sender.stop()

    def _on_first_token(self, number: int) -> None:
        self._tell(number, 0)

    def _on_end(self, number: int, timing: Timing) -> None:
        # LoadGen has no way to hear of a failure, and would wait for ever.
        if timing.first_token is None:
            self._on_first_token(number)
        self._tell(number, max(FEWEST_TOKENS, timing.output_tokens))
        if self._stop is not None and self._stop(number, timing):
            self.sender.stop()

    def _tell(self, number: int, tokens: int) -> None:
        if not self.answers.is_closing():
            self.answers.write(b"%d %d\n" % (number, tokens))


def _read_logs(folder: Path, timings: Sequence[Timing]) -> str | None:
    """Also moves each timing's `due` from when LoadGen issued it to when it was scheduled."""
    with (folder / "mlperf_log_trace.json").open("rb") as trace:
        for found in filter(None, map(ISSUED_LATE.search, trace)):
            timings[int(found[1])].due -= int(found[2]) / 1e9
    verdict = VERDICT.search((folder / "mlperf_log_summary.txt").read_text())
    return verdict[1] if verdict else None
