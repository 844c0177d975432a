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
