import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from onnx.helper import make_graph, make_node
from support.backends import inspect, load
from support.models import add_model, matmul_model, port, save_model

from stagewise import ConfigError
from stagewise.executor.backends import cache
from stagewise.executor.backends.onnx import runtime

X = np.ones((1, 600), "f")
packed = pytest.mark.skipif(not runtime.can_save_packed(), reason="needs ONNX Runtime 1.32")


def scaling_model(path, scale, **save):
    return matmul_model(path, np.eye(600, dtype="f") * scale, **save)


def scale_of(path, **fields):
    return load("onnx", path, **fields)(x=X)["y"][0, 0]


def entries(folder):
    return sorted(path.parent for path in folder.glob("*/model.onnx"))


def families():
    random = np.random.default_rng(0)

    def normal(*shape):
        return random.normal(0, 0.1, shape).astype("f")

    def branch(name):
        return make_graph([make_node("MatMul", ["x", "w"], [name])], name, [], [port(name)])

    yield (
        "gemm",
        [make_node("Gemm", ["x", "w", "b"], ["y"], transB=1)],
        normal(3, 600),
        {"w": normal(600, 600), "b": normal(600)},
    )
    yield (
        "tied",
        [make_node("MatMul", ["x", "w"], ["h"]), make_node("Gemm", ["h", "w"], ["y"], transB=1)],
        normal(3, 600),
        {"w": normal(600, 600)},
    )
    yield (
        "conv",
        [make_node("Conv", ["x", "w"], ["h"]), make_node("Relu", ["h"], ["y"])],
        normal(1, 192, 5, 5),
        {"w": normal(192, 192, 3, 3)},
    )
    yield (
        "deconv",
        [make_node("ConvTranspose", ["x", "w"], ["y"])],
        normal(1, 192, 3, 3),
        {"w": normal(192, 192, 3, 3)},
    )
    for op, gates in (("LSTM", 4), ("GRU", 3)):
        weights = {"w": normal(1, gates * 256, 256), "r": normal(1, gates * 256, 256)}
        yield (
            op,
            [make_node(op, ["x", "w", "r"], ["y"], hidden_size=256)],
            normal(3, 1, 256),
            weights,
        )
    nodes = [
        make_node("DynamicQuantizeLinear", ["x"], ["q", "scale", "zero"]),
        make_node("MatMulInteger", ["q", "w", "zero"], ["h"]),
        make_node("Cast", ["h"], ["y"], to=1),
    ]
    yield "quantized", nodes, normal(3, 1100), {"w": random.integers(-9, 9, (1100, 1100), np.int8)}
    nodes = [
        make_node("ReduceMax", ["x"], ["top"], keepdims=0),
        make_node("Cast", ["top"], ["go"], to=9),
        make_node("If", ["go"], ["y"], then_branch=branch("a"), else_branch=branch("b")),
    ]
    yield "subgraph", nodes, normal(3, 600), {"w": normal(600, 600)}


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("family", list(families()), ids=lambda family: family[0])
def test_a_cached_model_gives_the_same_bits(tmp_path, cache_folder, family, external):
    _, nodes, x, weights = family
    ports = [port("x", shape=x.shape)], [port("y")]
    path = save_model(tmp_path / "m.onnx", nodes, *ports, weights, external=external)
    plain = runtime.library().InferenceSession(path, providers=["CPUExecutionProvider"])
    loaded = load("onnx", path)
    assert len(entries(cache_folder)) == 1
    assert np.array_equal(loaded(x=x)["y"], plain.run(None, {"x": x})[0])


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="reads Linux's list of mappings")
@packed
def test_replicas_map_the_entry_and_outlive_it(tmp_path, cache_folder):
    loaded = load("onnx", scaling_model(tmp_path / "m.onnx", 2))
    assert str(entries(cache_folder)[0] / "weights.bin") in Path("/proc/self/maps").read_text()
    shutil.rmtree(cache_folder)
    assert (loaded(x=X)["y"] == 2).all()


