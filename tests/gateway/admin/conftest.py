import os

import pytest
from playwright.sync_api import expect

from tests.gateway.admin.browser import chromium, find_chromium


@pytest.fixture(scope="module")
def browser():
    if not find_chromium() and not os.environ.get("REQUIRE_BROWSER"):
        pytest.skip("no chromium is on PATH")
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
