import json
import shutil

import numpy as np
import pytest
import yaml
from msgspec.structs import replace
from support.models import add_model

from stagewise.cli import main
from stagewise.executor.config.loader import load_graph
from stagewise.tuning.placements import Group, Placements, modules_to_place
from stagewise.tuning.rewrite import PipelineFile

WARMUP = [{"x": [1.0]}]


@pytest.fixture
def command(capfd):
    def run(*words, status=0):
        returned = main(list(map(str, words)))
        captured = capfd.readouterr()
        assert returned == status, captured.err
        return captured.err if status else captured.out

    return run


def test_plan(write, tmp_path, command):
    add_model(tmp_path / "add.onnx", shape=[1, 16])
    path = write({name: {"onnx": "add.onnx"} for name in "abc"})
    plan = json.loads(command("plan", path, "--json", "--passes"))
    (stage,) = plan["stages"]
    assert (stage["modules"], stage["sessions"]) == (["a", "b", "c"], 1)
    assert stage["worker"] in plan["workers"]
    assert plan["storage_groups"] == [{"tensors": ["inputs.x"]}, {"tensors": ["c.y"]}]
    sessions = {p["pass"]: [s["sessions"] for s in p["stages"]] for p in plan["passes"]}
    assert [sessions[name] for name in ("place", "merge", "fuse")] == [[1, 1, 1], [3], [1]]

    plain = json.loads(command("plan", path, "--json", "--no-optimize"))
    assert len({stage["worker"] for stage in plain["stages"]}) == 3
    serial = ("plan", path, "--mode", "serial")
    assert "'a', 'b', 'c' are fused" in command(*serial)
    assert "== after merge ==\nstages:\n  a, b, c  in serial" in command(*serial, "--passes")
    assert 'n2["fused(a, b, c)"]' in command(*serial, "--mermaid")
    assert 'n0 -> n2 [label="inputs.x"];' in command(*serial, "--dot")


def test_bench_names_the_slow_stage(write, command):
    slow = {"python": "nap", "args": {"seconds": 0.1}}
    path = write({"quick": {"python": "same"}, "slow": slow})
    figures = json.loads(command("bench", path, "-i", "x=[1]", "--seconds", 0.3, "--json"))
    assert figures["bottleneck"]["stage"] == "slow"
    assert figures["stages"]["slow"]["compute_ms"] >= 100
    assert 0 < figures["loaded"]["throughput"] <= 10
    assert 100 <= figures["alone"]["p50_ms"] <= figures["alone"]["p99_ms"]
    text = command("bench", path, "--seconds", 0.01, "--mode", "serial")
    assert all(word in text for word in ("p99 ms", "queue ms", "transfer ms", "bottleneck:"))


def test_bench_refuses_what_it_cannot_measure(write, tmp_path, command):
    def bench(path, *words, status):
        return command("bench", path, "--mode", "serial", *words, status=status)

    assert "not this one" in bench(write({"a": {"python": "fail"}}), status=1)
    assert "side effects" in bench(write({"a": {"python": "same", "stateful": True}}), status=2)
    path = write({"a": {"python": "same"}}, inputs=["x"])
    assert "no value can be made up for input 'x'" in bench(path, status=2)
    (tmp_path / "requests").write_text('{"x": [1]}\n{"z": 2}\n')
    assert "requests:2:" in bench(path, "--jsonl", tmp_path / "requests", status=2)


def test_tune_gives_a_waiting_module_more_replicas(write, tmp_path, command):
    write({"nap": {"python": "nap", "args": {"seconds": 0.1}}}, "inner.yaml")
    modules = {"first": {"python": "same", "worker": {"threads": 1}}}
    path = write(modules | {"nested": {"pipeline": "inner.yaml"}}, warmup=WARMUP)
    (out := tmp_path / "elsewhere").mkdir()
    command("tune", path, "-o", out / "tuned.yaml", "--seconds", 0.4, "--trials", 4)
    assert [file.name for file in out.iterdir()] == ["tuned.yaml"]
    graph = load_graph(out / "tuned.yaml")
    first, nap = graph.leaves()
    assert graph.workers[nap.worker].replicas > 1
    assert graph.workers[first.worker] == load_graph(path).workers["first"]
    assert graph.name == tmp_path.name


