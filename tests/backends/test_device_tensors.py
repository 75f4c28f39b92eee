"""Tensors stay on a plug-in's device inside a stage, and each copy to the host is counted."""

import gc
import os
from pathlib import Path

import numpy as np
import pytest
from support import toy_device
from support.monitoring import scrape
from support.servers import Server

import stagewise

X = np.float32([1, 2])


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    (info := tmp_path / "toy-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: toy\nVersion: 1\n")
    entry = "[stagewise.backends]\ntoy=support.toy_device:ToyBackend"
    (info / "entry_points.txt").write_text(entry)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(Path(toy_device.__file__).parents[1])
    toy_device.crossings.clear()


def toy(amount, x="inputs.x", **keys):
    return {"toy": amount, "inputs": {"x": x}, **keys}


def python(name, x="inputs.x", **keys):
    target = f"support.toy_device:{name}"
    return {"python": target, "inputs": {"x": x}, "outputs": ["y"], "device_tensors": True, **keys}


def on_host(name, x, **keys):
    return python(name, x, device_tensors=False, **keys)


def chain(**keys):
    return {"a": toy(1), "b": python("double", "a.y", **keys), "c": toy(10, "b.y")}


def copies(pipeline):
    return pipeline.stats()["memory"]["device_to_host_copies"]


def check(bench, modules, expected, *, down, up, x=X):
    """The count is compared with what the device itself saw."""
    pipeline = bench.start(modules, {name: f"{name}.y" for name in expected}, mode="serial")
    results = pipeline.infer({"x": x})
    assert {name: np.asarray(value).tolist() for name, value in results.items()} == expected
    assert copies(pipeline) == toy_device.crossings.count("down") == down
    assert toy_device.crossings.count("up") == up
    return pipeline


def test_a_chain_copies_only_its_output(bench):
    pipeline = check(bench, chain(), {"c": [14, 16]}, down=1, up=1)
    assert pipeline.stats()["memory"]["device_to_host_bytes"] == X.nbytes


def test_without_the_planner_every_tensor_goes_through_the_host(bench):
    with stagewise.Pipeline(bench.write(chain()), mode="serial", optimize=False) as pipeline:
        assert pipeline.infer({"x": X})["y"].tolist() == [14, 16]
        assert copies(pipeline) == 3 and toy_device.crossings == ["up", "down"] * 3


def test_readers_on_the_host_and_an_output_share_one_copy(bench):
    modules = {**chain(), "s": on_host("total", "a.y"), "t": on_host("total", "a.y")}
    check(bench, modules, {"a": [2, 3], "c": [14, 16], "s": 5, "t": 5}, down=2, up=1)


def test_an_output_that_is_not_asked_for_is_not_copied(bench):
    pipeline = bench.start(chain(), {"a": "a.y", "c": "c.y"}, mode="serial")
    assert list(pipeline.infer({"x": X}, outputs=["c"])) == ["c"]
    assert copies(pipeline) == 1


def test_a_write_to_an_input_reaches_no_other_reader(bench):
    modules = {**chain(), "again": python("double", "a.y"), "d": toy(0, "a.y")}
    check(bench, modules, {"c": [14, 16], "again": [4, 6], "d": [2, 3]}, down=3, up=1)


def test_a_copy_that_shares_its_memory_is_refused(bench):
    pipeline = bench.start({"a": python("shallow"), "b": python("double", "a.y")}, mode="serial")
    with pytest.raises(stagewise.ModuleError, match="deepcopy of a Shallow must copy its memory"):
        pipeline.infer({"x": X})


@pytest.mark.parametrize(
    ("middle", "expected", "down", "up"),
    [
        (toy(1, "a.y", options={"number": 1}), [13, 14], 3, 3),
        (on_host("same", "a.y"), [12, 13], 2, 2),
        (python("same", "a.y"), [12, 13], 1, 1),
        (python("backwards", "a.y"), [13, 12], 2, 2),
        (python("total", "a.y"), 15, 2, 2),
    ],
    ids=["another device", "no key", "passed on", "strided", "read as an array"],
)
def test_what_goes_through_the_host(bench, middle, expected, down, up):
    check(bench, {**chain(), "b": middle}, {"c": expected}, down=down, up=up)


