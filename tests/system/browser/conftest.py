import shutil

import pytest

QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    """For a module only: while Playwright runs, its event loop keeps async tests from starting theirs."""
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=45_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def visit(browser):
    """Opens a daemon's page. A script error, a breach of the policy, or a request to another site fails the test."""
    contexts = []
    faults = []

    def open_page(daemon, key=None, **options):
        credentials = {"username": "anyone", "password": key} if key else None
        contexts.append(browser.new_context(http_credentials=credentials, **options))
        page = contexts[-1].new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(daemon.url) or faults.append(request.url))
        page.goto(daemon.url)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not faults
