import csv
import io
import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from pdrouter.errors import UsageError
from pdrouter.measure.reports import content, page, sheet, text
from pdrouter.measure.results.file import read_result
from pdrouter.measure.results.schema import ArmResult, Basis, Run, Sweep, VsSum
from pdrouter.measure.results.stats import ratio_of, summarize
from pdrouter.output.document import to_json
from tests.measure.reports.results import point, results

KINDS = list(results())
SAMPLES = Path(__file__).with_name("samples")
SWEEP = results()["sweep"]


def write_result(path, result):
    path.write_text(to_json(result))


@pytest.mark.parametrize("kind", KINDS)
def test_each_output_says_how_it_was_got_and_the_json_reads_back(kind, pdrouter):
    result = results()[kind]
    write_result(Path("saved.json"), result)
    assert "emulated" in pdrouter("bench", "report", "saved.json", "--out", "new/dir")
    files = {path.name: path.read_text() for path in Path("new/dir").iterdir()}
    assert sorted(files) == ["report.html", "result.csv", "result.json"]
    assert all("emulated" in text for text in files.values())
    assert read_result(Path("new/dir")) == result


@pytest.mark.parametrize(
    ("kind", "finding"),
    [
        ("run", "The highest valid rate found is 3.00 requests/s."),
        ("sweep", "1 of 74 requests failed."),
        ("vs-sum", "Their 95% interval alone is 103.3% to 106.7%"),
        ("simulation", "a goodput of 3.00 requests/s"),
    ],
)
def test_files_of_format_1_stay_readable(kind, finding, pdrouter):
    assert finding in pdrouter("bench", "report", SAMPLES / f"{kind}.json")


@pytest.mark.parametrize("kind", KINDS)
def test_files_of_format_1_open_whole_even_after_a_later_format(kind):
    def known(value):
        if isinstance(value, dict):
            return {key: known(item) for key, item in value.items() if item not in (None, [])}
        return list(map(known, value)) if isinstance(value, list) else value

    path = SAMPLES / f"{kind}.json"
    assert known(json.loads(to_json(read_result(path)))) == known(json.loads(path.read_text()))


