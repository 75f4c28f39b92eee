import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
import yaml
from onnx import helper
from support.models import port, save_model, text_model

import stagewise
from stagewise.cli import main
from stagewise.split.model import Model

# `a` skips to the end, and reaches the If and the Loop only from inside their bodies, as `w` does.
TANGLED = """
<ir_version: 10, opset_import: ["" : 18, "local" : 1]>
g (float[n, 2] x, float[n, 2] late, bool flag, float[1] unused)
    => (float[n, 2] y, float[n, 2] b, float[n, 2] late, float[2] w2)
    <float[2] w = {2, 3}, int64 trips = {3}>
{
    w2 = Mul(w, w)
    a = Mul(x, w2)
    b = local.Twice(a)
    dead = Exp(b)
    c = If(flag) <
        then_branch = t () => (float[n, 2] yes) { yes = Add(a, b) },
        else_branch = e () => (float[n, 2] no) { no = Sub(b, w) }>
    d = Loop(trips, "", c) <body = l (int64 i, bool go, float[n, 2] v) => (bool on, float[n, 2] u) {
        on = Identity(go)
        u = If(flag) <
            then_branch = t2 () => (float[n, 2] p) { p = Add(v, a) },
            else_branch = e2 () => (float[n, 2] q) { q = Add(v, w2) }>
    }>
    f = Add(d, late)
    y = Sub(f, a)
}
<domain: "local", opset_import: ["" : 18]>
Twice (p) => (q) { q = Add(p, p) }
"""
CHAIN = """
g (float[n, 4] x) => (float[n, 4] y) <float[1] w = {2}> {
    hidden = Mul(x, w)
    b = Sin(hidden)
    y = Cos(b)
}
"""


def split(model, *flags):
    return main(["split", str(model), "-o", str(model.parent / "out"), *map(str, flags)])


def modules(folder):
    return yaml.safe_load((folder / "out/pipeline.yaml").read_text())["modules"]


def assert_same_answers(model, requests, mode="serial"):
    whole = onnxruntime.InferenceSession(model)
    names = [output.name for output in whole.get_outputs()]
    with stagewise.Pipeline(model.parent / "out/pipeline.yaml", mode=mode) as pipeline:
        for request in requests:
            found = pipeline.infer(request)
            assert list(found) == names
            for name, expected in zip(names, whole.run(names, request), strict=True):
                np.testing.assert_allclose(found[name], expected, rtol=1e-4, strict=True)


def layers(path, widths, **save):
    random = np.random.default_rng(0)
    nodes, weights = [], {}
    for i, shape in enumerate(itertools.pairwise(widths)):
        weights[f"w{i}"] = random.random(shape, np.float32) / shape[0]
        nodes.append(helper.make_node("MatMul", [f"t{i}", f"w{i}"], [f"m{i}"]))
        nodes.append(helper.make_node("Abs", [f"m{i}"], [f"t{i + 1}"]))
    ports = [port("t0", shape=["n", widths[0]])], [port(f"t{i + 1}", shape=["n", widths[-1]])]
    return save_model(path, nodes, *ports, weights, **save)


@pytest.mark.parametrize(
    ("flags", "count", "mode"),
    [
        (["--stages", 2], 2, "parallel"),
        (["--stages", 6], 6, "serial"),
        (["--at", "d,a", "--at", "b"], 4, "serial"),
    ],
)
def test_skip_connections_and_control_flow_are_carried(tmp_path, flags, count, mode):
    model = text_model(tmp_path / "m.onnx", TANGLED)
    assert split(model, *flags) == 0
    assert [module["worker"] for module in modules(tmp_path).values()] == count * [{}]
    x, unused = np.arange(6, dtype=np.float32).reshape(3, 2), np.zeros(1, np.float32)
    requests = [{"x": x, "late": -x, "flag": np.array(f), "unused": unused} for f in (True, False)]
    assert_same_answers(model, requests, mode)


def test_the_cut_follows_cost_and_not_the_count_of_nodes(tmp_path):
    # Two large products, and then twenty that cost a ten-thousandth as much.
    model = layers(tmp_path / "m.onnx", [1024, 1024, 1024, *[4] * 20])
    assert split(model, "--stages", 2, "--shape", "t0=128x1024") == 0
    assert list(modules(tmp_path)["part2"]["inputs"]) in (["m0"], ["t1"])


