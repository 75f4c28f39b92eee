import shutil

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace
from onnx import defs
from support.backends import AllocatingCall, Loaded, floats, inspect
from support.models import add_model, lookup_model, matmul_model, text_model, unary_model

from stagewise import ConfigError, InputError, ModuleError
from stagewise.backends import TensorType
from stagewise.executor.backends.fusion import fuse
from stagewise.executor.backends.onnx import opsets
from stagewise.executor.backends.onnx.fused import FusedInstance
from stagewise.scheduler.graph import Module


class Chain:
    """Modules to fuse. Each reads the one before, unless told otherwise."""

    def __init__(self, folder):
        self.folder, self.modules = folder, []

    def add(self, name, model, inputs=None, opset=18, **fields):
        if isinstance(model, str):
            header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>'
            model = text_model(self.folder / f"{name}.onnx", header + model)
        inputs = inputs or {"x": f"{self.modules[-1].name}.y" if self.modules else "inputs.x"}
        spec, signature = inspect("onnx", model, name=name, **fields)
        self.modules.append(Module(spec, signature, {p: (s,) for p, s in inputs.items()}))
        return self

    def fuse(self, *outputs):
        outputs = outputs or [f"{self.modules[-1].name}.y"]
        module = fuse(self.modules, outputs, str(self.folder / "spare"))
        # As it reaches a worker.
        self.fused = msgspec.msgpack.decode(msgspec.msgpack.encode(module), type=Module)
        return Loaded(self.fused.spec, self.fused.signature)

    def check(self, inputs, *outputs):
        """One session, with no falling back, gives what the modules give apart."""
        values = dict(inputs)
        for module in self.modules:
            feed = {port: values[source] for port, (source,) in module.inputs.items()}
            for port, value in Loaded(module.spec, module.signature).run(feed).items():
                values[f"{module.name}.{port}"] = value
        loaded = self.fuse(*outputs)
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(FusedInstance, "_run_parts")
            results = loaded.run(inputs)
        assert list(results) == list(loaded.signature.outputs)
        for source, result in results.items():
            np.testing.assert_array_equal(result, values[source], strict=True)
        return loaded


@pytest.fixture
def chain(tmp_path):
    return Chain(tmp_path)


def test_the_fused_module_is_named_by_sources(chain, tmp_path):
    path = add_model(tmp_path / "m.onnx", shape=["n"])
    chain.add("a", path).add("outer/b", path)
    join = "g (float[n] x, float[n] z) => (float[n] y) { y = Mul(x, z) }"
    chain.add("c", join, {"x": "outer/b.y", "z": "other.out.0"})
    inputs = {"inputs.x": np.ones(40_000, "f"), "other.out.0": np.full(40_000, 2, "f")}
    loaded = chain.check(inputs, "a.y", "c.y")
    assert chain.fused.inputs == {source: (source,) for source in inputs}
    result = loaded.instance.run(inputs, call := AllocatingCall("a.y", "c.y"))
    assert result["c.y"] is call.allocated["c.y"] and (result["c.y"] == 6).all()


def test_names_clash_in_subgraphs_functions_and_axes(chain):
    for name, op in (("a", "Neg"), ("b", "Exp")):
        chain.add(
            name,
            f"""g (float[n] x) => (float[m] y) <bool yes = {{1}}, float[m] t> {{
                [same] t = Concat<axis = 0>(x, x)
                top = ReduceMax<keepdims = 0>(x)
                go = Cast<to = 9>(top)
                y = If(go) <then_branch = g1 () => (float[m] r) {{ r = local.F(t) }},
                            else_branch = g2 () => (float[m] r) {{ r = Abs(t) }}>
            }}
            <domain: "local", opset_import: ["" : 18]> F (p) => (q) {{ q = {op}(p) }}""",
        )
    chain.check({"inputs.x": floats(1, 2, 3)})


def test_a_wrong_annotation_is_not_folded_into_the_next_module(chain):
    chain.add("a", "g (float[?] x) => (float[2] y) { y = Unique(x) }")
    chain.add("b", "g (float[?] x) => (int64[1] y) { y = Shape(x) }")
    chain.check({"inputs.x": floats(1, 2, 3)})


def test_sequences_strings_and_passed_through_inputs(chain):
    chain.add("a", "g (float[n] x) => (seq(float[]) y, float[n] x) { y = SequenceConstruct(x, x) }")
    chain.add("b", "g (seq(float[]) x) => (float[?] y) { y = ConcatFromSequence<axis = 0>(x) }")
    chain.add("c", "g (float[n] x) => (string[n] y) { y = Cast<to = 8>(x) }")
    chain.check({"inputs.x": floats(1, 2)}, "c.y", "a.x")


