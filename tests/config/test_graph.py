"""What a right file loads as."""

import json

import numpy as np
import pytest
from support.config_files import chain

from stagewise import ConfigError
from stagewise.executor.config.loader import load_graph, pipeline_name
from stagewise.executor.tensors.packing import unpack
from stagewise.scheduler.describe import describe, format_description
from stagewise.scheduler.graph import Batch, Condition, Limits, Worker
from stagewise.scheduler.signature import TensorType


def test_modules_are_ordered_and_sources_made_canonical(project):
    graph = project.load("""
        modules:
          last: {python: "stages.py:two", inputs: {a: first.1, b: inputs.x}, outputs: ["1", a.b/c]}
          first: {onnx: rows.onnx, inputs: {x: inputs.x}}
        outputs: [last.1, last.a.b/c, inputs.x, [first.0, first.y]]
    """)
    assert list(graph.modules) == ["first", "last"]
    assert graph.modules["last"].inputs == {"a": ("first.z",), "b": ("inputs.x",)}
    # An output named "1" wins over the index.
    assert graph.outputs == {
        "0": ("last.1",),
        "1": ("last.a.b/c",),
        "2": ("inputs.x",),
        "3": ("first.y",),
    }
    assert graph.warnings == ()


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        ("", TensorType("float32", (-1, 3), False)),
        ("inputs: [x]", TensorType("float32", (-1, 3), False)),
        ("inputs: {x: }", TensorType("float32", (-1, 3), False)),
        ("inputs: {x: {optional: true}}", TensorType("float32", (-1, 3), False, True)),
        ("inputs: {x: {shape: [rows, -1]}}", TensorType("float32", ("rows", 3), False)),
    ],
)
def test_input_types_come_from_consumers(project, declared, expected):
    graph = project.load(f"""
        {declared}
        modules:
          script: {{python: "stages.py:one", inputs: {{x: inputs.x}}, outputs: [y]}}
          model: {{onnx: rows.onnx, inputs: {{x: inputs.x}}}}
        outputs: [script.y, model.y]
    """)
    assert graph.inputs == {"x": expected}
    assert graph.modules["script"].signature.inputs["x"].shape == expected.shape
    assert graph.output_types["0"].sequence is None


@pytest.mark.parametrize(
    ("whole", "result", "item", "seen"),
    [
        ("shape: [n, 3]", "[1, 2]", (1, 3), TensorType("int8", (-1, 2), False)),
        ("shape: [n]", "[]", (1,), TensorType("int8", (-1,), False)),
        ("shape: [h, w], sequence: true", "[2]", ("h", "w"), TensorType("int8", (2,), True)),
        ("", "[1, 2]", None, TensorType("int8", None, None)),
    ],
)
def test_for_each_has_one_type_per_call_and_another_for_consumers(
    project, whole, result, item, seen
):
    graph = project.load(f"""
        inputs: {{x: {{{whole}}}}}
        modules:
          each:
            python: stages.py:one
            inputs: {{x: inputs.x}}
            outputs: {{y: {{dtype: int8, shape: {result}}}}}
            for_each: x
        outputs: [each.y]
    """)
    signature = graph.modules["each"].signature
    assert signature.inputs["x"] == TensorType(None, item, False)
    assert list(signature.outputs["y"].shape) == json.loads(result)
    assert graph.output_types["0"] == seen


def test_for_each_lets_a_one_row_model_take_many(project):
    graph = project.load("""
        modules: {m: {onnx: single.onnx, inputs: {x: inputs.x}, for_each: [x]}}
        outputs: [m.y]
    """)
    assert graph.inputs["x"] == TensorType("float32", (-1, 3))


def test_absence_is_followed_to_the_outputs(project):
    graph = project.load("""
        inputs: {x: , go: , given: {default: 1}}
        modules:
          gate: {onnx: rows.onnx, inputs: {x: inputs.x}, when: not inputs.go}
          needs: {python: "stages.py:one", inputs: {x: gate.y}, outputs: [y]}
          copes: {python: "stages.py:maybe", inputs: {x: inputs.given, extra: gate.y}, outputs: [y]}
        outputs:
          absent: needs.y
          tolerant: copes.y
          fallback: [gate.y, inputs.x]
    """)
    assert graph.modules["gate"].when == Condition(("inputs.go",), False)
    assert graph.inputs["go"].dtype == "bool"
    assert [name for name, port in graph.output_types.items() if port.optional] == ["absent"]
    assert graph.output_types["fallback"] == TensorType("float32", (-1, 3), False)
    (warning,) = graph.warnings
    assert "main.yaml:7:3: output 'absent' can be absent" in warning


def test_idle_modules_and_workers_are_warned_of(project):
    graph = project.load("""
        workers: {spare: {}}
        modules:
          idle: {python: "stages.py:one", inputs: {x: inputs.x}, outputs: [y]}
          log: {python: "stages.py:one", inputs: {x: inputs.x}, stateful: true}
    """)
    assert list(graph.modules) == ["idle", "log"]
    assert graph.modules["log"].side_effects
    assert graph.workers == {}
    spare, idle = graph.warnings
    assert "no module uses worker 'spare'" in spare
    assert "module 'idle' feeds nothing" in idle