def test_a_fusion_is_not_cut(tmp_path):
    weights = {"w": np.full((16, 16, 3, 3), 0.01, np.float32)}
    nodes = []
    for i in range(3):
        nodes.append(helper.make_node("Conv", [f"t{i}", "w"], [f"c{i}"], pads=[1] * 4))
        nodes.append(helper.make_node("Relu", [f"c{i}"], [f"t{i + 1}"]))
    ports = ([port(name, shape=[1, 16, 32, 32])] for name in ("t0", "t3"))
    assert split(save_model(tmp_path / "m.onnx", nodes, *ports, weights), "--stages", 3) == 0
    assert [list(m["inputs"]) for m in modules(tmp_path).values()] == [["t0"], ["t1"], ["t2"]]


@pytest.mark.parametrize("linked", [False, True])
def test_each_part_gets_only_its_own_external_weights(tmp_path, linked):
    model = layers(tmp_path / "m.onnx", [256] * 5, external=True)
    if linked:  # As in a model hub's cache.
        (tmp_path / "blobs").mkdir()
        for index, path in enumerate(list(tmp_path.glob("m.onnx*"))):
            path.symlink_to(path.rename(tmp_path / f"blobs/{index}"))
    assert split(model, "--at", "t1") == 0
    sizes = {path.name: path.stat().st_size for path in (tmp_path / "out").glob("*.data")}
    assert sizes == {"part1.onnx.data": 256 * 256 * 4, "part2.onnx.data": 3 * 256 * 256 * 4}
    assert_same_answers(model, [{"t0": np.ones((2, 256), np.float32)}])


def test_a_stale_recorded_shape_does_not_become_a_rule(tmp_path):
    proto = onnx.load(model := text_model(tmp_path / "m.onnx", CHAIN))
    proto.graph.value_info.append(port("hidden", shape=[1, 4]))
    onnx.save(proto, model)
    assert split(model, "--at", "hidden") == 0
    assert_same_answers(model, [{"x": np.ones((3, 4), np.float32)}])


def test_awkward_names_are_kept(tmp_path):
    names = ["no", "a,${HOME}/b.c:0", "010"]
    nodes = [helper.make_node("Sin", [a], [b]) for a, b in itertools.pairwise(names)]
    model = save_model(
        tmp_path / "m.onnx", nodes, [port("no", shape=[2])], [port("010", shape=[2])]
    )
    assert split(model, "--at", names[1]) == 0
    assert_same_answers(model, [{"no": np.ones(2, np.float32)}])


def test_an_old_model_whose_weights_are_inputs(tmp_path):
    text = """<ir_version: 3, opset_import: ["" : 9]>
    g (float[2] x, float[2] w = {1, 2}) => (float[2] y) { a = Add(x, w) y = Mul(a, w) }"""
    model = text_model(tmp_path / "m.onnx", text)
    assert split(model, "--stages", 2) == 0
    assert_same_answers(model, [{"x": np.ones(2, np.float32)}])


def test_a_random_tensor_is_drawn_once(tmp_path, capsys):
    text = """g (float[2] x) => (float[2] a, float[2] y) {
        r = RandomUniform <shape = [2]> () a = Add(x, r) y = Sub(a, r) }"""
    assert split(text_model(tmp_path / "m.onnx", text), "--at", "a") == 0
    assert "not compared, because random: a" in capsys.readouterr().out
    assert set(modules(tmp_path)["part2"]["inputs"]) == {"r", "a"}


def test_a_sequence_never_crosses_a_cut(tmp_path, capsys):
    text = """g (float[2] x) => (float[2] y) <int64 i = {1}> {
        s = SequenceConstruct(x, x) t = SequenceAt(s, i) y = Neg(t) }"""
    model = text_model(tmp_path / "m.onnx", text)
    assert (split(model, "--at", "s"), split(model, "--stages", 3)) == (2, 2)
    errors = capsys.readouterr().err
    assert "'s' would cross a cut" in errors
    assert "at most 2 parts" in errors
    assert split(model, "--stages", 2) == 0
    assert list(modules(tmp_path)["part2"]["inputs"]) == ["t"]