def test_a_cast_at_the_boundary_still_rounds(chain):
    for name, (source, target, code) in {
        "a": ("float", "bfloat16", 16),
        "b": ("bfloat16", "double", 11),
        "c": ("double", "float", 1),
        "d": ("float", "int32", 6),
        "e": ("int32", "float", 1),
    }.items():
        chain.add(name, f"g ({source}[n] x) => ({target}[n] y) {{ y = Cast<to = {code}>(x) }}")
    chain.check({"inputs.x": floats(1.7, 1001.3)})


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, "y = Relu(x)"),
        (9, "t = Unsqueeze<axes = [0, 2]>(x) y = Squeeze<axes = [0]>(t)"),
        (11, "y = ReduceSum<axes = [1]>(x)"),
        (11, "y = ReduceMean<axes = [-1], keepdims = 0>(x)"),
        (13, "y = ReduceMax(x)"),
        (11, "y = Softmax<axis = -1>(x)"),
        (11, "y, rest = Split<axis = 1, split = [1, 2]>(x)"),
        (13, "s = Shape(x) y = Reshape(x, s)"),
    ],
)
def test_older_opsets_are_converted(chain, opset, body):
    chain.add("a", f"g (float[2, 3, 4] x) => (float[] y) {{ {body} }}", opset=opset)
    chain.add("b", "g (float[] x) => (float[] y) { y = Neg(x) }", opset=21)
    chain.check({"inputs.x": np.arange(24, dtype="f").reshape(2, 3, 4) - 5})


def test_steady_operators_kept_their_attributes_and_inputs():
    for name, since in opsets.STEADY_SINCE.items():
        versions = [v for v in range(max(since, 7), opsets.LAST_CHECKED + 1) if defs.has(name, v)]
        first, last = (defs.get_schema(name, version) for version in (versions[0], versions[-1]))
        assert last.min_input <= first.min_input and last.max_input >= first.max_input, name
        for key, attribute in first.attributes.items():
            if attribute.default_value.type:
                assert last.attributes[key].default_value == attribute.default_value, (name, key)
        assert first.attributes.keys() <= last.attributes.keys(), name


def test_models_that_each_quantize_keep_their_own_rounding(chain, tmp_path):
    def rounding(step):
        return f"""g (float[n] x) => (float[n] y) <float s = {{{step}}}, uint8 z = {{128}}>
            {{ q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }}"""

    chain.add("a", rounding(0.1)).add("b", "g (float[n] x) => (float[n] y) { y = Neg(x) }")
    chain.check({"inputs.x": floats(-1.23, 7.77)})
    with pytest.raises(ConfigError, match="'c' and 'd' both quantize"):
        Chain(tmp_path).add("c", rounding(0.1)).add("d", rounding(0.7)).fuse()


def test_models_that_each_cast_to_float16_keep_their_own_rounding(chain):
    mixed = """g (float[n] x) => (float[n] y)
        { half = Cast<to = 10>(x) sine = Sin(half) y = Cast<to = 1>(sine) }"""
    with pytest.raises(ConfigError, match="'a' and 'b' both cast to float16"):
        chain.add("a", mixed).add("b", mixed).fuse()


def test_an_integer_quotient_is_not_merged_into_a_product(chain):
    chain.add("a", "g (int64[n] x) => (int64[n] y) <int64 k = {1}> { y = Div(k, x) }")
    chain.add("b", "g (int64[n] x) => (int64[n] y) <int64 k = {100}> { y = Mul(x, k) }")
    with pytest.raises(ConfigError, match=r"'a\.y' may be an integer quotient"):
        chain.fuse()


def test_reasons_not_to_fuse(tmp_path):
    plain = add_model(tmp_path / "plain.onnx")
    half = unary_model(tmp_path / "half.onnx", "Exp", dtype="float16")
    softmax = "g (float[2, 3, 4] x) => (float[] y) { y = Softmax<axis = 1>(x) }"
    options = {"session": {"session.disable_quant_qdq": "1"}}
    timed = Chain(tmp_path).add("a", plain).add("b", plain)
    timed.modules[1] = replace(timed.modules[1], timeout_s=1.0)
    cases = {
        "'a'.*Softmax.*opset 18 than in its own, 11": Chain(tmp_path)
        .add("a", softmax, opset=11)
        .add("b", plain),
        "'a' and 'b' have different `options`": Chain(tmp_path)
        .add("a", plain)
        .add("b", plain, options=options),
        "'a.y' is float16": Chain(tmp_path).add("a", half).add("b", half),
        "'b' has `timeout_ms`": timed,
    }
    for reason, chain in cases.items():
        with pytest.raises(ConfigError, match=reason):
            chain.fuse()


