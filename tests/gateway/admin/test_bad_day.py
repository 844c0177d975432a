"""One bad day, seen through the replica that does not lead: by the API, the command and a browser.

The tests share its fleet, so a request that one adds must not fit another's filters.
"""

import re

import pytest
from playwright.sync_api import expect

from pdrouter.cli.main import build_parser
from tests.gateway.admin.bad_day import (
    ACME,
    DOWN,
    FAILING,
    GLOBEX,
    LOST_SECONDS,
    STALLED,
    UNPAIRED,
    WAITING,
    bad_day,
)
from tests.gateway.admin.browser import assert_nothing_is_cut_off, send
from tests.gateway.replicas.support import ADMIN
from tests.support.mock_engine import chunk
from tests.support.processes import wait_until

STUCK = {f"waiting-{number}" for number in range(WAITING)}
FAILED = {"failed-0", "failed-1", "failed-over"}


@pytest.fixture(scope="module")
def day(tmp_path_factory):
    with bad_day(tmp_path_factory.mktemp("replicas")) as day:
        yield day


def listed(day, query, key=ADMIN):
    return day.follower.http.get(f"/admin/requests?{query}", headers=key)


@pytest.mark.parametrize(
    ("query", "key", "want"),
    [
        ("only=running", ADMIN, STUCK),
        ("only=slow", ADMIN, STUCK),
        ("only=failed&tenant=globex", ADMIN, FAILED),
        (f"only=all&worker={FAILING}", ADMIN, FAILED),
        ("worker=h100-0&only=failed", ADMIN, {"failed-over"}),
        ("only=all&tenant=acme", ADMIN, STUCK),
        ("only=all&worker=nobody", ADMIN, set()),
        ("only=all", ACME, STUCK),
        ("only=failed", GLOBEX, FAILED),
        ("only=running", GLOBEX, set()),
    ],
)
def test_requests_are_filtered_across_replicas(day, query, key, want):
    found = listed(day, query, key).json()
    assert ({it["request_id"] for it in found["requests"]}, found["total"]) == (want, len(want))


def test_the_longest_waits_come_first_and_a_bad_filter_is_refused(day):
    found = listed(day, f"only=all&limit={WAITING + 1}").json()["requests"]
    waits = [it["waited_ms"] for it in found]
    assert waits == [*sorted(waits[:-1], reverse=True), None]
    assert {(it["step"], it["worker"]) for it in found[:-1]} == {("prefill", STALLED)}
    assert listed(day, "only=late").json()["error"]["code"] == "invalid_filter"


def test_a_tenant_sees_nothing_of_anothers_requests(day):
    assert listed(day, "tenant=acme", GLOBEX).status_code == 403
    for key, code in ((ACME, 200), (GLOBEX, 404)):
        assert day.follower.http.get("/admin/requests/waiting-0", headers=key).status_code == code
    theirs = day.status(GLOBEX)
    assert not re.search("acme|waiting", str(theirs))
    assert (theirs["viewer"], theirs["ttft"]["within_target"]) == ("globex", 1)


def test_each_request_is_held_to_its_own_target(day):
    status = day.status()
    within = {it["name"]: it["ttft_within_target"] for it in status["tenants"]}
    assert within == {"acme": 0, "globex": 1}
    answered = status["ttft"]["samples"]
    assert status["ttft"]["within_target"] == answered / (answered + WAITING)


def test_every_replicas_metrics_name_the_stall_and_the_wait(day):
    for front in (day.leader, day.follower):
        wait_until(lambda front=front: front.metric("worker_stalled", worker=STALLED) == 1)
        assert front.metric("worker_stalled") == 1
        wait_until(lambda front=front: front.metric("oldest_wait_seconds", step="prefill") > 1)
        assert front.metric("oldest_wait_seconds", step="queue") == 0


def test_the_log_tells_of_waits_while_they_last(day, caplog):
    line = rf"no output for 1 s: 10. The longest is waiting-., for \d+ s in prefill on '{STALLED}'"
    wait_until(lambda: re.search(line, caplog.text))


def test_the_command_tells_the_same(day, capsys):
    def run(*flags):
        words = ["status", "--url", day.follower.url, "--api-key=root", *flags]
        args = build_parser("status").parse_args(words)
        return args.run(args), re.sub(" +", " ", capsys.readouterr().out)

    code, text = run()
    since = r"[\d:]{8} \(\d+ \w+\)"
    assert code == 1
    for line in (
        "is ready, with 6 PROBLEMS",
        f"pool spare down {since} has 0 of 1 worker up",
        f"worker {STALLED} stalled {since} has an engine that takes no step",
        f"worker {FAILING} failing {since} failed its last 3 requests, the latest with an error",
        f"worker {UNPAIRED} failing {since} passes no pair probe: {UNPAIRED}, .* answered 500",
        f"20 requests waiting {since} .* the longest is in prefill on {STALLED}",
        rf"waiting-\d acme prefill {STALLED} \d",
        "h100 both .* 1/3",
        f"REVISION\n{STALLED} h100 both stalled 20 ",
        r"0.1 ms \+ 80000.00 s per 1,000 tokens",
        "acme 20 0 0 0 0.0 0.0%",
    ):
        assert re.search(line, text), text
    text = run("--request", "failed-over")[1]
    assert re.search(f"1 prefill {FAILING} .* error\n2 queue .*\n2 prefill h100-0 ", text), text
    assert "Why attempt 1: The settings prefer one worker" in text
    assert re.search(r"Used: \d+ prompt and 8 output tokens; .* GPU-seconds on h100", text), text
    assert re.search(r"\nglobex small \d+ 0 [1-9]\d* 0 [1-9]", text := run("--usage")[1]), text
    text = run("--list", "failed", "--worker", FAILING, "--limit", "2")[1]
    assert re.search("failed-over globex .*\nfailed-1 globex .* failed 502 .*\n\n2 of 3", text), (
        text
    )
    assert run("--tenant", "nobody") == (0, "No running or recent request fits.\n")


