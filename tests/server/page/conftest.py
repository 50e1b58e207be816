import os
import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

OFF_THE_NETWORK = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


# Not for the session: playwright keeps an event loop running in this thread, which would break `asyncio.run`.
@pytest.fixture(scope="module")
def browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    program = os.environ.get("PLAIT_TEST_BROWSER") or next(filter(None, map(shutil.which, names)), None)
    if not program:
        pytest.skip("no Chromium on PATH, and PLAIT_TEST_BROWSER is not set")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFF_THE_NETWORK)


@pytest.fixture
def visit(browser):
    """visit(server, **context options) opens the page. A script error or a request to elsewhere fails the test."""
    problems = []

    def open_page(server, **options):
        page = stack.enter_context(browser.new_context(**options)).new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
        page.on("request", lambda request: request.url.startswith(server.url) or problems.append(request.url))
        page.goto(server.url)
        return page

    with ExitStack() as stack:
        yield open_page
    assert not problems
