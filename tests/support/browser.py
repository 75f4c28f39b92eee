"""Chromium, and a server's status page in it."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from .monitoring import http_port

# Playwright itself passes --no-sandbox and a new profile.
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
expect.set_options(timeout=60_000)


@contextmanager
def chromium():
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    if program is None:
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@contextmanager
def open_page(browser, server, origin=None):
    """The status page, by default on the read-only port. It must break no rule of the browser's."""
    origin = origin or f"http://127.0.0.1:{http_port(server)}/"
    with browser.new_page() as page:
        troubles, fetched = [], []
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("dialog", lambda dialog: troubles.append(dialog.message))
        page.on("console", lambda note: "Policy" in note.text and troubles.append(note.text))
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(origin)
        yield page
        assert troubles == []
        assert all(url.removeprefix("blob:").startswith(origin) for url in fetched)
