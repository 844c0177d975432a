"""The dashboard in a real browser, against a real gateway."""

import asyncio
import json
import re
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from pdrouter.config.settings import Targets
from tests.gateway.admin.browser import assert_nothing_is_cut_off, send
from tests.gateway.admin.fleets import named_pool
from tests.pair_probe.gateways import probing, wait_for
from tests.pair_probe.support import spoil
from tests.support.mock_engine import chunk
from tests.support.processes import Server, wait_until
from tests.support.rig import CHAT, answer, chat

# A worker's name cannot hold a slash.
MARKUP = '"><img src=x onerror=document.title=1><u>&amp;'


def test_a_prompt_is_split_over_built_in_workers_and_shows_everywhere(page):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    with Server("up", "--emulate", "instant", "--transport", "tcp", ready_path="/ready") as gateway:
        wait_until(lambda: "is ready" in gateway.log, 120)
        page.goto(f"{gateway.url}/dashboard")
        expect(page.locator("#state")).to_have_text("Ready")
        send(page, "Tell me about herons.")
        expect(page.locator("#result")).to_contain_text("done in")
        assert page.locator("#answer").text_content() == answer()
        shown = page.locator("#placement dd").all_text_contents()
        assert shown[:3] == ["split", "prefill-0", "decode-0"]
        request = page.locator("#request-list tbody tr")
        expect(request).to_contain_text("prefill-0 → decode-0")
        expect(request).to_contain_text(shown[3])
        expect(page.locator("#flow .legend")).to_have_text("prefill → decode 100%")
        expect(page.locator("#flow path")).to_have_count(1)
        expect(page.locator("#latency .legend li")).to_have_count(5)
        page.locator("#placement").get_by_role("button").click()
        expect(page.locator(".attempt")).to_contain_text("A matching pair had room")
        steps = [re.compile(f"^{step}") for step in ("queue", "prefill", "handoff", "decode")]
        expect(page.locator(".attempt li")).to_have_text(steps)
        assert all(url.startswith(f"{gateway.url}/") for url in requested)
    expect(page.locator("#trouble")).to_contain_text("The gateway is unreachable.")


@pytest.fixture
def stack(rig):
    with ExitStack() as stack:
        yield stack


def test_markup_stays_text_and_fits_a_phone(rig, page, stack):
    model, sender, receiver = f"<script>model</script>{MARKUP}", f"p{MARKUP}", f"d{MARKUP}"
    prefill, decode = rig.engine(models=[model]), rig.engine(models=[model])
    bad, liar = spoil(rig.engine(models=[model])), f"w{MARKUP}"
    pools = (
        named_pool(f"P{MARKUP}", "prefill", prefill, sender),
        named_pool("spoiling", "prefill", bad, liar),
        named_pool("W" * 128, "decode", decode, receiver),
    )
    front = stack.enter_context(probing(rig, *pools))
    wait_for(front, ok=1, wrong=1)
    decode.once(lambda call: call.stream([chunk({"content": MARKUP}, "stop"), b"data: [DONE]\n\n"]))
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(f"{front.url}/dashboard")
    send(page)
    expect(page.locator("#result")).to_contain_text("done in")
    for place, text in {
        "#answer": MARKUP,
        "#placement": sender,
        "#settings": model,
        "#model": model,
        "#pools": receiver,
        "#flow": f"P{MARKUP}",
        "#request-list": f"{sender} → {receiver}",
        "#problems": f"{liar} in spoilingfailing",
        "#pairs tbody": f"{liar} → {receiver}barred",
    }.items():
        expect(page.locator(place)).to_contain_text(text)
        expect(page.locator(place)).to_be_visible()
    expect(page.locator("#filters")).to_contain_text(receiver)
    page.locator("#request-list tbody tr").click()
    expect(page.locator("#detail")).to_contain_text(f"Model{model}")
    expect(page.locator("#detail")).to_contain_text(f"handoff on {receiver}")
    expect(page.locator("main img, dialog img, body script, u")).to_have_count(0)
    assert page.title() == "pdrouter"
    for width in (360, 820, 1280):
        page.set_viewport_size({"width": width, "height": 740})
        assert_nothing_is_cut_off(page)
    with pytest.raises(Exception, match="TrustedHTML"):
        page.context.new_page().goto(page.url).frame.evaluate("document.body.innerHTML = '<u>'")


