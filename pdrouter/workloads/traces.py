"""Merges trace files into one workload, with its times, its sessions and its shared prefixes."""

import logging
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from operator import attrgetter
from pathlib import Path

from pdrouter.errors import UsageError
from pdrouter.workloads import reuse
from pdrouter.workloads.columns import TRACE, Columns
from pdrouter.workloads.lines import Note, about
from pdrouter.workloads.recording import is_recording, read_recording
from pdrouter.workloads.request import MAX_PAUSE_SECONDS, MAX_REQUESTS, Request
from pdrouter.workloads.timestamps import DAY, MAX_DAYS
from pdrouter.workloads.trace_file import TraceFile, TraceRow, read_file

SUFFIXES = (".csv", ".tsv", ".json", ".jsonl")  # Of a folder's traces, before any .gz.

log = logging.getLogger(__name__)


def read_trace(path: Path, time_unit: str | None = None, note: Note = log.info) -> list[Request]:
    return read_traces([path], time_unit, note)


def read_traces(
    paths: Sequence[Path],
    time_unit: str | None = None,
    note: Note = log.info,
    named: Mapping[str, str] | None = None,
    model: str | None = None,
) -> list[Request]:
    """The requests in order of arrival, the first at 0. Raises UsageError.

    `named` gives the column of a role, and `model` picks from a recording. `note` is given a
    sentence for each thing that a file left open, and each thing in it that is left out.
    """
    given = [file for path in paths for file in _files_at(path)]
    recorded = dict.fromkeys(filter(is_recording, given))
    paths = [path for path in given if path not in recorded]
    if model is not None and not recorded:
        raise UsageError("--trace-model is for the files of `serve --record`.")
    files = [_recorded(list(recorded), model, note)] if recorded else []
    for number, path in enumerate(paths):
        files.append(read_file(path, number, time_unit, named or {}, about(path, paths, note)))
        if sum(len(file.rows) for file in files) > MAX_REQUESTS:
            raise UsageError(f"the traces have more than {MAX_REQUESTS:,} requests in all.")
    others = files[bool(recorded) :]
    for role in set(named or ()).intersection(*(file.columns.absent() for file in others)):
        raise UsageError(f"--column names a {role} column that no trace has.")
    rows = _merged(files, note)
    sessions = [] if any(file.start for file in files) else _unplaced_sessions(rows)
    pauses: dict[int, float] = {}
    if sessions:
        pauses = _place(sessions, note)
        rows = [row for session in sessions for row in session]
    rows.sort(key=attrgetter("at"))
    requests = _requests(rows, pauses)
    for path, file in zip(paths, others, strict=True):
        idle = [] if sessions else ["think"]
        if not file.columns.column_of("cached"):
            idle += ["source"] if sessions else ["source", "session", "turn"]
        if ignored := file.columns.ignored(idle):
            about(path, paths, note)(f"Columns of the trace that are ignored: {ignored}.")
    _tell_reuse(rows, requests, note)
    return requests


def _files_at(path: Path) -> list[Path]:
    """A folder's traces, at any depth. A file that a gateway has just opened may be empty."""
    if not path.is_dir():
        return [path]
    files = [
        file
        for file in sorted(path.rglob("*"))
        if file.name.lower().removesuffix(".gz").endswith(SUFFIXES)
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
        and _has_bytes(file)
    ]
    if not files:
        raise UsageError(f"the folder {path} has no trace: no {', '.join(SUFFIXES)} or .gz file.")
    # A report may have been written beside a recording.
    return list(filter(is_recording, files)) or files


def _has_bytes(file: Path) -> bool:
    try:
        return file.is_file() and file.stat().st_size > 0
    except FileNotFoundError:  # A gateway has just deleted it.
        return False


def _recorded(paths: Sequence[Path], model: str | None, note: Note) -> TraceFile:
    rows = read_recording(paths, model, note)
    start = rows[0].at
    for row in rows:
        row.at = round(row.at - start, 6)
    return TraceFile(rows, start, (), Columns(TRACE, {}))


