import contextlib
import gzip
import json
import tracemalloc
from datetime import datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdrouter.errors import UsageError
from pdrouter.workloads import lines, records, tally, trace_file, traces
from pdrouter.workloads.request import Request

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
ROWS = "2023-11-16 18:17:03.2500000,4808,10\n2023-11-16 18:17:04.7500000,34,1200\n"
AZURE = HEADER + ROWS
MOONCAKE = (
    '{"timestamp": 0, "input_length": 600, "output_length": 5, "hash_ids": [0, 1]}\n'
    '{"timestamp": 1500, "input_length": 20, "output_length": 7, "hash_ids": [2]}\n'
)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("traces") / "trace"

    def read(content, **options):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return traces.read_trace(path, **options)

    return read


def flipped(lines):
    return "".join(reversed(lines.splitlines(keepends=True)))


def at_times(*times):
    return HEADER + "".join(f'"{time}",1,1\n' for time in times)


SAVED_AS = {
    "clean": lambda text: text,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank-rows": lambda text: "\n" + text.replace("\n", "\n \n"),
    "title": lambda text: f"Requests, week 46\n\n{text}",
    "code-fence": lambda text: f"```\n{text}```\n",
    "comments": lambda text: f"# from the gateway\n{text}# end, at last\n",
    "upper-case": str.upper,
    "lower-case": str.lower,
}
AZURE_SAVED_AS = SAVED_AS | {
    "semicolons-and-decimal-commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces": lambda text: text.replace(",", " , ").replace("Tokens", " Tokens"),
    "empty-cells": lambda text: text.replace("\n", ",,\n,,,,\n"),
    "quoted": lambda text: '"' + text.strip().replace(",", '","').replace("\n", '"\n"') + '"',
    "thousands": lambda text: text.replace("4808", '"4,808"').replace("1200", "1 200"),
    "exponent": lambda text: text.replace("4808", "4.808E+03"),
    "whole-floats": lambda text: text.replace("4808", "4808.0"),
    "out-of-order": lambda _: HEADER + flipped(ROWS),
    "joined": lambda _: "".join(HEADER + row for row in ROWS.splitlines(keepends=True)),
}
MOONCAKE_SAVED_AS = SAVED_AS | {
    "out-of-order": flipped,
    "ids-as-text": lambda text: text.replace("[0, 1]", '["0", 1.0]'),
    "array": lambda text: json.dumps([*map(json.loads, text.splitlines())], indent=2),
    "numbers-as-text": lambda text: text.replace("600", '"600"').replace("1500", '"1500"'),
    "csv": lambda _: (
        'timestamp,input_length,output_length,hash_ids\n0,600,5,"[0, 1]"\n1500,20,7,[2]'
    ),
}


@pytest.mark.parametrize("form", AZURE_SAVED_AS)
def test_an_azure_trace_reads_the_same_however_it_was_saved(read, form):
    assert read(AZURE_SAVED_AS[form](AZURE)) == [Request(0, 4808, 10), Request(1.5, 34, 1200)]


@pytest.mark.parametrize("form", MOONCAKE_SAVED_AS)
def test_a_mooncake_trace_reads_the_same_however_it_was_saved(read, form):
    want = [Request(0, 600, 5, (0, 1)), Request(1.5, 20, 7, (2,))]
    assert read(MOONCAKE_SAVED_AS[form](MOONCAKE)) == want


