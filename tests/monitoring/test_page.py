"""The status page, in Chromium."""

import re
import threading
from contextlib import contextmanager
from itertools import repeat, takewhile

import pytest
from playwright.sync_api import expect
from support.browser import chromium, open_page
from support.monitoring import ODD, write_chain, write_talk
from support.servers import Server, write_pipeline


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@contextmanager
def under_load(pipeline):
    done = threading.Event()
    requests = takewhile(lambda _: not done.is_set(), repeat({"x": [1]}))
    thread = threading.Thread(target=lambda: [pipeline.infer(request) for request in requests])
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_it_draws_live_load_and_marks_the_bottleneck(browser, tmp_path):
    write_pipeline(tmp_path, "fail")
    with (
        Server(write_chain(tmp_path), tmp_path, "--http-port", 0) as server,
        open_page(browser, server) as page,
    ):
        expect(page.locator("h2")).to_have_text(["chain", "fail"])
        expect(page.locator(".title .state")).to_have_text(["ready", "stopped"])
        expect(page.locator(".stage h3")).to_have_text([ODD, "slow"])
        expect(page.locator("path")).to_have_count(3)
        expect(page.locator("img, .bottleneck")).to_have_count(0)
        first, second = (stage.bounding_box() for stage in page.locator(".stage").all())
        assert first["x"] + first["width"] < second["x"]

        client = server.client()
        with under_load(client.pipeline("chain")):
            expect(page.locator(".bottleneck h3")).to_have_text("slow")
            expect(page.locator(".bottleneck .flag")).to_be_visible()
            expect(page.locator(".bottleneck .load b")).to_have_text(re.compile(r"^[1-5]\d%$"))
            expect(page.locator(".verdict").first).to_have_text("slow sets the pace")
        succeeded = client.pipeline("chain").stats()["requests"]["ok"]
        expect(page.locator(".succeeded").first).to_have_text(f"{succeeded:,}")

        client.init("fail")
        expect(page.locator(".stage h3")).to_have_text([ODD, "slow", "grumpy"])
        server.signal()
        expect(page.locator("#connection")).to_have_text("no answer")


def test_it_shows_streams_and_sessions_while_there_are_any(browser, tmp_path):
    with (
        Server(write_talk(tmp_path), "--http-port", 0) as server,
        open_page(browser, server) as page,
    ):
        expect(page.locator(".succeeded")).to_have_text("0")
        expect(page.locator(".of-streams:visible, .of-sessions:visible")).to_have_count(0)
        with server.client().pipeline("talk").session(ODD) as session:
            stream = session.stream({"x": -1})
            next(stream)
            expect(page.locator(".streams:visible, .sessions:visible")).to_have_text(["1", "1"])
            expect(page.locator(".first-chunk")).to_have_text(re.compile(r"\d [mµ]?s$"))
            stream.close()
        expect(page.locator(".streams")).to_have_text("0")
        expect(page.locator(".sessions")).to_be_hidden()


def test_it_asks_for_the_token(browser, tmp_path):
    with (
        Server(write_pipeline(tmp_path, "fail"), "--http-port", 0, "--token", "sesame") as server,
        open_page(browser, server) as page,
    ):
        page.get_by_label("token").fill("wrong ✗")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_have_text("That token is wrong.")
        expect(page.locator("h2")).to_have_count(0)
        page.get_by_label("token").fill("sesame")
        page.get_by_role("button").click()
        expect(page.locator(".stage h3")).to_have_text("grumpy")
        expect(page.locator("form")).to_be_hidden()
        assert "sesame" not in page.url + server.log
