"""`serve --record`."""

import json
import os
import resource
import shlex
import stat

import httpx
import psutil
import pytest

from pdrouter.cli.fleet_flags import settings_from
from pdrouter.cli.main import build_parser
from pdrouter.config.recording import prepare
from pdrouter.config.settings import PairProbe, Recording, Replicas, Settings, Tls
from pdrouter.errors import UsageError
from pdrouter.gateway.protocol.request import Api, parse, read_envelope
from pdrouter.gateway.telemetry import trace_files
from pdrouter.gateway.telemetry.trace_files import TraceFiles, new_name
from pdrouter.workloads.traces import read_traces
from tests.support.processes import Server, wait_until
from tests.support.rig import CHAT, chat, pool
from tests.workloads.test_recording import shared

KEY = "sixteen-or-more-characters"
SYSTEM = {"role": "system", "content": "Herons wade. " * 200}


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.delenv("PDROUTER_RECORD_KEY", raising=False)
    return tmp_path / "state"


def stored(folder):
    return b"".join(file.read_bytes() for file in sorted(folder.iterdir()))


def lines_in(folder):
    lines = stored(folder).split(b"\n")[:-1]
    return sorted(map(json.loads, lines), key=lambda line: line["time"])


def asking(*texts, **fields):
    return chat(messages=[SYSTEM, *({"role": "user", "content": text} for text in texts)], **fields)


def test_gateways_with_one_key_record_one_trace_with_nothing_that_a_client_wrote(rig, tmp_path):
    engine, folder = rig.engine(), tmp_path / "recording"
    first, second, stranger = (
        rig.gateway(
            pool("both", engine),
            record=Recording(str(folder), key),
            api_keys=["herons"],
            pair_probe=PairProbe.OFF,
        )
        for key in (KEY, KEY, KEY.upper())
    )
    for front in (first, second, stranger):
        front.http.headers.update({"x-api-key": "herons", "x-session-id": "herons"})
    body = asking("Herons?", cache_salt="herons")
    usage = first.post(body).json()["usage"]
    assert first.post(body | {"model": "herons"}).status_code == 404
    first.events(asking("Herons?", "More herons. " * 50, cache_salt="herons", priority=3))
    second.events(body | {"service_tier": "flex"})
    stranger.post({name: value for name, value in body.items() if name != "model"})
    wait_until(lambda: len(lines_in(folder)) == 4)
    lines, requests = lines_in(folder), read_traces([folder])

    assert b"heron" not in stored(folder).lower()
    plain = parse(Api.CHAT, read_envelope({}, False), json.dumps(body).encode(), 9).prefix_hashes
    assert len(lines[0]["prefixes"]) == len(plain)
    assert not any(f"{digest:016x}".encode() in stored(folder) for digest, _ in plain)
    assert lines[1]["prefixes"][0] == lines[0]["prefixes"][-1]  # The rest are not written again.
    assert {(line["model"], line["tenant"]) for line in lines} == {("m", "default")}
    assert requests[0].input_tokens == usage["prompt_tokens"]
    assert [request.output_tokens for request in requests] == [8] * 4
    assert [(r.streamed, r.priority, r.flex) for r in requests[:3]] == [
        (False, 0, False),
        (True, 3, False),
        (True, 0, True),
    ]
    whole = len(requests[0].whole_blocks) * requests[0].block_tokens
    assert [min(whole, shared(r, requests[0])) for r in requests[1:]] == [whole, whole, 0]
    assert [r.session == requests[0].session for r in requests[1:]] == [True, True, False]
    assert whole


@pytest.mark.usefixtures("_no_bytecode")
def test_each_process_records_and_a_full_disk_stops_only_that(rig, tmp_path):
    folder = tmp_path / "recording"
    sent = []
    flags = "--worker", rig.engine().url, "--record", folder, "--processes", 2
    with Server("serve", *flags, ready_path="/ready") as server:

        def post():
            sent.append(None)
            assert httpx.post(server.url + CHAT, json=asking("?"), timeout=60).status_code == 200

        def count(result):
            return server.metric("pdrouter_recorded_requests_total", result=result)

        def limit_files(size):
            for child in psutil.Process(server.process.pid).children():
                child.rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

        wait_until(lambda: post() or len(list(folder.iterdir())) == 2, 120)
        limit_files(max(file.stat().st_size for file in folder.iterdir()) + 1)
        wait_until(lambda: post() or count("dropped"), 120)
        limit_files(resource.RLIM_INFINITY)
        post()
        written = wait_until(
            lambda: (n := count("written")) + count("dropped") == len(sent) and n, 120
        )
        post()  # Stopping writes it.
    lines = lines_in(folder)
    assert len(lines) == written + 1
    assert len({line["prefixes"][-1][0] for line in lines}) == 1


