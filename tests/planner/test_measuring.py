import os

import pytest
from support.models import add_model, lookup_model
from support.plans import layout, says

from stagewise import ConfigError
from stagewise.executor.config.loader import load_graph
from stagewise.executor.planning.helper import PlanningHelper
from stagewise.executor.planning.measure import measure
from stagewise.executor.planning.planner import make_plan
from stagewise.scheduler.passes.lower import lower

WARMUP = [{"x": [1.0, 2.0, 3.0]}]


def measured(path):
    graph = load_graph(path)
    with PlanningHelper() as helper:
        return measure(graph, lower(graph), helper)


def planned(path):
    return make_plan(load_graph(path), optimize=True, scratch=str(path.parent / "scratch"))


def test_computing_waiting_and_memory_are_told_apart(write, tmp_path):
    log = tmp_path / "log"
    write({"burn": {"python": "burn", "args": {"seconds": 0.01}}}, "inner.yaml")
    modules = {
        # On a busy machine the kernel counts some milliseconds of a sleep as queueing for a core.
        "nap": {"python": "nap", "args": {"seconds": 0.08}},
        "burn": {"python": "burn"},
        "rows": {"pipeline": "inner.yaml", "for_each": ["x"]},
        "hoard": {"python": "Hoard", "args": {"megabytes": 64, "log": str(log)}},
    }
    result = measured(write(modules, warmup=WARMUP))
    costs = result.costs
    assert costs["nap"].wait_s > 0.04
    assert costs["nap"].cpu_s < 0.015
    assert costs["burn"].cpu_s >= 0.02
    assert costs["rows/burn"].cpu_s >= 0.03
    assert result.waits(costs["nap"])
    assert not result.waits(costs["burn"])
    assert costs["hoard"].memory_bytes > 60 << 20 > costs["nap"].memory_bytes
    assert result.request_bytes == 24

    events, pids = zip(*map(str.split, log.read_text().splitlines()), strict=True)
    assert (events[0], events[-1]) == ("load", "close")
    (pid,) = set(map(int, pids))
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_python_code_never_sees_a_made_up_sample(write, tmp_path):
    add_model(tmp_path / "add.onnx", shape=["n"])
    logged = {"python": "Hoard", "args": {"log": str(tmp_path / "log")}}
    result = measured(write({"a": dict(logged), "b": {"onnx": "add.onnx"}, "c": dict(logged)}))
    assert list(result.costs) == ["b"]
    assert result.costs["b"].is_guess
    assert not (tmp_path / "log").exists()


@pytest.mark.parametrize("keys", [{"side_effects": True}, {"worker": {"env": {"A": "1"}}}])
def test_what_may_not_be_called_is_not_loaded_and_nor_is_the_code_after_it(write, tmp_path, keys):
    add_model(tmp_path / "add.onnx", shape=[3])
    logged = {"python": "Hoard", "args": {"log": str(tmp_path / "log")}}
    modules = {"a": {"python": "same"}, "b": logged | keys, "c": {"onnx": "add.onnx"}, "d": logged}
    assert list(measured(write(modules, warmup=WARMUP)).costs) == ["a", "c"]
    assert not (tmp_path / "log").exists()


@pytest.mark.parametrize("keys", [{}, {"worker": {}}])
def test_no_process_starts_when_nothing_depends_on_it(write, monkeypatch, keys):
    graph = load_graph(write({"a": {"python": "same", **keys}}, warmup=WARMUP if keys else []))
    monkeypatch.setattr(PlanningHelper, "ask", lambda *_: pytest.fail("the helper was asked"))
    assert layout(make_plan(graph, optimize=True, scratch="unused")) == {"a": 1}


@pytest.mark.parametrize(
    ("entry", "seconds", "words"),
    [
        ({"python": "crash"}, "100", "died, in 'a': it exited with status 7"),
        ({"python": "fail"}, "100", "not this one"),
        ({"python": "nap", "args": {"seconds": 1000}}, "0.2", "ran out of its 0.2 s"),
    ],
)
def test_trouble_means_the_safe_rule_and_models_are_still_fused(
    write, tmp_path, monkeypatch, entry, seconds, words
):
    monkeypatch.setenv("STAGEWISE_MEASURE_S", seconds)
    add_model(tmp_path / "add.onnx", shape=[3])
    modules = {"a": dict(entry), "b": {"python": "same"}}
    modules |= {name: {"onnx": "add.onnx", "worker": "w"} for name in "cd"}
    plan = planned(write(modules, warmup=WARMUP, workers={"w": {}}))
    assert layout(plan) == {"a": 1, "b": 1, "c+d": 1}
    assert says(plan, words)
    assert plan.root.stages[-1].steps[0].parts == ("c", "d")


def test_a_made_up_sample_that_fails_is_no_error(write, tmp_path, capfd):
    lookup_model(tmp_path / "one.onnx", table=[5.0])
    plan = planned(write({"a": {"onnx": "one.onnx"}}, inputs=["x"]))
    assert layout(plan) == {"a": 1}
    assert says(plan, "'a' is not measured", "made-up")
    assert capfd.readouterr() == ("", "")


def test_a_bad_time_limit_is_named(write, monkeypatch):
    monkeypatch.setenv("STAGEWISE_MEASURE_S", "soon")
    with pytest.raises(ConfigError, match=r"STAGEWISE_MEASURE_S .* 'soon'"):
        planned(write({"a": {"python": "same"}}))


def test_a_second_start_measures_nothing_until_something_changes(write, tmp_path):
    add_model(tmp_path / "add.onnx", shape=["n"])
    path = write({"same": {"python": "same"}, "add": {"onnx": "add.onnx"}}, warmup=WARMUP)
    first, text = measured(path), path.read_text()

    def is_measured_again():
        graph = load_graph(path, mode="serial")
        try:
            assert measure(graph, lower(graph), helper=None) == first
        except AttributeError:
            return True
        return False

    assert set(first.costs) == {"same", "add"} and not is_measured_again()
    path.write_text(text.replace("3.0", "4.0"))
    assert is_measured_again()
    path.write_text(text)
    add_model(tmp_path / "add.onnx", 2.0, shape=["n"])
    assert is_measured_again()
    add_model(tmp_path / "add.onnx", shape=["n"])
    assert not is_measured_again()
    with open(tmp_path / "stages.py", "a") as code:
        code.write("# An edit.\n")
    assert is_measured_again()