@pytest.mark.parametrize(("x", "expected"), [(np.float32(1), 14), (X[:0], [])])
def test_scalars_and_empty_tensors(bench, x, expected):
    check(bench, chain(), {"c": expected}, down=1, up=1, x=x)


@pytest.mark.parametrize("name", ["halves", "each"])
def test_the_elements_of_a_sequence_or_a_stream_are_copied(bench, name):
    outputs = {"y": {"sequence": True}} if name == "halves" else ["y"]
    check(bench, {"a": python(name, outputs=outputs)}, {"a": [[1], [2]]}, down=2, up=1)


def test_a_condition_is_copied_and_a_skipped_chain_copies_nothing(bench):
    modules = {"large": python("is_large"), **chain(), "a": toy(1, when="large.y")}
    pipeline = bench.start(modules, mode="serial")
    assert pipeline.infer({"x": X}).get("y") is None and copies(pipeline) == 1
    assert pipeline.infer({"x": X * 10})["y"].tolist() == [32, 52] and copies(pipeline) == 3


def test_a_module_with_a_condition_starts_a_stage_of_its_own(bench):
    modules = {"large": python("is_large"), **chain(when="not large.y")}
    check(bench, modules, {"c": [14, 16]}, down=3, up=3)


def test_a_batch_is_copied_once_for_all_its_calls(bench):
    batch = {"max_size": 3, "max_wait_ms": 60_000}
    pipeline = bench.start({"a": toy(1, batch=batch)}, mode="serial")
    tickets = [pipeline.run({"x": np.float32([[n]])}) for n in range(3)]
    assert [pipeline.get_output(t)["y"].item() for t in tickets] == [1, 2, 3]
    assert copies(pipeline) == 1 and toy_device.crossings == ["up", "down"]


def test_a_declared_type_is_checked_without_a_copy(bench):
    modules = {"a": python("double", outputs={"y": {"shape": [3]}}), "b": toy(1, "a.y")}
    pipeline = bench.start(modules, mode="serial")
    with pytest.raises(stagewise.ModuleError, match=r"'a'.* must have shape \[3\], but has \[2\]"):
        pipeline.infer({"x": X})
    assert copies(pipeline) == 0


def test_a_failure_frees_the_devices_memory_at_once(bench):
    pipeline = bench.start(chain(), mode="serial")
    gc.collect()
    gc.disable()
    try:
        with pytest.raises(stagewise.ModuleError, match="'b' raised: ValueError: it is negative"):
            pipeline.infer({"x": X - 9})
        assert not toy_device.live and copies(pipeline) == 0
        assert pipeline.infer({"x": X})["y"].tolist() == [14, 16]
        assert not toy_device.live
    finally:
        gc.enable()


def test_workers_share_a_stage_and_a_retry_starts_from_the_host(bench):
    pipeline = bench.start({**chain(), "b": python("die_once", "a.y", args=bench.args)})
    assert pipeline.infer({"x": X})["y"].tolist() == [14, 16]
    stats = pipeline.stats()
    assert list(stats["stages"]) == ["a+b+c"] and stats["workers"]["a"]["restarts"] == 1
    assert copies(pipeline) == 1


def test_a_server_shows_the_counts_to_clients_and_in_its_metrics(bench, monkeypatch):
    folders = bench.folder, Path(toy_device.__file__).parents[1]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, folders)))
    with Server(bench.write(chain(), name="talk", mode="serial"), "--http-port", 0) as server:
        pipeline = server.client().pipeline("talk")
        assert pipeline.infer({"x": X})["y"].tolist() == [14, 16]
        value = scrape(server)
        assert copies(pipeline) == value("device_to_host_copies_total") == 1
        assert value("device_to_host_bytes_total") == X.nbytes


def test_the_key_is_only_for_python_modules(bench):
    with pytest.raises(stagewise.ConfigError, match="`device_tensors` is for Python modules"):
        bench.start({"a": toy(1, device_tensors=True)}, mode="serial")