@pytest.fixture(params=[1280, 360], ids=["desktop", "phone"])
def board(request, day, page):
    page.set_viewport_size({"width": request.param, "height": 740})
    page.add_init_script("sessionStorage.setItem('pdrouter-key', 'root')")
    page.goto(f"{day.follower.url}/dashboard")
    return page


def test_sick_workers_come_first_and_nothing_is_cut_off(board):
    expect(board.locator("#state")).to_have_text("Ready, with 6 problems")
    since = r".*\d:\d\d.* \(\d+\s\w+\)$"
    rows = board.locator("#problems tbody tr")
    expect(rows).to_have_text(
        [
            re.compile(f"pool spare.*has 0 of 1 worker up{since}"),
            re.compile(f"{STALLED} in h100stalledhas an engine that takes no step{since}"),
            re.compile(f"{UNPAIRED} in mi350xfailingpasses no pair probe{since}"),
            re.compile(f"{FAILING} in h100failingfailed its last 3 requests{since}"),
            re.compile(f"{DOWN} in sparedowncannot be reached{since}"),
            re.compile(f"20 requestswaiting{since}"),
        ]
    )
    expect(rows.nth(1)).to_be_in_viewport()
    expect(board.locator(".tile", has_text="Workers up")).to_contain_text("56of 60")
    workers = board.get_by_role("table", name="Workers of mi350x").locator("tbody tr")
    expect(workers.first).to_contain_text(UNPAIRED)
    board.get_by_role("button", name="Show all 36").click()
    expect(workers).to_have_count(36)
    expect(board.locator("#request-list tbody tr")).to_have_count(8)
    assert_nothing_is_cut_off(board)


def test_requests_are_listed_filtered_and_opened(board):
    ids, detail = board.locator("#request-list .id button"), board.get_by_role("dialog")
    board.get_by_label("Running", exact=True).check()
    expect(board.locator("#listed")).to_contain_text("8 of 20")
    board.get_by_role("button", name="Show more").click()
    expect(ids).to_have_count(WAITING)
    board.locator("#request-list tr").last.get_by_text("acme").click()
    expect(detail).to_contain_text(
        re.compile(rf"waiting-\d.*No output for.*prefill on {STALLED}", re.S)
    )
    board.keyboard.press("Escape")
    board.get_by_label("Failed", exact=True).check()
    board.get_by_label("Tenant", exact=True).select_option("globex")
    expect(ids).to_have_text(["failed-over", "failed-1", "failed-0"])
    board.get_by_label("Worker", exact=True).select_option("h100-0")
    expect(ids).to_have_text(["failed-over"])
    board.get_by_label("Slow", exact=True).check()
    expect(board.locator("#request-list")).to_have_text("No running or recent request fits.")
    board.locator("#problems").get_by_role("button", name=STALLED).click()
    expect(ids).to_have_count(WAITING)
    board.get_by_label("Slow", exact=True).check()
    expect(board.locator("#request-list .badge.warn")).to_have_count(WAITING)


def test_a_request_is_found_by_id_and_its_lost_time_is_not_queueing(board, day):
    detail = board.get_by_role("dialog")
    board.get_by_label("Request id").fill(" nobody ")
    board.keyboard.press("Enter")
    expect(detail).to_contain_text("No request with that id")
    board.get_by_role("button", name="Close").click()
    board.get_by_label("Request id").fill("failed-over")
    board.keyboard.press("Enter")
    expect(board).to_have_url(re.compile("#request=failed-over$"))
    board.reload()
    expect(detail.locator(".attempt")).to_have_text(
        [
            re.compile(f"Attempt 1: {FAILING} whole.*prefer one worker.*on {FAILING} error"),
            re.compile("Attempt 2: h100-0 whole.*prefill on h100-0.*decode on h100-0"),
        ]
    )
    assert_nothing_is_cut_off(board)
    stages = day.leader.http.get("/admin/requests/failed-over", headers=ADMIN).json()
    assert stages["ttft_stages_ms"]["failed_attempts"] > LOST_SECONDS * 900
    expect(board.locator("#latency .legend")).to_contain_text(re.compile("failed attempts [1-9]"))
    expect(board.locator("#latency")).to_contain_text("within target 0.1 ms + 80000 s per 1,000")
    expect(detail).to_contain_text(re.compile("Output8 tokensGPU time.* on h100"))
    expect(board.locator("#usage tbody")).to_contain_text("globex")
    expect(board.locator("#tenants tbody tr").last).to_contain_text(re.compile("globex.*100%100%"))


def test_the_admin_is_asked_for_an_api_key_and_a_long_answer_is_drawn_in_few_steps(board, day):
    send(board)
    expect(board.locator("#result")).to_contain_text("The admin key shows the fleet, but runs no")
    expect(board.locator("#unlock")).to_be_hidden()
    tokens = [chunk({"content": "word "})] * 4000
    events = [b"".join([*tokens, chunk({}, "stop"), b"data: [DONE]\n\n"])]
    day.engines["h100-0"].once(lambda call: call.stream(events))
    with day.draining(FAILING):
        board.get_by_label("Model", exact=True).select_option("small")
        board.get_by_label("API key").fill(GLOBEX["x-api-key"])
        send(board)
        expect(board.locator("#result")).to_contain_text("done in")
    assert board.locator("#answer").text_content() == "word " * len(tokens)
    assert board.evaluate("document.getElementById('answer').childNodes.length") < len(tokens) / 10
    assert_nothing_is_cut_off(board)