def _merged(files: Sequence[TraceFile], note: Note) -> list[TraceRow]:
    """Files on one clock keep their distance, as a log's parts must. Others begin together."""
    starts: dict[object, float] = {}
    for file in files:
        starts[file.clock] = min(file.start, starts.get(file.clock, file.start))
    for file in files:
        if delay := file.start - starts[file.clock]:
            for row in file.rows:
                row.at = round(row.at + delay, 6)
    rows = [row for file in files for row in file.rows]
    span = max(row.at for row in rows)
    if span > MAX_DAYS * DAY:
        raise UsageError(f"the trace spans over {MAX_DAYS} days. Use a part of it.")
    if len(files) > 1:
        note(f"The {len(files)} traces are merged by time, span {span:,g} s and share no prefix.")
    return rows


def _unplaced_sessions(rows: Sequence[TraceRow]) -> list[list[TraceRow]]:
    """The sessions, if they have think times and each is timed from its own start."""
    if all(row.think is None for row in rows):
        return []
    sessions: dict[object, list[TraceRow]] = {}
    for row in rows:
        if not row.session:
            return []
        sessions.setdefault((row.scope, row.session), []).append(row)
    at_zero = sum(not min(row.at for row in session) for session in sessions.values())
    if at_zero <= max(1, len(sessions) / 2):  # Some may have lost their first rows.
        return []
    return [sorted(each, key=lambda row: (row.turn or 0, row.at)) for each in sessions.values()]


def _place(sessions: Sequence[list[TraceRow]], note: Note) -> dict[int, float]:
    """Gives each row the earliest time at which it can be sent. Returns pauses by a row's `id`."""
    gap, cut = sum(map(len, sessions)) / len(sessions), 0
    pauses: dict[int, float] = {}
    for place, session in enumerate(sessions):
        waits = [b.at - a.at if b.think is None else b.think for a, b in pairwise(session)]
        cut += sum(wait > MAX_PAUSE_SECONDS for wait in waits)
        waits = [min(max(wait, 0.0), MAX_PAUSE_SECONDS) for wait in waits]
        pauses.update(zip(map(id, session[1:]), waits, strict=True))
        for row, at in zip(session, accumulate(waits, initial=place * gap), strict=True):
            row.at = at
    note(
        f"The trace's {len(sessions):,} sessions are each timed from 0, so they start evenly, for "
        "one request a second unless a rate is given. Each request waits for the answer before "
        f"it, and then its think time; {cut:,} of those are cut to {MAX_PAUSE_SECONDS:g} s."
    )
    return pauses


def _requests(rows: Sequence[TraceRow], pauses: Mapping[int, float]) -> list[Request]:
    size, requests = reuse.block_tokens(rows), []
    latest: dict[object, int] = {}
    for index, (blocks, cuts) in enumerate(reuse.blocks_of(rows, size)):
        row = rows[index]
        at, follows = row.at, None
        if pauses:
            at, follows = pauses.get(id(row), at), latest.get((row.scope, row.session))
            latest[row.scope, row.session] = index
        requests.append(
            Request(
                at,
                row.input_tokens,
                row.output_tokens,
                blocks,
                follows,
                row.priority,
                size,
                row.flex,
                row.streamed,
                row.tenant,
                row.session,
                cuts,
            )
        )
    return requests


def _tell_reuse(rows: Sequence[TraceRow], requests: Sequence[Request], note: Note) -> None:
    recorded = sum(row.cached_tokens or 0 for row in rows)
    finest = min((row.block_tokens for row in rows if row.hashes), default=0)
    if not (recorded or finest or any(row.prefix for row in rows)):
        if any(row.session for row in rows):
            note("The trace has sessions but no cached tokens, so no prefix is reused.")
        return
    total, size = sum(row.input_tokens for row in rows), requests[0].block_tokens
    reusable = reuse.reusable_tokens(requests)
    sentence = (
        f"An endless cache would serve {reusable:,} of the trace's {total:,} prompt tokens "
        f"({reusable / total:.0%}), in whole blocks of {size} tokens."
    )
    if recorded:
        sentence += f" The trace records {recorded:,} as cached."
    if 0 < finest < size:
        sentence += f" Its own have {finest}, so a request can lose up to {size - finest}."
    note(sentence)
