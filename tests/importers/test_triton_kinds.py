"""Which of Triton's PyTorch and OpenVINO models run here. tests/with_torch runs the former."""

import numpy as np
import pytest
import yaml
from support.models import matmul_model
from support.openvino_models import core, library, to_ir
from support.triton import write_model
from support.triton_answers import imported

from stagewise.cli import main

PORTS = """
input { name: "x" data_type: TYPE_FP32 dims: 2 }
output { name: "y" data_type: TYPE_FP32 dims: 2 }
"""
BATCHED = f"max_batch_size: 4 dynamic_batching {{}} {PORTS}"


def write_ir(folder, config):
    path = write_model(folder / "models", "net", config) / "1/model.xml"
    return to_ir(matmul_model(folder / "m.onnx", np.array([[1, 2], [0, 1]], np.float32)), path)


def import_text(folder):
    command = ["import", "triton", str(folder / "models"), "--model", "net"]
    assert main([*command, "-o", str(folder / "out")]) == 0
    return (folder / "out/pipeline.yaml").read_text()


@pytest.mark.parametrize("config", ["", f'backend: "openvino" {BATCHED}'])
def test_an_ir_model_runs_with_or_without_a_configuration(tmp_path, config):
    write_ir(tmp_path, config)
    with imported(tmp_path / "models", "net", tmp_path / "out") as pipeline:
        assert pipeline.infer({"x": [[1, 1], [2, 0]]})["y"].tolist() == [[1, 3], [2, 4]]


def test_a_port_may_be_configured_under_any_of_its_names(tmp_path):
    model = core().read_model(path := write_ir(tmp_path, BATCHED))
    model.input().get_tensor().add_names({"a"})
    model.output().get_tensor().add_names({"b"})
    library().save_model(model, path, compress_to_fp16=False)
    with imported(tmp_path / "models", "net", tmp_path / "out") as pipeline:
        assert pipeline.infer({"x": [[1, 1]]})["y"].tolist() == [[1, 3]]


def test_batches_for_a_model_of_a_fixed_size_stay_on_triton(tmp_path):
    model = core().read_model(path := write_ir(tmp_path, BATCHED))
    model.reshape([1, 2])
    library().save_model(model, path)
    assert "# REMOTE: it takes batches, and its file has a fixed size" in import_text(tmp_path)


def test_a_pytorch_model_keeps_its_threads_and_batches_and_needs_no_torch_to_import(tmp_path):
    threads = 'parameters { key: "INTRA_OP_THREAD_COUNT" value { string_value: "3" } }'
    write_model(tmp_path / "models", "net", BATCHED + threads, {"1/model.pt": "unread"})
    document = yaml.safe_load(import_text(tmp_path))
    assert document["workers"] == {"net": {"threads": 3}}
    assert document["modules"]["net"]["torch"] == "../models/net/1/model.pt"
    assert document["modules"]["net"]["batch"] == {"max_size": 4}


@pytest.mark.parametrize(
    ("config", "file", "reason"),
    [
        ('backend: "pytorch"', "model.py", "it has no TorchScript or IR file here"),
        ('backend: "pytorch" runtime: "model.py"', "model.pt", "its runtime is Python code"),
        ('backend: "pytorch" sequence_batching {}', "model.pt", "it uses sequence_batching"),
        ('backend: "openvino" default_model_filename: "m.onnx"', "m.onnx", "its file is no IR"),
        (
            'parameters { key: "RESHAPE_IO_LAYERS" value { string_value: "yes" } }',
            "model.xml",
            "it sets RESHAPE_IO_LAYERS",
        ),
    ],
)
def test_what_the_kinds_cannot_do_stays_on_triton(tmp_path, config, file, reason):
    write_model(tmp_path / "models", "net", config + PORTS, {f"1/{file}": "unread"})
    assert f"# REMOTE: {reason}" in import_text(tmp_path)