@pytest.mark.parametrize(
    ("first", "second", "gap"),
    [
        ("2023-11-16T18:00:00Z", "2023-11-16T19:00:01+01:00", 1),
        ("11/16/2023 11:59:59 AM", "11/16/2023 12:00:01 PM", 2),
        ("16.11.2023 18:00:00,25", "16.11.2023 18:00:01", 0.75),
        ("01/02/2024 23:59:59", "02/02/2024 00:00:01", 2),
        ("01/02/2024 23:59:59", "01/03/2024 00:00:01", 2),
        ("Thu, 16 Nov 2023 18:00:00 GMT", "Thu, 16 Nov 2023 13:30:01 -0430", 1),
        ("18:00:00.5", "18:00:02", 1.5),
        ("16 Nov 2023 18:00:00 GMT", "16 Nov 2023 19:00:01 GMT+01:00", 1),
        ("16 Nov 2023 18:00:00 UTC", "16 Nov 2023 13:00:01 utc-5", 1),
        ("2016-12-31 23:59:59", "2016-12-31 23:59:60.5", 1.5),
        ("2024/01/02 23:59:59", "2024/01/03 00:00:01", 2),
        ("12/02/2024 23:59:59", "13/02/2024 00:00:01", 2),
        ("11/16/2023 11:59:59 a.m.", "11/16/2023 12:00:01 p.m.", 2),
        ("20231116T180000", "20231116T180002", 2),
        ("0,5", "2", 1.5),
        ("0", "1,200", 1200),
        ("1,200", "1,200,000", 1_198_800),
        ("0,5", "1,200", 0.7),
        ("0.5", "1,200", 1199.5),
        ("1.200", "1.200.000", 1_198_800),
        ("1.200", "1.200,5", 0.5),
        ("1.200", "1.450", 0.25),
        ("0", "1 200", 1200),
        ("1700000000", "1700000002", 2),
        ("1,700,000,000", "1,700,000,002", 2),
        ("1700000000000", "1700000002500", 2.5),
        ("45246.5", "45246.75", 6 * 3600),
    ],
)
def test_spellings_of_time(read, first, second, gap):
    assert [request.at for request in read(at_times(first, second))] == [0, gap]