def test_settings(project):
    graph = project.load(
        """
        version: 1
        workers:
          b: {replicas: 2, threads: 1, cpu_affinity: "8, 0-2,1", device: CUDA, env: {A: 1, B: no}}
        modules:
          a: {python: "stages.py:Tunable", inputs: {x: inputs.x}, outputs: [y], worker: b}
          b:
            onnx: tokens.onnx
            inputs: {ids: a.y}
            worker: {cpu_affinity: [3, 1], resources: {gpu: 0.5}}
            timeout_ms: 250
            batch: {max_size: 8, max_wait_ms: 2, pad: {ids: -1}}
        outputs: [b.y]
        params: {weights: a}
        limits: {max_requests: 5, max_memory_mb: 2, result_ttl_s: 1.5}
        cluster: {ray: auto}
    """,
        "parallel",
    )
    assert graph.workers == {
        "b": Worker(2, 1, (0, 1, 2, 8), "cuda:0", {"A": "1", "B": "no"}),
        "b-2": Worker(cpu_affinity=(1, 3), resources={"gpu": 0.5}),
    }
    module = graph.modules["b"]
    assert (module.worker, module.timeout_s) == ("b-2", 0.25)
    assert module.batch == Batch(8, 0.002, {"ids": -1})
    assert module.location.endswith("main.yaml:6:3")
    assert graph.params == {"weights": "a"}
    assert graph.limits == Limits(5, 2 * 2**20, 1.5)
    assert graph.ray_address == "auto"


def test_a_padded_script_gets_its_axis_names_from_the_source(project):
    graph = project.load("""
        inputs: {x: {dtype: int64, shape: [1, length]}}
        modules:
          m:
            python: stages.py:one
            inputs: {x: inputs.x}
            outputs: [y]
            batch: {max_size: 4, pad: {x: 0}}
        outputs: [m.y]
    """)
    assert graph.modules["m"].signature.inputs["x"] == TensorType("int64", (-1, "length"), False)


def test_declaring_an_output_allows_it_under_pad(project):
    graph = project.load("""
        modules:
          m:
            onnx: doubled.onnx
            inputs: {ids: inputs.x}
            outputs: [y]
            batch: {max_size: 4, pad: {ids: 0}}
        outputs: [m.y]
    """)
    assert graph.modules["m"].batch.pad == {"ids": 0}


def test_defaults_and_warmup_become_values(project):
    np.save(project.folder / "x.npy", np.ones((2, 3), np.float32))
    project.write("blob.bin", b"\xff\x00")
    project.write("words.txt", "\ufeffcafé")
    graph = project.load("""
        inputs:
          x: {default: [[1, 2, 1e-2]]}
          code: {dtype: string, default: 010}
          blobs: {dtype: bytes, shape: [n], default: [abc]}
          parts: {dtype: float32, sequence: true, default: []}
        modules: {m: {onnx: rows.onnx, inputs: {x: inputs.x}}}
        outputs: [m.y]
        warmup:
          - {x: {file: x.npy}, blobs: {file: blob.bin}, code: {file: words.txt}}
          - {blobs: [{file: blob.bin}, b], parts: [{file: x.npy}, [1]]}
    """)
    defaults = {source: unpack(value) for source, value in graph.defaults.items()}
    np.testing.assert_array_equal(defaults["inputs.x"], np.float32([[1, 2, 0.01]]), strict=True)
    assert defaults["inputs.code"].tolist() == "010"
    assert defaults["inputs.blobs"].tolist() == [b"abc"]
    assert defaults["inputs.parts"] == []
    assert all(port.optional for port in graph.inputs.values())
    first, second = ({n: unpack(v) for n, v in sample.items()} for sample in graph.warmup)
    assert first["x"].shape == (2, 3)
    assert (first["blobs"].tolist(), first["code"].tolist()) == ([b"\xff\x00"], "café")
    assert second["blobs"].tolist() == [b"\xff\x00", b"b"]
    assert [part.shape for part in second["parts"]] == [(2, 3), (1,)]


def test_the_name_needs_no_module(project):
    broken = "modules: {m: {onnx: missing.onnx, plugin: '${UNSET_VARIABLE}'}}"
    assert pipeline_name(project.write("ocr/pipeline.yaml", broken)) == "ocr"
    assert pipeline_name(project.write("ocr/fast.yml", broken)) == "fast"
    assert pipeline_name(project.write("named.yaml", f"name: 010\n{broken}")) == "010"
    with pytest.raises(ConfigError, match="'name' must be text"):
        pipeline_name(project.write("list.yaml", "name: [a]"))


def test_paths_start_from_the_file(project, monkeypatch):
    project.write(
        "dossier é/pipeline.yaml",
        """
        modules: {m: {python: "../stages.py:anything", files: {here: ., model: ../rows.onnx}}}
        outputs: [inputs.x]
        """,
    )
    monkeypatch.chdir(project.folder.parent)
    graph = load_graph(f"{project.folder.name}/dossier é/pipeline.yaml")
    assert (graph.name, graph.mode) == ("dossier é", "parallel")
    assert graph.modules["m"].spec.files == {
        "here": str(project.folder / "dossier é"),
        "model": str(project.folder / "rows.onnx"),
    }


def test_a_long_chain_needs_no_recursion(project):
    assert list(project.load(chain(2000)).modules) == [f"m{index}" for index in range(2000)]


def test_the_dependency_map(project):
    graph = project.load("""
        name: demo
        modules:
          model: {onnx: rows.onnx, inputs: {x: inputs.x}, when: inputs.go, worker: {replicas: 2}}
        outputs: {y: [model.y, inputs.x]}
    """)
    description = json.loads(json.dumps(describe(graph)))
    assert description == describe(graph)
    assert format_description(description).splitlines() == [
        "pipeline demo (serial)",
        "inputs",
        "  x: float32 [-1, 3] -> model.x, outputs.y",
        "  go: bool -> model (when)",
        "modules",
        "  model (onnx, worker model, when inputs.go)",
        "    x: float32 [n, 3] <- inputs.x",
        "    y: float32 [n, 3] -> outputs.y",
        "    z: float32 [n, 3] -> (unused)",
        "outputs",
        "  y: float32 [-1, 3] <- model.y or inputs.x",
        "workers",
        "  model: replicas 2, device cpu",
    ]
