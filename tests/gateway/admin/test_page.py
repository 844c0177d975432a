"""The dashboard in a real browser, against a real gateway."""

import asyncio
import json
import os
import re
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from pdrouter.config.settings import Targets
from tests.gateway.admin.browser import chromium, find_chromium
from tests.gateway.admin.fleets import named_pool
from tests.pair_probe.gateways import probing, wait_for
from tests.pair_probe.support import spoil
from tests.support.mock_engine import chunk
from tests.support.processes import Server, wait_until
from tests.support.rig import CHAT, answer, chat

pytestmark = pytest.mark.skipif(
    not find_chromium() and not os.environ.get("REQUIRE_BROWSER"), reason="no chromium is on PATH"
)

# A worker's name cannot hold a slash.
MARKUP = '"><img src=x onerror=document.title=1><u>&amp;'


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """Any script error or breach of the security policy fails the test."""
    page = browser.new_context().new_page()
    errors = []
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("console", lambda line: errors.append(line.text))
    yield page
    page.context.close()
    assert [error for error in errors if not error.startswith("Failed to load resource")] == []


def send(page, prompt="Hello"):
    page.get_by_label("Prompt", exact=True).fill(prompt)
    page.get_by_label("Max tokens").fill("8")
    page.get_by_role("button", name="Send").click()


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
        decision = page.locator("#decisions tbody tr")
        expect(decision).to_contain_text("prefill-0 → decode-0")
        expect(decision).to_contain_text("A matching pair had room")
        assert shown[3] in decision.locator("[title]").get_attribute("title")
        expect(page.locator("#flow .legend")).to_have_text("prefill → decode 100%")
        expect(page.locator("#flow path")).to_have_count(1)
        expect(page.locator("#latency .legend li")).to_have_count(5)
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
        "#decisions": f"{sender} → {receiver}",
        "#pairs tbody": f"{liar} → {receiver}barred",
    }.items():
        expect(page.locator(place)).to_contain_text(text)
        expect(page.locator(place)).to_be_visible()
    expect(page.locator("main img, body script, u")).to_have_count(0)
    assert page.title() == "pdrouter"
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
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
    for _ in range(10):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.id") == "prompt":
            break
    page.keyboard.press("Control+Enter")
    expect(page.locator("#result")).to_contain_text("done in")
    expect(page.locator("#decisions tbody tr")).to_have_count(1)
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
    expect(page.locator("#pools")).to_contain_text(re.compile("down.*prefill-0 at .* answered 500"))
    missed = re.compile("^(0% within 0.1 ms|Target 0.1 ms is out of reach)$")  # After a tick.
    expect(page.locator("#latency .badge")).to_have_text([missed, "100% within 100 s"])
    send(page)
    expect(page.locator("#result")).to_contain_text("503: No healthy worker")
    expect(page.locator("#decisions")).to_contain_text("refused 503 No worker or pair could serve")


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
    cells = page.get_by_role("region", name="Learned speeds of decode").locator("td")
    expect(cells).to_have_text(["decode-0", "12,000 tokens/s", "20 ms", "\N{EN DASH}"])


def test_a_page_of_another_origin_cannot_run_a_prompt(rig, browser):
    *engines, front = rig.pair()
    other_site = rig.pair()[2]
    with browser.new_page() as page:
        page.goto(f"{other_site.url}/health")
        send_blind = "([url, body]) => fetch(url, {method: 'POST', mode: 'no-cors', body})"
        page.evaluate(send_blind, [front.url + CHAT, json.dumps(chat())])
    assert front.metric("requests_total", outcome="rejected") == 1
    assert not any(engine.served for engine in engines)
