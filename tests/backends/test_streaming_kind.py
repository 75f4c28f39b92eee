"""The streaming plug-in of docs/plugins.md, as it is written there."""

import re
from pathlib import Path

import pytest
from support.waiting import wait_until

import stagewise

PAGE = Path(__file__).parents[2] / "docs" / "plugins.md"
# The documented instance reads a file that never ends, and notes when it is closed.
ENDLESS = """
import contextlib, itertools, pathlib

@contextlib.contextmanager
def open(path):
    try:
        yield itertools.chain(pathlib.Path(path).read_text().splitlines(), itertools.repeat("z"))
    finally:
        pathlib.Path(path).with_name("closed").touch()
"""
PIPELINE = """
modules: {find: {lines: text.txt, inputs: {word: inputs.word}}}
outputs: {line: find.line, count: find.count}
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    def start(name, mode, extra=""):
        blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S)
        (tmp_path / f"{name}.py").write_text("\n".join([*blocks, extra]))
        (info := tmp_path / f"{name}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[stagewise.backends]\n{name}={name}:LinesBackend")
        monkeypatch.syspath_prepend(tmp_path)
        (tmp_path / "text.txt").write_text("a cat\na dog\ncats")
        (tmp_path / "main.yaml").write_text(PIPELINE.replace("lines", name))
        return stagewise.Pipeline(tmp_path / "main.yaml", mode=mode)

    return start


@pytest.mark.parametrize("mode", ["serial", "parallel"])
def test_a_plug_in_streams(start, mode):
    with start(f"lines_{mode}", mode) as pipeline:
        chunks = list(pipeline.stream({"word": "cat"}))
        assert chunks == [{"line": "a cat\n"}, {"line": "cats"}, {"count": 2}]
        assert pipeline.infer({"word": "dog"}) == {"line": ["a dog\n"], "count": 1}


def test_a_cancel_reaches_a_plug_in_that_is_between_elements(start, tmp_path):
    with start("endless_lines", "parallel", ENDLESS) as pipeline:
        stream = pipeline.stream({"word": "dog"})
        assert next(stream) == {"line": "a dog"}
        stream.close()
        wait_until((tmp_path / "closed").exists)
        assert pipeline.stats()["workers"]["find"]["restarts"] == 0