def test_the_key_is_content_options_and_machine(tmp_path, cache_folder, monkeypatch):
    path = scaling_model(tmp_path / "m.onnx", 2, external=True)
    assert scale_of(path) == 2
    shutil.copytree(tmp_path, tmp_path / "copy", ignore=shutil.ignore_patterns("cache"))
    assert scale_of(tmp_path / "copy" / "m.onnx") == 2 and len(entries(cache_folder)) == 1
    assert scale_of(scaling_model(path, 3, external=True)) == 3
    assert scale_of(path, options={"session": {"session.disable_quant_qdq": 1}}) == 3
    monkeypatch.setattr(runtime, "machine", lambda: ("another processor",))
    assert scale_of(path) == 3 and len(entries(cache_folder)) == 4


def test_an_unchanged_file_is_hashed_once(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_SETTLED_NS", 0)
    hashed, hash_file = [], cache._hash_file
    monkeypatch.setattr(cache, "_hash_file", lambda path: hashed.append(path) or hash_file(path))
    path = scaling_model(tmp_path / "m.onnx", 2)
    before = path.stat()
    assert scale_of(path) == 2 and hashed.count(str(path)) == 1
    hashed.clear()
    assert scale_of(path) == 2 and hashed == []
    os.utime(scaling_model(path, 3), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert scale_of(path) == 3


@pytest.mark.parametrize("pattern", ["*/weights.bin", "*/model.onnx", "*/manifest", "*.note"])
@pytest.mark.parametrize("damage", [lambda data: bytes(len(data)), lambda data: data[:9]])
def test_a_corrupt_entry_is_made_again(tmp_path, cache_folder, pattern, damage):
    path = scaling_model(tmp_path / "m.onnx", 2)
    inspect("onnx", path)
    damaged = {file: damage(file.read_bytes()) for file in cache_folder.glob(pattern)}
    for file, data in damaged.items():
        file.write_bytes(data)
    assert scale_of(path) == 2
    assert damaged and all(file.read_bytes() != data for file, data in damaged.items())


def test_concurrent_starts_leave_one_entry(tmp_path, cache_folder):
    path = scaling_model(tmp_path / "m.onnx", 2)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(scale_of, [path] * 4)) == [2] * 4
    assert [each for each in cache_folder.iterdir() if each.is_dir()] == entries(cache_folder)
    assert len(entries(cache_folder)) == 1


def test_a_folder_that_cannot_be_written_is_harmless(tmp_path, monkeypatch):
    path = scaling_model(tmp_path / "m.onnx", 2)
    # Under a file, since permissions do not stop root.
    monkeypatch.setenv("STAGEWISE_CACHE_DIR", str(path / "cache"))
    assert scale_of(path) == 2


def test_the_size_is_bounded_by_dropping_the_least_used(tmp_path, cache_folder, monkeypatch):
    paths = [scaling_model(tmp_path / f"{scale}.onnx", scale) for scale in (1, 2, 3)]
    inspect("onnx", paths[0])
    (kept,) = entries(cache_folder)
    limit_mb = int(cache.size_of(kept) * 2.5) >> 20
    monkeypatch.setenv("STAGEWISE_CACHE_MAX_MB", str(limit_mb))
    (abandoned := cache_folder / "scratch-killed").mkdir()
    os.utime(abandoned, (0, 0))
    assert [scale_of(paths[index]) for index in (1, 0, 2)] == [2, 1, 3]
    assert len(entries(cache_folder)) == 2 and kept.exists() and not abandoned.exists()
    assert sum(map(cache.size_of, cache_folder.iterdir())) <= limit_mb << 20


@pytest.mark.parametrize("limit", ["0", "1", pytest.param("2", marks=packed)])
def test_a_model_over_the_limit_runs_uncached(tmp_path, cache_folder, monkeypatch, limit):
    monkeypatch.setenv("STAGEWISE_CACHE_MAX_MB", limit)
    assert scale_of(scaling_model(tmp_path / "m.onnx", 2)) == 2 and not entries(cache_folder)


def test_a_bad_limit_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("STAGEWISE_CACHE_MAX_MB", "1GB")
    with pytest.raises(ConfigError, match="STAGEWISE_CACHE_MAX_MB"):
        load("onnx", add_model(tmp_path / "m.onnx"))


def test_a_small_model_never_touches_the_cache(tmp_path, cache_folder):
    assert scale_of(add_model(tmp_path / "m.onnx")) == 2 and not cache_folder.exists()