def test_tune_keeps_a_bound_or_says_that_it_cannot(write, tmp_path, command):
    path = write({"nap": {"python": "nap"}}, warmup=WARMUP)
    out = tmp_path / "tuned.yaml"
    tune = ("tune", path, "--seconds", 0.05, "--trials", 1, "-o")
    assert "no placement keeps the bound" in command(*tune, out, "--p99-ms", 5, status=1)
    assert not out.exists()
    command(*tune, out, "--p99-ms", 60_000)
    assert "a p99 of at most 60000 ms" in " ".join(out.read_text().replace("#", "").split())
    assert "being tuned" in command(*tune, path, status=2)


def test_tune_never_replicates_state_or_takes_a_special_worker(write):
    modules = {
        "a": {"python": "same", "stateful": True},
        "b": {"python": "same", "worker": {"replicas": 2}},
        "c": {"python": "same", "worker": {"env": {"A": "1"}}},
    }
    graph = load_graph(write(modules), mode="serial")
    assert list(modules_to_place(graph, replace_workers=False)) == ["a"]
    placements = Placements(modules_to_place(graph, replace_workers=True), {"main"}, 4)
    first = next(placements.starting_points())
    assert first == (Group("a", ("a",)), Group("main-2", ("b",), 4))
    assert first[1].name == "main-2"
    grown = next(placements.variations(first, {"a": 1.0, "main-2": 1.0}))
    assert [group.replicas for group in grown] == [1, 6]
    balanced = placements.balanced(placements.apart(), {"a": 1.0, "b": 1.0})
    assert [group.replicas for group in balanced] == [1, 2]


AWKWARD = """
inputs:
  x: {dtype: float32, shape: [1], default: {file: one.npy}}
  z:
  s: {dtype: string, shape: [2], default: [010, null!]}
workers: {007: {replicas: 1}}
params:
modules:
  no: &shared
    python: stages:echo
    inputs: {x: inputs.x}
    outputs: [010]
    worker: 007
    args:
      numbers: [1e-2, 010, 0x10, .inf, 1_000, 12:30, true, yes, ~, "5"]
      empty:
      secret: ${SECRET}
      text: !!str ${NUMBER}
      number: ${NUMBER}
      price: $$5
    files: {near: "${NEAR}/one.npy", far: "${FAR}/one.npy", up: ../$$ here/one.npy}
  other: {<<: *shared, outputs: [null]}
outputs: {a: no.010, b: other.null}
warmup: [{x: {file: ./one.npy}, z: 1}]
"""


def test_a_rewritten_file_means_the_same_from_another_folder(write, tmp_path, monkeypatch):
    home, out = tmp_path / "$ here", tmp_path / "deep" / "er"
    home.mkdir()
    out.mkdir(parents=True)
    shutil.copy(tmp_path / "stages.py", home)
    np.save(home / "one.npy", np.ones(1, np.float32))
    (home / "p.yaml").write_text(AWKWARD)
    for name, value in {"SECRET": "hunter2", "NUMBER": "12", "NEAR": ".", "FAR": home}.items():
        monkeypatch.setenv(name, str(value))

    before = load_graph(home / "p.yaml", mode="serial")
    text = PipelineFile(home / "p.yaml", "p", out).format((Group("w", ("no", "other"), 2),))
    (out / "tuned.yaml").write_text(text)
    after = load_graph(out / "tuned.yaml", mode="serial")

    assert "hunter2" not in text
    assert "${SECRET}" in text
    assert str(tmp_path) not in text
    assert list(after.workers) == ["w"]
    for name in ("name", "inputs", "outputs", "defaults", "warmup"):
        assert getattr(after, name) == getattr(before, name)
    for old, new in zip(before.leaves(), after.leaves(), strict=True):
        assert new.spec.target == f"{home}/stages.py:echo"
        assert replace(new.spec, folder=old.spec.folder, target=old.spec.target) == old.spec


def test_a_rewritten_file_finds_the_files_of_a_remote_module(tmp_path):
    keys = ("token_file", "tls_ca", "tls_cert", "tls_key")
    remote = {"target": "127.0.0.1:1", "model": "m"} | {key: f"keys/{key}" for key in keys}
    (path := tmp_path / "p.yaml").write_text(json.dumps({"modules": {"a": {"remote": remote}}}))
    text = PipelineFile(path, "p", tmp_path / "out").format(())
    moved = yaml.safe_load(text)["modules"]["a"]["remote"]
    assert moved == remote | {key: f"../keys/{key}" for key in keys}
