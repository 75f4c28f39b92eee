"""A variable's value shows as ${NAME} in everything that quotes a module."""

import json
import os
import signal

import pytest
from support.waiting import wait_until

import stagewise

SECRET = "hunter2/'s3cr\\et"
STAGES = """
import os
from urllib.parse import quote
class Leaky:
    def __init__(self, token, folder, **others):
        self.text = f"{token} {token!r} {quote(token, safe='')} {others}"
        if os.path.exists(os.path.join(folder, "broken")):
            raise ValueError(self.text)
    def __call__(self, x):
        raise ValueError(self.text * int(x) + " is the latest, True of 12345 at 250")
    def set_params(self, params):
        raise ValueError(self.text)
"""
HIDDEN = '${TOKEN} "${TOKEN}" ${TOKEN}'


@pytest.fixture
def start(bench, monkeypatch):
    variables = {"TOKEN": SECRET, "WORD": "test", "PIN": "1234", "FLAG": "True", "MS": "250"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    (bench.folder / "stages.py").write_text(STAGES)
    args = {"token": "${TOKEN}", "a": "${WORD}", "b": "id${PIN}", "c": "${FLAG}", "d": "${MS}"}
    module = {"python": "stages.py:Leaky", "inputs": {"x": "inputs.x"}, "outputs": ["y"]}
    modules = {"m": {**module, "args": bench.args | args, "worker": {}}}
    return lambda **keys: bench.start(modules, params={"g": "m"}, **keys)


def assert_hidden(text):
    assert HIDDEN in str(text) and "hunt" not in str(text) and "s3cr" not in str(text)


@pytest.mark.parametrize("mode", ["parallel", "serial"])
def test_errors_of_calls_and_of_set_params(start, mode):
    pipeline = start(mode=mode)
    with pytest.raises(stagewise.ModuleError) as caught:
        pipeline.infer({"x": 1})
    assert_hidden(caught.value)
    others = "{'a': '${WORD}', 'b': 'id${PIN}', 'c': True, 'd': 250}"
    assert f"{others} is the latest, True of 12345 at 250" in str(caught.value)
    with pytest.raises(stagewise.ModuleError, match="characters left out") as caught:
        pipeline.infer({"x": 1000})
    assert_hidden(caught.value)
    with pytest.raises(stagewise.InputError) as caught:
        pipeline.set_params("g", {"w": 1})
    assert_hidden(caught.value)


def test_errors_of_a_start_and_of_a_warmup(start, bench):
    with pytest.raises(stagewise.ConfigError, match="warmup") as caught:
        start(warmup=[{"x": 1}])
    assert_hidden(caught.value)
    (bench.folder / "broken").touch()
    with pytest.raises(stagewise.ConfigError, match="cannot build") as caught:
        start()
    assert_hidden(caught.value)


def test_a_worker_that_cannot_start_again(start, bench, caplog):
    pipeline = start()
    (bench.folder / "broken").touch()
    os.kill(pipeline.stats()["workers"]["m"]["pids"][0], signal.SIGKILL)
    assert_hidden(wait_until(lambda: pipeline.stats()["workers"]["m"]["problem"]))
    with pytest.raises(stagewise.UnavailableError) as caught:
        pipeline.infer({"x": 1})
    assert_hidden(caught.value)
    wait_until(lambda: "could not start" in caplog.text)
    assert_hidden(caplog.text)
    assert "hunter2" not in json.dumps(pipeline.describe())
