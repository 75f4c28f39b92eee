"""The status page's form, in Chromium."""

import io
import json
import re
import shutil
import wave
from contextlib import contextmanager

import pytest
from PIL import Image
from playwright.sync_api import expect
from support import form_stages
from support.browser import chromium, open_page
from support.monitoring import ODD
from support.pages import to_png
from support.servers import Server, write_pipeline
from support.waiting import wait_until

TOKEN = "sesame"
ECHOED = {
    "text": {"dtype": "string", "shape": []},
    "lines": {"dtype": "string", "shape": ["n"]},
    "numbers": {"dtype": "int64", "shape": ["m"]},
    "data": {"dtype": "json"},
    "file": {"dtype": "bytes", "shape": []},
    "files": {"dtype": "bytes", "shape": ["k"]},
    "pixels": {"dtype": "uint8", "shape": ["h", "w", 3]},
    ODD: {"dtype": "float32", "shape": []},
}
PIPELINES = {
    "echo": json.dumps(
        {
            "inputs": {name: port | {"optional": True} for name, port in ECHOED.items()},
            "modules": {
                "echo": {
                    "python": "form.py:add",
                    "inputs": {"x": "inputs.numbers"},
                    "outputs": ["y"],
                }
            },
            "outputs": {name: f"inputs.{name}" for name in ECHOED},
        }
    ),
    "speak": """
        inputs: {text: {dtype: string, shape: []}, folder: {dtype: string, shape: []}}
        modules:
          speak:
            python: form.py:speak
            inputs: {text: inputs.text, folder: inputs.folder}
            outputs:
              word: {dtype: string, shape: []}
              audio: {dtype: float32, shape: [samples]}
              sample_rate: {dtype: int64, shape: []}
        outputs: {word: speak.word, audio: speak.audio, sample_rate: speak.sample_rate}
    """,
    "hum": """
        api: {speech: {audio: wave, sample_rate: hertz}}
        inputs: {text: {dtype: string, shape: []}}
        modules:
          hum:
            python: form.py:hum
            inputs: {text: inputs.text}
            outputs: {wave: {dtype: float32, shape: [samples]}, hertz: {dtype: int64, shape: []}}
        outputs: {wave: hum.wave, hertz: hum.hertz}
    """,
    "flood": """
        inputs: {count: {dtype: int64, shape: []}}
        modules:
          flood: {python: form.py:flood, inputs: {count: inputs.count}, outputs: [number, text]}
        outputs: {number: flood.number, text: flood.text}
    """,
    "total": """
        inputs: {x: {dtype: int64, shape: []}}
        modules:
          add: {python: form.py:add, inputs: {x: inputs.x}, state: {before: sum}, outputs: [sum]}
        outputs: {sum: add.sum}
    """,
}


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("form")
    shutil.copy(form_stages.__file__, folder / "form.py")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    paths = [write_pipeline(folder, name, text) for name, text in PIPELINES.items()]
    flags = ["--mode", "serial", "--http-port", 0, "--rest-port", 0, "--token", TOKEN]
    with Server(*paths, *flags) as server:
        yield server


@contextmanager
def logged_in(browser, server, origin=None):
    with open_page(browser, server, origin) as page:
        page.get_by_label("token").fill(TOKEN)
        page.keyboard.press("Enter")
        expect(page.locator("h2")).to_have_count(len(PIPELINES))
        yield page


@pytest.fixture(scope="module")
def page(browser, server):
    with logged_in(browser, server, f"{server.rest_url}/") as page:
        yield page


class Form:
    """A pipeline's form, opened and emptied."""

    def __init__(self, page, pipeline):
        heading = page.get_by_role("heading", name=pipeline, level=2)
        self.root = page.locator(".pipeline").filter(has=heading).locator(".request")
        if self.root.get_attribute("open") is None:
            self.root.locator("summary").click()
        self.root.locator("form").evaluate("form => form.reset()")
        self.progress, self.problem = self.root.get_by_role("status"), self.root.locator(".problem")
        self._page = page

    def _named(self, selector, name):
        caption = self._page.locator("b").get_by_text(name, exact=True)
        return self.root.locator(selector).filter(has=caption)

    def field(self, name):
        return self._named("label", name).locator("textarea, input")

    def output(self, name):
        return self._named(".output", name).locator(".values")

    def press(self, button):
        self.root.get_by_role("button", name=button, exact=True).click()

    def send(self, ending="done", /, **texts):
        for name, text in texts.items():
            self.field(name).fill(str(text))
        self.press("Send")
        expect(self.progress).to_have_text(
            re.compile(ending if ending == "running" else "done|failed")
        )
        assert self.progress.inner_text().startswith(ending), self.problem.inner_text()


def upload(content):
    return {"name": "upload", "mimeType": "text/html", "buffer": content}


def wait_for(locator, condition):
    """Polls from here, since the page's policy forbids Playwright's own way."""
    wait_until(lambda: locator.evaluate(f"it => {condition}"))


def test_the_read_only_port_has_no_form(browser, server):
    with logged_in(browser, server) as page:
        expect(page.locator(".request")).to_have_count(0)