@settings(max_examples=60)
@given(
    st.datetimes(datetime(2001, 1, 1), datetime(2060, 1, 1)),
    st.lists(st.integers(0, 3_600_000), max_size=4),
    st.sampled_from(["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%m/%d/%y", "%d-%b-%y", "%B %d, %Y"]),
    st.sampled_from(["%H:%M:%S.%f", "%I:%M:%S,%f %p"]),
)
def test_gaps_survive_any_spelling_of_the_date(read, start, gaps_ms, date, clock):
    gaps_ms = [0, *gaps_ms]
    times = [f"{start + timedelta(milliseconds=ms):{date} {clock}}" for ms in gaps_ms]
    got = [request.at * 1000 for request in read(at_times(*times))]
    assert got == pytest.approx(sorted(gaps_ms), abs=0.01)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "it is empty"),
        (HEADER, "no requests"),
        (ROWS, "a header with TIMESTAMP"),
        (AZURE.replace(",34,", ",many,"), "line 3: the input length 'many'"),
        (AZURE.replace(",34,", ",-34,"), "line 3: the input length '-34'"),
        (AZURE.replace(",1200", ""), "line 3: the output length is missing"),
        (AZURE.replace("4808", "4,808"), "line 2: it has 4 values"),
        (AZURE.replace("4808", '"4808'), "line 2: its quotes"),
        (at_times("17:03.9"), "line 2: the time '17:03.9' has lost its date"),
        (at_times("2023-11-16"), "line 2: the time '2023-11-16' is not a date and time"),
        (at_times("16 Nov 2023"), "line 2: the time '16 Nov 2023' is not a date and time"),
        (at_times("Dec 31 23:59:59"), "line 2: the time 'Dec 31 23:59:59' is not a date and time"),
        (at_times("16 Nov 2023 18:00:00 EST"), "line 2: the time '16 Nov 2023 18:00:00 EST' is"),
        (
            at_times("13/02/2024 10:00", "02/14/2024 10:00"),
            "does not have its day and month as the",
        ),
        (at_times("0.5", "1,5"), "line 3: the time '1,5' is not a number like the others"),
        (at_times("1", "1e999"), "line 3: the time '1e999'"),
        (at_times("1", "#DIV/0!"), "line 3: the time '#DIV/0!'"),
        (at_times("1", "nan"), "line 3: the time 'nan'"),
        (at_times("2023-01-01 00:00", "2032-01-01 00:00"), "is over 366 days from the others"),
        (MOONCAKE[:-9], "line 2: each line must be one whole JSON object"),
        (MOONCAKE.replace("[2]", "[2, 3, 4]"), "line 2: it has 3 hash_ids for 20 tokens"),
        (MOONCAKE.replace("[2]", "[2.5]"), "line 2: hash_ids"),
        (MOONCAKE.replace("600", "true"), "line 1: the input length True"),
        (MOONCAKE + ('{"a":' + "[" * 100_000 + "\n") * 2, "line 3"),
        (gzip.compress(gzip.compress(AZURE.encode(), mtime=0), mtime=0), "it is compressed twice"),
        (AZURE.encode() + b"caf\xe9\n", "line 4: it is not UTF-8"),
        (b"PK\x03\x04", "it is a spreadsheet"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_fault_is_named(read, content, cause):
    with pytest.raises(UsageError) as error:
        read(content)
    assert cause in str(error.value)


@pytest.mark.parametrize(
    ("times", "told"),
    [
        (("2023-11-16 18:00:00", "2023-11-16 18:00:01"), ""),
        (("01/02/2024 10:00", "01/02/2024 11:00"), ""),
        (("12/02/2024 10:00", "13/02/2024 11:00"), ""),
        (("01/02/2024 23:59", "02/02/2024 00:01"), "read day first"),
        (("23:59:59", "00:00:01"), "those of one day"),
        (("0", "1,200"), "1,200 is read as 1200"),
        (("45246.5", "45246.75"), "read in days"),
        (("1700000000000", "1700000002500"), "read in ms since 1970, and so span 2.5 s"),
    ],
)
def test_a_guess_is_told(read, times, told):
    notes = []
    read(at_times(*times), note=notes.append)
    assert told in notes[0] if told else not notes


@pytest.mark.parametrize("mark", ",.")
def test_the_order_of_a_column_tells_thousands_from_decimals(read, mark):
    assert [r.at for r in read(at_times("0", "500", f"1{mark}200"))] == [0, 500, 1200]
    assert [r.at for r in read(at_times("0", f"1{mark}125", "2"))] == [0, 1.125, 2]


def test_a_stated_unit_outranks_a_numbers_size(read):
    assert read(at_times("40000", "40001"), time_unit="s")[1].at == 1


@pytest.mark.parametrize(
    ("module", "limit", "most", "content", "cause"),
    [
        (lines, "MAX_BYTES", 9, AZURE, "larger than 9 bytes"),
        (tally, "MAX_REQUESTS", 1, AZURE, "more than 1 requests"),
        (lines, "MAX_REQUESTS", 1, AZURE + "\n" * 300, "more than 1 lines"),
        (trace_file, "MAX_HASH_IDS", 2, MOONCAKE, "more than 2 hash_ids"),
        (lines, "MAX_RECORD_CHARACTERS", 99, AZURE + '"' + "a\n" * 99, "line 4: its row"),
        (
            lines,
            "MAX_RECORD_CHARACTERS",
            99,
            "[\n" + "{},\n" * 99,
            "the JSON array or object has more",
        ),
        (records, "MAX_VALUES", 9, AZURE + "," * 10, "line 4: more than 9 values"),
        (records, "MAX_VALUES", 9, MOONCAKE + '{"a":' + "[" * 9, "line 3: more than 9 values"),
        (records, "MAX_VALUES", 9, "[" + '{"a":1},' * 9, "line 1: more than 9 values"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_size_limits(read, monkeypatch, module, limit, most, content, cause):
    monkeypatch.setattr(module, limit, most)
    with pytest.raises(UsageError, match=cause):
        read(content)


def test_too_many_rows_are_refused_before_any_is_parsed(read, monkeypatch):
    monkeypatch.delattr(trace_file, "_Reader")
    with pytest.raises(UsageError, match="2,000,000 lines"):
        read(HEADER + "1,1,1\n" * 2_100_000)


def test_a_huge_line_is_refused_before_it_is_all_read(read):
    content = HEADER.encode() + b"7" * (100 << 20)
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match="line 2: it has more than"):
            read(content)
        assert tracemalloc.get_traced_memory()[1] < 128 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("form", AZURE_SAVED_AS)
def test_it_does_not_matter_where_reads_are_cut(read, monkeypatch, form):
    monkeypatch.setattr(lines, "READ_BYTES", 5)
    assert read(AZURE_SAVED_AS[form](AZURE)) == [Request(0, 4808, 10), Request(1.5, 34, 1200)]


@settings(max_examples=200)
@given(
    st.sampled_from([AZURE, MOONCAKE]),
    st.integers(0, 160),
    st.text('09.,:;"[]{}-e\n\0é', max_size=4),
)
def test_a_damaged_trace_is_refused_or_well_formed(read, text, place, junk):
    with contextlib.suppress(UsageError):
        requests = read(text[:place] + junk + text[place + 1 :])
        assert requests[0].at == 0
        assert all(r.input_tokens > 0 and r.output_tokens > 0 for r in requests)
