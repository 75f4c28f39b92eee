"""What goes to a node, and what the node makes of it. None of this needs Ray."""

import os
import shutil
from pathlib import Path

import pytest
from msgspec import msgpack
from support.behaviour import module
from support.models import add_model

from stagewise import ConfigError
from stagewise.executor.config.loader import load_graph
from stagewise.executor.drivers.ray import shipping
from stagewise.executor.drivers.ray.file_cache import FileCache, Manifest
from stagewise.executor.drivers.ray.needs import check_fit
from stagewise.executor.drivers.ray.shipping import Bundle, Bundles
from stagewise.executor.planning.planner import make_plan
from stagewise.executor.worker.setup import Setup
from stagewise.scheduler.machine.events import Start


@pytest.fixture(autouse=True)
def node_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("STAGEWISE_CACHE_DIR", str(folder := tmp_path_factory.mktemp("node")))
    return folder / "shipped"


def fill(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return str(folder)


def names_in(bundle):
    return set(msgpack.decode(bundle.manifest, type=Manifest).digests)


def deliver(bundle, chunks):
    file_cache = FileCache()
    assert not file_cache.look_for(bundle.manifest)
    for chunk in chunks:
        file_cache.receive(*chunk)
    file_cache.seal(bundle.manifest)
    return file_cache


def test_a_stage_folder_goes_without_secrets_environments_and_large_files(tmp_path, monkeypatch):
    large = bytes(2 << 20)
    wanted = {"a.py": b"a", "lib/b.py": large, "lib/words.txt": b""}
    fill(tmp_path, {".env": b"", "env/pyvenv.cfg": b"", "env/c.py": b"", "video.mp4": large})
    fill(tmp_path, wanted)
    (tmp_path / "lib" / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    assert names_in(Bundle("code", str(tmp_path))) == set(wanted)
    monkeypatch.setattr(shipping, "_MOST_CODE_FILES", 2)
    with pytest.raises(ConfigError, match="a folder of their own"):
        Bundle("code", str(tmp_path))


def test_files_arrive_whole_and_are_found_again(tmp_path, monkeypatch):
    monkeypatch.setattr(shipping, "_CHUNK_BYTES", 3)
    files = {"empty": b"", "deep/.long": b"0123456789"}
    bundle = Bundle("data", folder := fill(tmp_path / "data", files))
    assert FileCache().look_for(bundle.manifest)
    chunks = list(bundle.chunks())
    shutil.rmtree(folder)
    assert not bundle.can_be_sent()
    copy = Path(deliver(bundle, reversed(chunks)).find("data", folder))
    assert {name: (copy / name).read_bytes() for name in files} == files
    assert FileCache().look_for(bundle.manifest)
    (copy / "empty").unlink()
    assert not FileCache().look_for(bundle.manifest)


def test_an_old_bundle_is_removed_unless_a_replica_uses_it(tmp_path, node_cache):
    def ship(text):
        bundle = Bundle("code", fill(tmp_path, {"a.py": text}))
        fill(tmp_path, {"a.py": b"edited"})
        return Path(deliver(bundle, bundle.chunks()).find("code", str(tmp_path)))

    used = ship(b"first")
    (unused := node_cache / "unused").mkdir()
    for entry in (used, unused):
        os.utime(entry, (0, 0))
    assert {ship(b"second"), used} == set(node_cache.iterdir())
    assert (used / "a.py").read_bytes() == b"first"


def test_a_cluster_plan_has_no_use_for_the_servers_cores_or_devices(bench, monkeypatch):
    add_model(bench.folder / "add.onnx", external=True)
    modules = {
        "installed": {**module(""), "python": "support.behaviour_stages:identity", "worker": "gpu"},
        "model": {
            "onnx": "add.onnx",
            "inputs": {"x": "installed.y"},
            "options": {"providers": ["CUDAExecutionProvider"]},
            "worker": "gpu",
        },
        "free": module("identity", {"x": "model.y"}),
    }
    config = bench.write(modules, workers={"gpu": {"device": "cuda:0"}}, cluster={"ray": "auto"})
    graph, plans = load_graph(config), []
    for cores in (1, 64):
        monkeypatch.setattr(
            "stagewise.executor.planning.planner.cpu_budget", lambda cores=cores: cores
        )
        plans.append(make_plan(graph, optimize=True, scratch=str(bench.folder / "scratch")))
    assert plans[0] == plans[1]
    bundles = Bundles().needed_by(Setup.of(plans[0], Start(1, "gpu", 0, {})))
    assert [names_in(bundle) for bundle in bundles] == [{"add.onnx", "add.onnx.data"}]


def test_needs_that_fit_one_by_one_but_not_together_are_refused():
    nodes = [{"CPU": 4, "ssd": 1}, {"CPU": 4, "GPU": 1}]
    check_fit({"a": (2, {"CPU": 3}), "b": (10, {"CPU": 0.2, "GPU": 0.1})}, nodes)
    with pytest.raises(ConfigError, match="'a', 'b' need 9 CPU in all, but the cluster has 8"):
        check_fit({"a": (2, {"CPU": 3}), "b": (1, {"CPU": 3})}, nodes)
    with pytest.raises(ConfigError, match="no one node has all of that"):
        check_fit({"a": (1, {"ssd": 1, "GPU": 1})}, nodes)