def test_a_key_is_asked_for_and_the_keyboard_is_enough(rig, page):
    _, _, front = rig.pair(api_keys=["right"])
    page.goto(f"{front.url}/dashboard")
    expect(page.get_by_label("Key", exact=True)).to_be_focused()
    expect(page.locator("main")).to_be_hidden()
    page.keyboard.type("wrong\n")
    expect(page.get_by_text("That key was refused.")).to_be_visible()
    page.keyboard.type("right\n")
    expect(page.locator("#state")).to_have_text("Ready")
    page.reload()
    expect(page.locator("#state")).to_have_text("Ready")
    for _ in range(20):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.id") == "prompt":
            break
    page.keyboard.press("Control+Enter")
    expect(page.locator("#result")).to_contain_text("done in")
    expect(page.locator("#request-list tbody tr")).to_have_count(1)
    expect(page.get_by_label("Prompt", exact=True)).to_be_focused()
    assert "right" not in page.url


def test_an_answer_shows_as_it_streams_and_can_be_stopped(rig, page):
    async def stall(call):
        call.begin()
        await call.send(chunk({"content": "So far"}))
        await asyncio.Event().wait()

    _, decode, front = rig.pair()
    decode.once(stall)
    page.goto(f"{front.url}/dashboard")
    send(page)
    expect(page.locator("#answer")).to_have_text("So far")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#result")).to_have_text("Stopped.")
    wait_until(lambda: decode.open == 0, what="the worker to be left")


def test_trouble_is_told(rig, page):
    prefill, decode, front = rig.pair(targets=Targets(ttft_seconds=1e-4, tpot_seconds=100))
    decode.behaviour = _slowly
    front.events(chat())
    for engine in (prefill, decode):
        engine.health = 500
    page.goto(f"{front.url}/dashboard")
    expect(page.locator("#state")).to_have_text("Not ready")
    expect(page.locator("#pools")).to_contain_text(re.compile("prefill-0http.* answered 500.*down"))
    missed = re.compile("^(0% within target|Target 0.1 ms is out of reach)$")  # After a tick.
    expect(page.locator("#latency .badge")).to_have_text([missed, "100% within target"])
    send(page)
    expect(page.locator("#result")).to_contain_text("503: No healthy worker")
    page.locator("#request-list").get_by_text("refused 503").click()
    expect(page.locator("#detail")).to_contain_text("No worker or pair could serve")


async def _slowly(call):
    await asyncio.sleep(0.01)
    await call.serve()


def test_both_colour_schemes_are_followed_and_updates_can_pause(rig, page):
    page.goto(f"{rig.gateway().url}/dashboard")
    expect(page.locator("#pools")).to_have_text("The fleet has no workers.")
    for scheme, background in (("light", "rgb(244, 245, 249)"), ("dark", "rgb(13, 16, 25)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", background)
    page.get_by_role("button", name="Pause").click()
    expect(page.locator("#state")).to_have_text("Paused")
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("#state")).to_have_text("Not ready")


def test_learned_speeds_are_shown(rig, page, monkeypatch):
    speeds = {"prefill_tokens_per_s": 12_000.4, "step_seconds": 0.02, "link_tokens_per_s": None}
    monkeypatch.setattr("pdrouter.routing.worker.Worker.learned", lambda _: speeds)
    page.goto(f"{rig.pair()[2].url}/dashboard")
    cells = page.get_by_role("table", name="Workers of decode").locator("td")
    expect(cells).to_contain_text(["decode-0", "12,000 tokens/s", "20 ms"])


def test_the_admin_key_is_not_passed_on_to_a_worker(rig, page):
    _, decode, front = rig.pair(admin_key="root")
    page.goto(f"{front.url}/dashboard")
    page.get_by_label("Key", exact=True).fill("root")
    page.keyboard.press("Enter")
    send(page)
    expect(page.locator("#result")).to_contain_text("done in")
    assert "root" not in str(decode.served[0].headers)


def test_a_page_of_another_origin_cannot_run_a_prompt(rig, browser):
    *engines, front = rig.pair()
    other_site = rig.pair()[2]
    with browser.new_page() as page:
        page.goto(f"{other_site.url}/health")
        send_blind = "([url, body]) => fetch(url, {method: 'POST', mode: 'no-cors', body})"
        page.evaluate(send_blind, [front.url + CHAT, json.dumps(chat())])
    assert front.metric("requests_total", outcome="rejected") == 1
    assert not any(engine.served for engine in engines)
