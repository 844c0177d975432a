"""Reads the files that `serve --record` wrote, from any processes and replicas, as one trace."""

import gzip
from collections import Counter
from collections.abc import Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from statistics import median
from zlib import error as zlib_error

import msgspec

from pdrouter.errors import UsageError
from pdrouter.workloads.columns import listed
from pdrouter.workloads.lines import GZIP, BadLine, Note, about, reading
from pdrouter.workloads.prefix_tree import Prefix, PrefixTree
from pdrouter.workloads.recorded import FORMAT_VERSION, Recorded
from pdrouter.workloads.request import MAX_REQUESTS
from pdrouter.workloads.tally import Tally
from pdrouter.workloads.trace_file import TraceRow

MARK = b'"pdrouter_trace"'
HEAD_BYTES = 64 * 1024  # A first line that was cut ends well within it.
RETRY_SECONDS = 600.0  # The official clients' time limit.
LINE = msgspec.json.Decoder(Recorded)


class _Versioned(msgspec.Struct):
    pdrouter_trace: int


def is_recording(path: Path) -> bool:
    """A pipe is none, since it cannot be read twice. Nor is a file with a fault to be told."""
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            packed = file.peek().startswith(GZIP)
            head = (gzip.GzipFile(fileobj=file) if packed else file).read1(HEAD_BYTES)
    except (OSError, EOFError, zlib_error):
        return False
    return MARK in head.replace(b"\0", b"")  # In UTF-16 too.


def read_recording(paths: Sequence[Path], model: str | None, note: Note) -> list[TraceRow]:
    """In order of arrival, with times since 1970. Raises UsageError."""
    tree, tally = PrefixTree(), Tally()
    seen: set[int] = set()
    found: list[tuple[Recorded, Prefix | None]] = []
    for path in paths:
        with reading("trace", path, about(path, paths, note), holes=True) as lines:
            for number, text in lines:
                if (digest := hash(text)) in seen:  # A folder may hold two copies of a file.
                    continue
                try:
                    line = _decode(number, text)
                except BadLine as fault:
                    tally.skip(fault, path.name)
                    continue
                seen.add(digest)
                prompt, line.prefixes = tree.add(line.prefixes), []
                found.append((line, prompt))
                if len(found) > MAX_REQUESTS:
                    most = f"{MAX_REQUESTS:,} requests"
                    raise ValueError(f"it brings the trace over {most}. Name fewer files")
    try:
        tally.check(len(found))
    except ValueError as error:
        raise UsageError(f"cannot read the recording: {error}.") from None
    tally.tell(note)
    found.sort(key=lambda each: each[0].time)
    found = _of_model(found, model, note)
    _tell_served([line for line, _ in found], note)
    return sorted(_rows(found, note), key=attrgetter("at"))


def _decode(number: int, text: str) -> Recorded:
    try:
        try:
            line = LINE.decode(text)
        except msgspec.ValidationError:  # Another version may have other fields.
            _check_version(msgspec.json.decode(text, type=_Versioned).pdrouter_trace)
            raise
    except (msgspec.DecodeError, RecursionError):
        raise BadLine(number, "it is not a whole recorded request") from None
    _check_version(line.pdrouter_trace)
    return line


def _check_version(version: int) -> None:
    if version != FORMAT_VERSION:
        raise ValueError(f"it is of format {version}, and this pdrouter reads {FORMAT_VERSION}")


def _of_model(
    found: list[tuple[Recorded, Prefix | None]], model: str | None, note: Note
) -> list[tuple[Recorded, Prefix | None]]:
    models = [name for name, _ in Counter(line.model for line, _ in found).most_common() if name]
    if model is None:
        if len(models) > 1:
            note(f"The recording's models are played as one: {listed(models)}. See --trace-model.")
        return found
    if model not in models:
        raise UsageError(f"the recording has no such model. It has: {listed(models) or 'none'}.")
    return [each for each in found if each[0].model == model]


def _tell_served(lines: Sequence[Recorded], note: Note) -> None:
    """What a replay on the same fleet should come to."""
    if (keys := len({line.key for line in lines})) > 1:
        note(
            f"The recording was made with {keys} keys, and shares no prefix between them. "
            "Give every gateway the same PDROUTER_RECORD_KEY."
        )
    done = [line for line in lines if line.outcome == "ok"]
    ttfts = [line.ttft for line in done if line.ttft is not None]
    tpots = [
        (line.seconds - line.ttft) / (line.output_tokens - 1)
        for line in done
        if line.ttft is not None and line.output_tokens > 1 and line.sequences == 1
    ]
    figures = [
        f"a median {name} of {1000 * median(times):,.1f} ms"
        for name, times in (("TTFT", ttfts), ("TPOT", tpots))
        if times
    ]
    if cached := sum(min(line.cached_tokens, line.input_tokens) for line in done):
        figures.append(f"{cached / sum(line.input_tokens for line in done):.1%} cache hits")
    if figures:
        note(f"When it was recorded, the traffic was served with {', '.join(figures)}.")


def _rows(found: Sequence[tuple[Recorded, Prefix | None]], note: Note) -> Iterator[TraceRow]:
    """A request that got no answer is load too: a fleet that refuses must not look big enough."""
    answers = [line.output_tokens // line.sequences for line, _ in found if line.output_tokens]
    if not answers:
        raise UsageError("the recording has no request that was answered.")
    later: dict[Prefix | None, float] = {}
    retried = guessed = count = 0
    for index, (line, prompt) in zip(range(len(found) - 1, -1, -1), reversed(found), strict=True):
        again, later[prompt] = later.get(prompt), line.time
        answer = line.output_tokens // line.sequences
        if not answer and line.outcome != "ok":
            if prompt and again is not None and again - line.time < RETRY_SECONDS:
                retried += 1
                continue
            answer, guessed = answers[index % len(answers)], guessed + 1
        if (count := count + line.sequences) > MAX_REQUESTS:
            raise UsageError(f"the recording has more than {MAX_REQUESTS:,} sequences.")
        for _ in range(line.sequences):
            yield TraceRow(
                0,
                line.input_tokens or 1,
                answer or 1,
                line.time,
                line.priority,
                line.flex,
                line.streamed,
                line.tenant,
                session=line.session,
                cached_tokens=line.cached_tokens or None,
                prefix=prompt,
            )
    if guessed or retried:
        note(
            f"Recorded requests that got no answer: {guessed + retried:,}. Of those, {retried:,} "
            "were sent again, and count once. The rest get the lengths of other answers."
        )