@pytest.mark.parametrize("writable", [True, False])
def test_large_weights_survive_eviction(chain, tmp_path, cache_folder, monkeypatch, writable):
    if not writable:
        (tmp_path / "cache").touch()
    for name, scale, external in (("a", 2, True), ("b", 3, True), ("c", 5, False)):
        weights = np.eye(600, dtype="f") * scale
        chain.add(name, matmul_model(tmp_path / name / "m.onnx", weights, external=external))
    inputs = {"inputs.x": np.ones((2, 600), "f")}
    loaded = chain.check(inputs)
    folder = cache_folder if writable else tmp_path / "spare" / "compiled"
    assert len(list(folder.glob("*/model.onnx"))) == (4 if writable else 1)
    shutil.rmtree(folder)
    restarted = Loaded(loaded.spec, loaded.signature)
    restarted.instance.set_params({"b.w": np.eye(600, dtype="f")})
    assert (loaded.run(inputs)["c.y"] == 30).all() and (restarted.run(inputs)["c.y"] == 10).all()


def test_overridable_initializers(chain):
    scale = "g (float[1] x, float[1] w) => (float[1] y) <float[1] w = {2}> { y = Mul(x, w) }"
    chain.add("a", scale).add("b", scale, {"x": "a.y", "w": "inputs.w"})
    loaded = chain.check({"inputs.x": floats(1), "inputs.w": floats(10)})
    assert [kind.optional for kind in loaded.signature.inputs.values()] == [False, True]
    assert loaded.run({"inputs.x": floats(1)})["b.y"] == 4


def test_set_params_speaks_of_the_original_modules(chain):
    add = 'g (float[1] x) => (float[1] y) <float[1] "fc.bias" = {1}> { y = Add(x, "fc.bias") }'
    loaded = chain.add("a", add).add("b", add).add("unread", add).fuse("a.y", "b.y")
    inputs = {"inputs.x": floats(0)}
    assert loaded.run(inputs, ["a.y"])["a.y"] == 1
    loaded.instance.set_params({"a.fc.bias": floats(10)})
    loaded.instance.set_params({"b.fc.bias": floats(100)})
    for name in ("b", "unread"):
        with pytest.raises(InputError, match=f"module '{name}' has no initializer 'fc.bais'"):
            loaded.instance.set_params({"a.fc.bias": floats(7), f"{name}.fc.bais": floats(7)})
    assert loaded.run(inputs) == {"a.y": 10, "b.y": 110}
    assert loaded.run(inputs, ["a.y"]) == {"a.y": 10}


def test_failures_and_absence_touch_only_the_part_concerned(chain, tmp_path):
    chain.add("good", add_model(tmp_path / "add.onnx"))
    chain.add("lookup", lookup_model(tmp_path / "lookup.onnx"), {"x": "inputs.i"})
    loaded = chain.add("after", tmp_path / "add.onnx").fuse("good.y", "after.y")
    inputs = {"inputs.x": floats(1), "inputs.i": np.array([9])}
    with pytest.raises(ModuleError, match="out of data bounds") as caught:
        loaded.run(inputs)
    assert caught.value.module == "lookup"
    with pytest.raises(ModuleError, match="input 'x' must be float32, but is float64") as caught:
        loaded.run(inputs | {"inputs.x": np.ones(1)})
    assert caught.value.module == "good"
    assert loaded.run(inputs, ["good.y"]) == {"good.y": 2}
    assert loaded.run({"inputs.x": floats(1)}) == {"good.y": 2, "after.y": None}
    assert loaded.signature.inputs["inputs.i"].optional
    assert loaded.signature.outputs["after.y"].optional


@pytest.mark.parametrize("at_fault", ["a", "b"])
def test_shapes_between_the_parts_are_still_checked(chain, tmp_path, at_fault):
    declared = {"y": TensorType(shape=(2,))} if at_fault == "a" else {}
    chain.add("a", add_model(tmp_path / "a.onnx", shape=["n"]), outputs=declared)
    chain.add("b", add_model(tmp_path / "b.onnx", shape=[2]))
    loaded = chain.check({"inputs.x": floats(1, 2)})
    with pytest.raises(ModuleError, match=r"must have shape \[2\], but has \[3\]") as caught:
        loaded.run({"inputs.x": floats(1, 2, 3)})
    assert caught.value.module == at_fault