def test_the_oldest_files_make_room_and_other_files_stay(tmp_path):
    (other := tmp_path / "mine.jsonl").write_bytes(bytes(5000))
    files, names = TraceFiles(tmp_path, 1000), [new_name() for _ in range(9)]
    for age, name in enumerate(names):
        files.append(name, bytearray(b"x" * 299 + b"\n"))
        wait_until(lambda: files.written > age)  # noqa: B023
        os.utime(tmp_path / name, (age, age))
    files.close(60)
    assert {file.name for file in tmp_path.iterdir()} == {other.name, *names[-3:]}


def test_a_file_that_was_moved_away_never_comes_back_under_its_name(tmp_path):
    folder, name = tmp_path / "recording", new_name()
    files = TraceFiles(folder, 1000)
    for count in range(3):
        files.append(name, bytearray(b"%d\n" % count))
        wait_until(lambda: files.written > count)  # noqa: B023
        (file,) = folder.iterdir()
        file.replace(tmp_path / file.name)
        folder.rmdir()
    files.close(60)
    assert (sorted(stored(tmp_path).split()), files.gaps) == ([b"0", b"1", b"2"], 2)


def test_a_disk_that_hangs_holds_up_nobody_and_takes_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(trace_files, "MAX_UNWRITTEN_BYTES", 25)
    os.mkfifo(tmp_path / "hangs")  # Opening it blocks, until it has a reader.
    files = TraceFiles(tmp_path, 1000)
    for name in ("hangs", *["next"] * 9):
        files.append(name, bytearray(b"123456789\n"))
    files.close(0)
    assert (files.written, files.dropped) == (0, 7)
    (tmp_path / "hangs").read_bytes()
    wait_until(lambda: files.written + files.dropped == 10)
    assert (tmp_path / "next").read_bytes() == b"123456789\n" * 2


def test_the_key_outlasts_a_restart_and_is_the_replicas_own_if_there_are_any(tmp_path, state):
    def key(given=None, **more):
        return prepare(Settings(record=Recording(str(tmp_path / "recording"), given), **more))[1]

    (link := tmp_path / "link.key").write_text("private")
    replicas = Replicas(Tls("link.crt", str(link)))
    keys = key(), key(replicas=replicas), key(KEY)
    assert len(set(keys)) == 3
    assert key() == keys[0]
    (own,) = (state / "pdrouter").iterdir()
    assert stat.S_IMODE(own.stat().st_mode) == 0o600
    assert not list((tmp_path / "recording").iterdir())
    own.unlink()  # As on another machine.
    assert (key(replicas=replicas), key(KEY, replicas=replicas)) == keys[1:]
    assert key() != keys[0]


@pytest.mark.parametrize(
    ("folder", "variables", "cause"),
    [
        ("file", {}, "cannot record in .*file: it is not a folder"),
        ("file/below", {}, "cannot record in .*: Not a directory"),
        ("state/pdrouter", {}, "would hold the recording's own key"),
        ("new", {"PDROUTER_RECORD_KEY": "short"}, "needs 16 characters"),
        ("new", {"PDROUTER_RECORD_KEY": ""}, "not empty"),
        ("new", {"XDG_STATE_HOME": "file"}, "Give one in PDROUTER_RECORD_KEY"),
    ],
)
def test_a_recording_that_cannot_work_is_refused(tmp_path, monkeypatch, folder, variables, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    words = shlex.split(f"serve --worker 127.0.0.1:1 --record {folder}")
    with pytest.raises(UsageError, match=cause):
        prepare(settings_from(build_parser("serve").parse_args(words)))
