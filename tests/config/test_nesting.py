"""Pipelines as modules."""

from stagewise.scheduler.describe import describe, format_description
from stagewise.scheduler.graph import Batch
from stagewise.scheduler.signature import TensorType

INNER = """
inputs: {x: , scale: {dtype: float32, default: 2}}
workers: {own: {threads: 3}}
modules:
  first: {python: "../stages.py:one", inputs: {x: inputs.x}, outputs: [y]}
  second:
    python: ../stages.py:Tunable
    inputs: {x: first.0}
    outputs: {y: {dtype: int8}}
    worker: own
    timeout_ms: 5
outputs: {y: second.y}
params: {weights: second}
"""


def test_settings_are_handed_down_and_names_hoisted(project):
    project.write("lib/inner.yaml", INNER)
    project.write(
        "middle.yaml",
        "modules: {b: {pipeline: lib/inner.yaml, inputs: {x: inputs.u}}}\noutputs: {v: b.y}",
    )
    graph = project.load("""
        inputs: {ids: {dtype: int64, shape: [n, length]}}
        modules:
          a:
            pipeline: middle.yaml
            inputs: {u: inputs.ids}
            worker: {}
            timeout_ms: 1000
            stateful: true
            batch: {max_size: 4, pad: {u: 7}}
        outputs: [a.0]
        params: {again: a/b/second}
    """)
    first, second = graph.leaves()
    assert (first.name, first.inputs) == ("a/b/first", {"x": ("inputs.x",)})
    assert (second.name, second.inputs) == ("a/b/second", {"x": ("a/b/first.y",)})
    assert (first.worker, first.timeout_s, first.batch) == ("a", 1.0, Batch(4, 0, {"x": 7}))
    assert (second.worker, second.timeout_s, second.batch) == ("a/b/own", 0.005, Batch(4))
    assert all(module.stateful and module.side_effects for module in (first, second))
    assert first.signature.inputs["x"] == TensorType("int64", ("n", "length"), False)
    assert first.spec.folder == str(project.folder / "lib")
    assert set(graph.workers) == {"a", "a/b/own"}
    assert graph.params == {"a/b/weights": "a/b/second", "again": "a/b/second"}
    assert graph.outputs == {"0": ("a.v",)}
    assert graph.output_types == {"0": TensorType("int8", None, False)}
    inner = graph.modules["a"].body.modules["a/b"]
    assert inner.signature.inputs["scale"].optional
    assert list(inner.body.defaults) == ["inputs.scale"]
    assert "|   a/b/second (python, worker a/b/own" in format_description(describe(graph))


def test_types_and_side_effects_come_up(project):
    project.write(
        "inner.yaml",
        """
        modules: {m: {onnx: rows.onnx, inputs: {x: inputs.x}, side_effects: true}}
        outputs: [m.y]
        """,
    )
    graph = project.load("modules: {a: {pipeline: inner.yaml, inputs: {x: inputs.rows}}}")
    assert graph.inputs == {"rows": TensorType("float32", (-1, 3), False)}
    assert (graph.modules["a"].side_effects, graph.modules["a"].stateful) == (True, False)
    assert graph.warnings == ()


def test_an_optional_inner_input_that_is_bound_is_present(project):
    project.write("inner.yaml", "inputs: {x: {optional: true}}\noutputs: [inputs.x]")
    graph = project.load("""
        modules:
          bound: {pipeline: inner.yaml, inputs: {x: inputs.x}}
          unbound: {pipeline: inner.yaml}
        outputs: [bound.0, unbound.0]
    """)
    assert [port.optional for port in graph.output_types.values()] == [False, True]


def test_a_handed_down_batch_passes_over_a_module_that_cannot_take_it(project):
    project.write(
        "inner.yaml", "modules: {m: {onnx: single.onnx, inputs: {x: inputs.x}}}\noutputs: [m.y]"
    )
    graph = project.load("""
        modules: {a: {pipeline: inner.yaml, inputs: {x: inputs.x}, batch: {max_size: 4}}}
        outputs: [a.0]
    """)
    assert [module.batch for module in graph.leaves()] == [None]
    assert "module 'a/m' cannot be batched" in graph.warnings[0]


def test_an_inner_mistake_is_told_once_with_its_file_and_path(project):
    project.write("lib/inner.yaml", INNER.replace("first.0", "first.z"))
    error = project.error("""
        modules:
          a: {pipeline: lib/inner.yaml, inputs: {x: inputs.x}}
          b: {pipeline: lib/inner.yaml, inputs: {x: a.y}}
        outputs: [b.y]
    """)
    assert error.startswith("lib/inner.yaml:7:17: module 'a/second' input 'x' is bound to")


def test_bindings_are_checked_against_the_inner_inputs(project):
    project.write("lib/inner.yaml", INNER)
    unbound, mismatch, unknown = project.errors("""
        inputs: {n: {dtype: int8}}
        modules: {a: {pipeline: lib/inner.yaml, inputs: {scale: inputs.n}}}
        outputs: [a.z]
    """)
    assert "module 'a' input 'x' is not bound" in unbound
    assert "input 'scale' takes float32, but 'inputs.n' is int8" in mismatch
    assert "'a' has: y (int8)" in unknown


def test_a_file_that_includes_itself(project):
    (project.folder / "alias.yaml").symlink_to("main.yaml")
    project.write("other.yaml", "modules: {b: {pipeline: alias.yaml}}\noutputs: [b.0]")
    error = project.error("modules: {a: {pipeline: other.yaml}}\noutputs: [a.0]")
    assert error.startswith("other.yaml:1:25: module 'a/b'")
    assert "include itself: main.yaml -> other.yaml -> alias.yaml" in error


def nest(project, depth, names):
    project.write("0.yaml", "outputs: [inputs.x]")
    for level in range(1, depth + 1):
        modules = (f"{n}: {{pipeline: {level - 1}.yaml, inputs: {{x: inputs.x}}}}" for n in names)
        text = f"modules: {{{', '.join(modules)}}}\noutputs: [a.0]"
        project.write(f"{level}.yaml", text)
    return text


def test_nesting_depth_is_limited(project):
    assert project.load(nest(project, 64, "a")).outputs == {"0": ("a.0",)}
    assert "nested deeper than the limit of 64" in project.error(nest(project, 65, "a"))


def test_the_module_limit_counts_every_use(project):
    assert "limit of 10,000 modules" in project.error(nest(project, 40, "ab"))


def test_the_value_limit_counts_every_use(project):
    project.write("big.yaml", f"name: {'n' * 2_000_000}\noutputs: [inputs.x]")
    uses = "".join(f"  m{index}: {{pipeline: big.yaml}}\n" for index in range(60))
    assert "limit of 1,000,000 values" in project.error(f"modules:\n{uses}")
