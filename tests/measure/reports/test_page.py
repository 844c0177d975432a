import os
from itertools import combinations

import pytest

from pdrouter.measure.reports import content, page
from pdrouter.planner import report
from pdrouter.planner.schema import Report
from tests.gateway.admin.browser import chromium, find_chromium
from tests.measure.reports.results import plan, results

pytestmark = pytest.mark.skipif(
    not find_chromium() and not os.environ.get("REQUIRE_BROWSER"), reason="no chromium is on PATH"
)

MARKUP = '"></title></svg><img src=x onerror=document.title=1><u>&amp;' + "long" * 20
PHONE = {"width": 360, "height": 700}
BOXES = "all => all.map(each => each.getBoundingClientRect().toJSON())"


@pytest.fixture(scope="module")
def tab():
    with chromium() as browser:
        yield browser.new_context(offline=True, viewport=PHONE).new_page()


@pytest.fixture
def show(tab, tmp_path):
    def show(result):
        describe = report.describe if isinstance(result, Report) else content.describe
        (tmp_path / "report.html").write_text(page.render(describe(result)))
        tab.goto((tmp_path / "report.html").as_uri())
        return tab

    return show


def overlap(a, b):
    return min(a["right"], b["right"]) > max(a["left"], b["left"]) and (
        min(a["bottom"], b["bottom"]) > max(a["top"], b["top"]) + 1
    )


@pytest.mark.parametrize("kind", [*results(), "plan"])
def test_it_stands_alone_fits_a_phone_and_shows_text_as_text(kind, tab, show):
    heard = []
    for event in ("request", "console", "pageerror"):
        tab.on(event, lambda what: heard.append(what))
    show((results(MARKUP) | {"plan": plan(MARKUP)})[kind])
    assert len(heard) == 1
    assert tab.locator("img, u, script").count() == 0
    assert MARKUP in tab.inner_text("section")
    assert tab.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    assert tab.locator("figure").count() >= 2
    for figure in tab.locator("figure").all():
        assert ("simulated" if kind == "plan" else "emulated") in figure.locator(
            "figcaption"
        ).inner_text()
        [frame] = figure.locator("svg").evaluate_all(BOXES)
        texts = figure.locator("text").evaluate_all(BOXES)
        assert all(frame["left"] <= t["left"] + 1 and t["right"] <= frame["right"] for t in texts)
        assert not any(overlap(a, b) for a, b in combinations(texts, 2))


def test_a_sweep_has_four_charts_and_the_percentiles(show):
    tab = show(results()["sweep"])
    charts = [chart.locator("circle").evaluate_all(BOXES) for chart in tab.locator("svg").all()]
    assert [len(dots) for dots in charts] == [3, 3, 3, 3]
    one, eight, many = charts[1]
    assert eight["x"] - one["x"] == pytest.approx(many["x"] - eight["x"], abs=1)
    assert one["y"] > eight["y"] > many["y"]
    rows = tab.get_by_role("table", name="TTFT, ms").locator("tr").all_inner_texts()
    assert rows[0].split() == [
        "Concurrency",
        "min",
        "mean",
        "P50",
        "P90",
        "P95",
        "P99",
        "P99.9",
        "max",
    ]
    assert rows[3].split()[:5] == ["64", "100.0", "415.0", "410.0", "670.0"]


def test_vs_sum_draws_its_arms_and_interval_to_scale(show):
    tab = show(results()["vs-sum"])
    assert "105% of what they serve apart (range 103% to 107%" in tab.inner_text(".sentence")
    one, other, *_ = bars = tab.locator("svg").first.locator("rect").evaluate_all(BOXES)
    assert [bar["width"] / one["width"] for bar in bars] == pytest.approx([1, 3, 4, 4.2], rel=0.01)
    assert other["left"] == pytest.approx(one["right"], abs=0.5)
    par, span, *_ = tab.locator("line.reference, line.span").evaluate_all(BOXES)
    assert span["width"] / (span["left"] - par["left"]) == pytest.approx(4 / 3, rel=0.05)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_stands_out_from_its_card(show, scheme):
    def luminance(selector, style):
        colour = tab.locator(selector).first.evaluate(f"e => getComputedStyle(e).{style}")
        channels = [((int(c) / 255 + 0.055) / 1.055) ** 2.4 for c in colour[4:-1].split(",")]
        return 0.05 + sum(w * c for w, c in zip((0.2126, 0.7152, 0.0722), channels, strict=True))

    tab = show(results()["sweep"])
    tab.emulate_media(color_scheme=scheme)
    card = luminance("figure", "backgroundColor")
    assert (card > 0.5) == (scheme == "light")
    for ink in (("text.muted", "fill"), ("circle", "fill"), ("td", "color"), (".warning", "color")):
        assert max(luminance(*ink) / card, card / luminance(*ink)) >= 4.5