def test_the_json_of_a_sweep_has_its_fixed_names():
    first = json.loads(to_json(SWEEP))["points"][0]
    assert (first["concurrency"], first["failed"], round(first["tokens_per_s"])) == (1, 0, 88)
    assert first["ttft_ms"]["p50"] == 100
    assert list(first["tpot_ms"]) == ["min", "mean", "p50", "p90", "p95", "p99", "p99.9", "max"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format": 2', '"format": 3', "formats up to 2, not 3"),
        ('"format": 2,', "", "did not write it"),
        ('"format": 2,', '"format": 2', "line 4 is not JSON"),
        ('"failed": 0', '"failed": 1' + "0" * 400, "'failed' is too large"),
        ('"sweep"', '"swoop"', r"\$.kind"),
        ('"failed": 0', '"failed": "none"', r"\$.points\[0\].failed"),
        ('"seed": 0', '"seed": ' + "[" * 100_000, "is not JSON"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_explained(tmp_path, old, new, cause):
    (tmp_path / "r.json").write_text(to_json(SWEEP).replace(old, new))
    with pytest.raises(UsageError, match=cause):
        read_result(tmp_path / "r.json")


@pytest.mark.parametrize(
    "formula", ["=1+1", " +1", "-1", "@SUM(1)", "\t=1", "a\n=1", 'a";=1', "a;=1"]
)
@pytest.mark.parametrize("separator", ",;")
def test_no_cell_is_a_formula(formula, separator):
    for result in results(formula).values():
        rows = csv.reader(io.StringIO(sheet.render(result)), delimiter=separator)
        assert not any(cell.strip().startswith(tuple("=+-@")) for row in rows for cell in row)


def test_the_csv_has_each_point_and_each_ratio():
    rows = list(csv.DictReader(io.StringIO(sheet.render(results()["vs-sum"]))))
    assert (len(rows), rows[3]["name"], rows[3]["tokens_per_s"]) == (10, "b #1", "3000")
    assert (rows[3]["ttft_ms_p99.9"], rows[-1]["ratio"]) == ("100.0", "1.05")


@pytest.mark.parametrize("kind", KINDS)
def test_a_terminal_is_sent_no_control_characters(kind):
    shown = text.render(content.describe(results("\x1b[2J\r\u202e")[kind]))
    assert shown.replace("\n", "").isprintable()


NOTHING = ArmResult(name="a", pools=["a"], runs=[summarize([])])


@pytest.mark.parametrize(
    "result",
    [
        Sweep(basis=Basis.LIVE, points=[]),
        Sweep(basis=Basis.LIVE, points=[point(0, error="refused", concurrency=1)]),
        Run(basis=Basis.LIVE, point=summarize([]), trials=[summarize([])]),
        VsSum(basis=Basis.LIVE, arms=[replace(NOTHING, runs=[])], ratios=[]),
        VsSum(basis=Basis.LIVE, arms=[NOTHING], ratios=[ratio_of("r", NOTHING, [NOTHING])]),
    ],
)
def test_a_result_with_nothing_in_it_still_has_a_report(result):
    document = content.describe(replace(result, complete=False))
    assert "interrupted" in text.render(document)
    assert "interrupted" in page.render(document)
    assert sheet.render(result).startswith('"basis"')


def test_power_price_and_facts_can_be_stated_afterwards(pdrouter):
    flags = ["--watts", "10", "--dollars-per-hour", "36", "--fleet-fact", "engine=vLLM 0.24"]
    got = json.loads(pdrouter("bench", "report", SAMPLES / "sweep.json", "--json", *flags))
    first = got["points"][0]
    assert first["tokens_per_joule"] == pytest.approx(first["tokens_per_s"] / 10)
    assert first["tokens_per_dollar"] == pytest.approx(first["tokens_per_s"] * 100)
    assert got["setup"]["fleet"]["engine"] == "vLLM 0.24"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["report", "."], "result.json: No such file"),
        (["report", SAMPLES / "vs-sum.json", "--watts", "1"], "differ in hardware"),
        (["report", SAMPLES / "run.json", "--fleet-fact", "x"], "NAME=VALUE"),
        (["report", SAMPLES / "run.json", "--out", SAMPLES / "run.json/x"], "not a folder"),
        (["compare", SAMPLES / "run.json", SAMPLES / "sweep.json"], "a run and a sweep"),
    ],
)
def test_refusals(pdrouter, words, cause):
    assert cause in pdrouter("bench", *words, fail=True)


def test_a_comparison_pairs_points_and_says_what_else_differs(pdrouter):
    faster = [replace(p, tokens_per_s=p.tokens_per_s * 1.25) for p in SWEEP.points[1:]]
    write_result(Path("a"), SWEEP)
    write_result(Path("b"), replace(SWEEP, points=faster, basis=Basis.LIVE))
    got = json.loads(pdrouter("bench", "compare", "a", "b", "--json", "--html", "c.html"))
    changes = {c["point"]: c["change"] for c in got["changes"] if c["figure"] == "tokens_per_s"}
    assert changes == pytest.approx({"1": None, "8": 0.25, "64": 0.25})
    assert got["differences"] == [{"fact": "Basis", "a": "emulated", "b": "live"}]
    assert "not like for like" in got["warnings"][-1]
    assert Path("c.html").read_text().count("<polyline") == 8


def test_what_a_run_assumed_reaches_the_csv_and_a_comparison(pdrouter):
    write_result(Path("a"), SWEEP)
    write_result(Path("b"), replace(SWEEP, notes=["plain", "Times were read as seconds."]))
    assert "plain | Times were read as seconds." in pdrouter("bench", "report", "b", "--csv")
    assert "Note: plain\nNote: B: Times were read" in pdrouter("bench", "compare", "a", "b")


@pytest.mark.parametrize("kind", KINDS)
def test_a_result_does_not_differ_from_itself(kind, pdrouter):
    shown = pdrouter("bench", "compare", *[SAMPLES / f"{kind}.json"] * 2)
    assert {line.split()[-1] for line in shown.splitlines() if line.endswith("%")} == {"+0.0%"}