def test_a_real_sample_serves_where_a_made_up_one_fails(tmp_path, capsys):
    text = "g (float[6] x, int64[2] to) => (float[?, ?] y) { a = Reshape(x, to) y = Neg(a) }"
    model = text_model(tmp_path / "m.onnx", text)
    assert split(model, "--stages", 2) == 2
    assert "--sample" in capsys.readouterr().err
    np.savez(tmp_path / "s.npz", to=np.array([2, 3]))
    assert split(model, "--stages", 2, "--sample", tmp_path / "s.npz") == 0
    assert_same_answers(model, [{"x": np.ones(6, np.float32), "to": np.array([6, 1])}])


def test_parts_that_differ_from_the_whole_are_not_written(tmp_path, capsys, monkeypatch):
    save = Model.save

    def save_wrongly(self, part, path):
        part.graph[-1].op_type = "Tanh" if path.stem == "part2" else part.graph[-1].op_type
        save(self, part, path)

    monkeypatch.setattr(Model, "save", save_wrongly)
    assert split(text_model(tmp_path / "m.onnx", CHAIN), "--stages", 2) == 1
    assert "output 'y' of the parts differs" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--at", "hiden"], "did you mean 'hidden'?"),
        (["--at", "x"], "it is an input"),
        (["--at", "w"], "does not lie between"),
        (["--at", "y"], "nothing comes after it"),
        (["--at", "b,b"], "the same cut"),
        (["--stages", 4], "at most 3 parts"),
        (["--stages", 2, "--shape", "z=1x4"], "no input 'z'; it has: x"),
        (["--stages", 2, "--shape", "x=1x5"], "has shape [n, 4], which [1, 5] does not fit"),
        (["--stages", 2, "--shape", f"x={10**20}x4"], "too large"),
        (["--stages", 2, "--sample", __file__], "as a .npz file: it is not an archive"),
    ],
)
def test_a_mistake_is_explained(tmp_path, capsys, flags, message):
    assert split(text_model(tmp_path / "m.onnx", CHAIN), *flags) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_bad_file_is_explained(tmp_path, capsys):
    for name, content, reason in (("a", b"", "is empty"), ("b", b"some text", "not an ONNX model")):
        (tmp_path / name).write_bytes(content)
        assert split(tmp_path / name, "--stages", 2) == 2
        assert reason in capsys.readouterr().err
    model = layers(tmp_path / "m.onnx", [64] * 3, external=True)
    (tmp_path / "m.onnx.data").unlink()
    assert split(model, "--stages", 2) == 2
    assert "m.onnx.data" in capsys.readouterr().err


def test_no_file_is_overwritten_unasked_and_the_model_never(tmp_path, capsys):
    model = text_model(tmp_path / "m.onnx", CHAIN)
    mine = text_model(tmp_path / "out/part2.onnx", CHAIN)
    before = mine.read_bytes()
    assert split(model, "--stages", 2) == 2
    assert "pass --force" in capsys.readouterr().err
    assert main(["split", str(mine), "--stages", "2", "-o", str(mine.parent), "--force"]) == 2
    assert (mine.read_bytes(), list(mine.parent.iterdir())) == (before, [mine])
    assert split(model, "--stages", 2, "--force") == 0
    assert mine.read_bytes() != before


def test_a_cut_between_residual_blocks_unfuses_none_of_them(tmp_path):
    random, nodes, weights = np.random.default_rng(0), [], {}
    for i in range(4):
        weights[f"w{i}"] = random.random((32, 32, 1, 1), np.float32) / 32
        nodes.append(helper.make_node("Conv", [f"t{i}", f"w{i}"], [f"c{i}"]))
        nodes.append(helper.make_node("Add", [f"c{i}", f"t{i}"], [f"s{i}"]) if i else None)
        nodes.append(helper.make_node("Relu", [f"s{i}" if i else "c0"], [f"t{i + 1}"]))
    ports = [port("t0", shape=[1, 32, 4, 4])], [port("t4", shape=[1, 32, 4, 4])]
    model = save_model(tmp_path / "m.onnx", filter(None, nodes), *ports, weights)
    assert split(model, "--at", "t2") == 0
    assert_same_answers(model, [{"t0": random.random((1, 32, 4, 4), np.float32)}])

    def unfused_sums(path):
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
        onnxruntime.InferenceSession(path, options)
        return sum(n.op_type == "Add" for n in onnx.load(tmp_path / "optimised.onnx").graph.node)

    assert unfused_sums(tmp_path / "out/part2.onnx") <= unfused_sums(model)
