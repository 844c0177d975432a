import gzip
import json

import pytest

from pdrouter.batch import input_file, output_file
from pdrouter.errors import UsageError
from tests.batch.support import jsonl, request

ROWS = [request(number, user="é\u2028鷺") for number in range(3)]
TEXT = jsonl(ROWS)
GOOD = output_file.Result({"status_code": 200, "request_id": "r", "body": {"text": "é\n"}})
BAD = output_file.Result({"status_code": 400, "request_id": "r", "body": {}})


def read(tmp_path, data):
    (path := tmp_path / "in.jsonl").write_bytes(data if isinstance(data, bytes) else data.encode())
    return input_file.read(path)


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        gzip.compress(TEXT.encode(), mtime=0),
        TEXT.replace("\n", "\r\n\r\n").rstrip(),
        "".join(json.dumps(row, separators=(" , ", " : ")) + "\n" for row in ROWS),
        jsonl(request(n, user="é\u2028鷺", stream=True, stream_options={}) for n in range(3)),
    ],
    ids=["mark", "utf-16", "gzip", "windows", "escaped", "streamed"],
)
def test_however_it_is_saved_the_requests_are_the_same(tmp_path, data):
    requests = read(tmp_path, data).values()
    flex = [row["body"] | {"service_tier": "flex"} for row in ROWS]
    assert [json.loads(each.body) for each in requests] == flex
    assert [each.id for each in requests] == [each.id for each in read(tmp_path, TEXT).values()]


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        (ROWS[1], "line 2 has the custom_id 'q1' too"),
        (request(9) | {"custom_id": 9}, "the custom_id 9 is not a string"),
        (request(9) | {"method": "GET"}, "the method 'GET' is not POST"),
        (request(9) | {"url": "/admin/workers"}, "the url '/admin/workers' is no route"),
        (request(9) | {"url": []}, "the url .* is no route"),
        (request(9) | {"body": "text"}, "the body is not a JSON object"),
        (request(9)["body"], "it has no custom_id"),
        ([request(9)], "each line must be one JSON object"),
        ('{"custom_id": "q9", "meth', "each line must be one whole JSON object"),
        pytest.param("[" * 100_000, "each line must be .*too deep", id="deep"),
    ],
)
def test_a_bad_line_is_named(tmp_path, last, cause):
    with pytest.raises(UsageError, match=f"in.jsonl: line 4: {cause}"):
        read(tmp_path, TEXT + (last if isinstance(last, str) else json.dumps(last)))


def test_a_file_with_lines_missing_is_not_run_in_part(tmp_path):
    for data, cause in ((b"\n", "no requests"), (gzip.compress(TEXT.encode())[:-12], "cut off")):
        with pytest.raises(UsageError, match=cause):
            read(tmp_path, data)


def finish(out, requests, results=(GOOD,) * 3):
    with output_file.opened(out, requests, overwrite=False) as output:
        for each, result in zip(requests.values(), results, strict=False):
            if each.custom_id not in output.answered:
                output.append(each, result)
    return out.read_bytes()


def test_an_output_that_was_cut_at_any_byte_is_completed(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    requests, out = read(tmp_path, TEXT), tmp_path / "out.jsonl"
    whole = finish(out, requests)
    for size in range(len(whole) // 3 * 2):
        for debris in (b"", bytes(40)):
            out.write_bytes(whole[:size] + debris)
            assert finish(out, requests) == whole


def test_failed_lines_make_way_for_new_results_even_if_the_input_has_changed(tmp_path):
    (out := tmp_path / "out.jsonl").symlink_to(real := tmp_path / "real.jsonl")
    real.touch()
    before = finish(out, read(tmp_path, TEXT), (BAD, GOOD, BAD)).splitlines()
    real.chmod(0o600)
    after = finish(out, read(tmp_path, jsonl([request(7), ROWS[1], request(0)]))).splitlines()
    assert after[0] == before[1]
    assert [json.loads(line)["custom_id"] for line in after] == ["q1", "q7", "q0"]
    assert (real.stat().st_mode & 0o777, out.is_symlink()) == (0o600, True)
    assert len([*tmp_path.iterdir()]) == 3


@pytest.mark.parametrize(
    ("rows", "held", "cause"),
    [
        ([ROWS[0], request(1), ROWS[2]], None, "line 2 of .* 'q1', which has changed"),
        (ROWS[:2], None, "line 3 of .* 'q2', which is not in the input"),
        (ROWS, TEXT.encode(), "line 1 of .* is not a batch's output"),
        (ROWS, b"my notes", "line 1 of .* is not a batch's output"),
        (ROWS, b"{\n}\n", "line 1 of .* is not a batch's output"),
    ],
)
def test_what_does_not_fit_the_input_is_left_as_it_is(tmp_path, rows, held, cause):
    out = tmp_path / "out.jsonl"
    out.write_bytes(held := held or finish(out, read(tmp_path, TEXT)))
    requests = read(tmp_path, jsonl(rows))
    with pytest.raises(UsageError, match=cause):
        finish(out, requests)
    assert out.read_bytes() == held
    with output_file.opened(out, requests, overwrite=True) as output:
        assert (output.answered, out.read_bytes()) == (set(), b"")


@pytest.mark.parametrize("first", [GOOD, BAD], ids=["same-file", "rewritten-file"])
def test_a_second_run_is_kept_out(tmp_path, first):
    requests, out = read(tmp_path, TEXT), tmp_path / "out.jsonl"
    finish(out, requests, (first, GOOD))
    with output_file.opened(out, requests, overwrite=False):
        held = out.read_bytes()
        with (
            pytest.raises(UsageError, match="another run is writing"),
            output_file.opened(out, requests, overwrite=True),
        ):
            pass
    assert out.read_bytes() == held != b""