def test_values_come_back_as_typed_and_text_stays_text(page):
    form = Form(page, "echo")
    data = {"base64": "AAAA", "html": ODD}
    typed = {"text": f"{ODD}\n2", "lines": f"{ODD}\n\nc\n", "data": json.dumps(data), ODD: '"NaN"'}
    form.send(numbers=f"[{2**63 - 1}, -1]", **typed)
    assert form.output("text").inner_text() == f"{ODD}\n2"
    assert form.output("lines").locator("li").all_text_contents() == [ODD, "", "c"]
    assert json.loads(form.output("numbers").inner_text()) == [2**63 - 1, -1]
    assert json.loads(form.output("data").inner_text()) == data
    assert form.output(ODD).inner_text() == "NaN"
    expect(form.output("file")).to_be_hidden()
    expect(page.locator("img")).to_have_count(0)


def test_images_and_sound_are_shown_as_such_and_other_files_are_only_saved(page):
    sound = io.BytesIO()
    with wave.open(sound, "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(32_000))
    drawing = b'<svg xmlns="http://www.w3.org/2000/svg" onload="alert(1)"/>'
    form = Form(page, "echo")
    form.field("file").set_input_files(upload(to_png(Image.new("RGB", (30, 20), "red"))))
    form.field("files").set_input_files([upload(sound.getvalue()), upload(drawing), upload(b"")])
    form.send(pixels=[[[255, 0, 0], [1, 2, 3]]])
    wait_for(form.output("file").locator("img"), "it.naturalWidth === 30")
    wait_for(form.output("files").locator("audio"), "it.duration === 2")
    read = "it => [...it.getContext('2d').getImageData(0, 0, 2, 1).data]"
    assert form.output("pixels").locator("canvas").evaluate(read) == [255, 0, 0, 255, 1, 2, 3, 255]
    expect(form.output("files").locator("img, svg")).to_have_count(0)
    links = form.output("files").get_by_role("link")
    expect(links.last).to_have_text("save 0 bytes")
    with page.expect_download() as download:
        links.nth(1).click()
    assert download.value.path().read_bytes() == drawing


def test_text_and_sound_appear_while_the_request_runs(page, tmp_path):
    form = Form(page, "speak")
    form.send("running", text="<i>one</i> two wait four", folder=tmp_path)
    expect(form.output("word")).to_have_text("<i>one</i> two")
    player = form.output("audio").locator("audio")
    wait_for(player, "it.duration === 1")
    expect(form.progress).to_have_text("running")
    # What arrives while it plays is played next.
    player.evaluate("it => it.play()")
    (tmp_path / "go").touch()
    expect(form.progress).to_contain_text("done")
    expect(form.output("word")).to_have_text("<i>one</i> two wait four")
    wait_for(player, "it.ended && it.currentTime === 2")


def test_the_roles_of_the_speech_api_say_which_output_is_sound(page):
    form = Form(page, "hum")
    form.send(text="mm")
    wait_for(form.output("wave").locator("audio"), "it.duration === 2")


def test_cancel_closes_the_generator(page, tmp_path):
    form = Form(page, "speak")
    form.send("running", text="forever", folder=tmp_path)
    expect(form.output("word")).to_contain_text("forever forever")
    assert not (tmp_path / "closed").exists()
    form.press("Cancel")
    expect(form.progress).to_have_text("cancelled")
    wait_until((tmp_path / "closed").exists)
    form.send(text="again")
    expect(form.output("word")).to_have_text("again")


def test_an_error_is_shown_whenever_it_comes(page, tmp_path):
    form = Form(page, "speak")
    form.send("failed", text="one fail", folder=tmp_path)
    expect(form.problem).to_contain_text("<b>no</b> more")
    expect(form.output("word")).to_have_text("one")
    form = Form(page, "echo")
    form.send("failed", numbers='[1], "text": "a"')
    expect(form.problem).to_contain_text("input 'numbers' is not JSON")
    form.send("failed", numbers="[[1]]")
    expect(form.problem).to_contain_text(re.compile("'numbers'.*shape"))


def test_only_the_end_of_a_long_stream_is_kept(page):
    form = Form(page, "flood")
    form.send(count=150)
    numbers = [str(number) for number in range(50, 150)]
    assert form.output("number").locator("pre").all_text_contents() == numbers
    assert form.output("text").text_content().split() == numbers
    expect(form.root.get_by_text("Only the last")).to_have_count(2)


def test_requests_share_a_session_until_it_is_ended(page, server):
    total = server.client(token=TOKEN).pipeline("total")
    form = Form(page, "total")
    form.send("failed", x="[1, 2]")
    for x, expected in [(2, "2"), (3, "5")]:
        form.send(x=x)
        expect(form.output("sum")).to_have_text(expected)
    assert total.stats()["sessions"]["live"] == 1
    form.press("End session")
    wait_until(lambda: total.stats()["sessions"]["live"] == 0)
    form.send(x=4)
    expect(form.output("sum")).to_have_text("4")
    page.reload()
    wait_until(lambda: total.stats()["sessions"]["live"] == 0)


def test_a_reload_changes_the_fields_and_keeps_what_was_typed(page, server, folder):
    form = Form(page, "flood")
    form.field("count").fill("2")
    wider = PIPELINES["flood"].replace(
        "inputs: {count: {", "inputs: {note: {dtype: string}, count: {"
    )
    write_pipeline(
        folder, "flood", wider.replace("outputs: {number", "outputs: {note: inputs.note, number")
    )
    server.client(token=TOKEN).init("flood", reload=True)
    form.send(note="new")
    expect(form.output("note")).to_have_text("new")
    expect(form.output("number").locator("pre")).to_have_text(["0", "1"])
