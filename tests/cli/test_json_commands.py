"""`dtype: json` on the command line."""

import json
import re

import numpy as np
import pytest
from support.servers import write_pipeline

from stagewise.cli import main

DOCS = """
    inputs: {x: {dtype: json}}
    modules:
      echo: {python: stages.py:echo, inputs: {x: inputs.x}, outputs: {y: {dtype: json}}}
      count: {python: count.py:count, inputs: {x: echo.y}, outputs: [n]}
    outputs: {y: echo.y, n: count.n}
    warmup: [{x: {a: [1]}}]
"""
COUNT = "def count(x):\n    assert type(x) in (dict, list, str)\n    return len(x)\n"
VALUES = [{"file": "é.npy"}, {"base64": 2**70}, [], [[1], "a"], "@a.npy"]


@pytest.fixture
def stagewise(capfd, tmp_path, monkeypatch):
    write_pipeline(tmp_path, "docs", DOCS)
    (tmp_path / "count.py").write_text(COUNT)
    monkeypatch.chdir(tmp_path)

    def run(command, *arguments):
        mode = ["--mode", "serial"] if command == "run" else []
        return main([command, "docs.yaml", *mode, *arguments]), *capfd.readouterr()

    return run


@pytest.mark.parametrize("value", VALUES, ids=range(len(VALUES)))
def test_run_reads_and_writes_the_value_itself(stagewise, tmp_path, value):
    text = json.dumps(value, ensure_ascii=False)
    (tmp_path / "x.json").write_text(text, "utf-8-sig")
    assert stagewise("run", "-i", "x=@x.json")[1].startswith(f"y: json\n{text}\nn: int64")
    status, out, _ = stagewise("run", "-i", f"x={text}", "--json", "-o", "out.npz")
    assert (status, json.loads(out)) == (0, {"y": value, "n": len(value)})
    with np.load("out.npz") as saved:
        assert json.loads(saved["y"].item()) == value


def test_a_bad_line_fails_alone(stagewise, tmp_path):
    deep = "[" * 65 + "]" * 65
    lines = [json.dumps({"x": value}) for value in VALUES]
    bad = ['{"x": [NaN]}', f'{{"x": {deep}}}', '{"x": ' + "[" * 100_000, '{"x": null}']
    (tmp_path / "in.jsonl").write_text("\n".join(bad + lines))
    status, out, _ = stagewise("run", "--jsonl", "in.jsonl")
    replies = list(map(json.loads, out.splitlines()))
    assert (status, [reply["y"] for reply in replies[4:]]) == (2, VALUES)
    for reply, cause in zip(replies, ["NaN", "64 deep", "too deeply", "missing"], strict=False):
        assert cause in reply["error"]["message"]


def test_check_plan_and_bench(stagewise):
    assert "x: json <- echo.y" in stagewise("check")[1]
    # The profiler gives a time only to a module that ran on the sample.
    assert re.search(r"'count' [0-9.]+ ms", stagewise("plan")[1])
    status, out, _ = stagewise("bench", "--seconds", "0.1", "--json")
    assert status == 0
    assert json.loads(out)["loaded"]["requests"] > 0


def test_a_bare_word_is_no_json(stagewise):
    status, _, err = stagewise("run", "-i", "x=word")
    assert status == 2
    assert "input 'x' is not valid JSON" in err
