"""A headless Chromium from this machine, so that Playwright downloads none."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

NAMES = ("chromium", "chromium-browser", "google-chrome")


def find_chromium():
    return next(filter(None, map(shutil.which, NAMES)), None)


@contextmanager
def chromium():
    executable = find_chromium()
    assert executable, "no chromium is on PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=executable,
            args=["--disable-gpu", "--disable-quic", "--disable-lcd-text"],
        )
        try:
            yield browser
        finally:
            browser.close()


def send(page, prompt="Hello"):
    page.get_by_label("Prompt", exact=True).fill(prompt)
    page.get_by_label("Max tokens").fill("8")
    page.get_by_role("button", name="Send").click()


def assert_nothing_is_cut_off(page):
    """No cell lies outside its card or hides part of its text, and nothing scrolls sideways."""
    cut = page.evaluate("""() => {
        const right = (element) => element.getBoundingClientRect().right;
        return [...document.querySelectorAll("html, dialog, .card, .table, td")]
          .filter((it) => it.scrollWidth > it.clientWidth + 1
            || (it.matches("td") && right(it) > right(it.closest(".card"))))
          .map((it) => it.outerHTML.slice(0, 200));
    }""")
    assert cut == []
