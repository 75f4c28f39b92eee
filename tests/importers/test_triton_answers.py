"""Imported models give the answers that Triton is known to give. No Triton is needed."""

import numpy as np
import pytest
import yaml
from support import triton_known
from support.models import text_model
from support.triton import python_model, schedule, step, write_model
from support.triton_answers import answer, ask_pipeline, floats, imported
from support.triton_known import chain, ports

import stagewise
from stagewise.cli import main

SUM = """g (float[n, 4] x) => (float[n] y) <int64[1] axes = {1}>
{ y = ReduceSum <keepdims = 0> (x, axes) }"""


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    return triton_known.build_repository(tmp_path_factory.mktemp("models"))


def onnx_model(repository, name, graph, config=None):
    text_model(repository / name / "1/model.onnx", graph)
    if config is not None:
        write_model(repository, name, config)


@pytest.mark.parametrize("model", triton_known.ANSWERS)
def test_known_answers(known, tmp_path, model):
    with imported(known, model, tmp_path) as pipeline:
        for request, expected in triton_known.ANSWERS[model]:
            assert ask_pipeline(pipeline, request) == expected, request


def test_clients_are_told_the_declared_types_and_check_has_no_warning(known, tmp_path, capsys):
    with imported(known, "nested", tmp_path) as pipeline:
        output = pipeline.describe()["outputs"]["y"]
    assert (output["dtype"], list(output["shape"])) == ("float32", [-1, 1])
    assert main(["check", str(tmp_path / "pipeline.yaml")]) == 0
    assert "warning" not in "".join(capsys.readouterr())


def test_errors_keep_their_text_and_class_across_processes(known, tmp_path):
    imported(known, "fails", tmp_path).stop()
    with stagewise.Pipeline(tmp_path / "pipeline.yaml") as pipeline:
        for number, code in enumerate(triton_known.STATUSES):
            kind = stagewise.RejectedError if code == "INVALID_ARG" else stagewise.ModuleError
            with pytest.raises(kind, match="told to fail") as caught:
                pipeline.infer({"x": [number]})
            assert caught.value.module == "fail"


@pytest.mark.parametrize(
    ("graph", "config", "request_", "expected"),
    [
        # It can batch, and so has `dims: [1]` and a reshape to nothing.
        (SUM, None, floats(2, 4), np.float32([[6], [22]])),
        (SUM, 'backend: "onnxruntime"', floats(1, 4), np.float32([[6]])),
        (SUM, ports(0, [-1, 4], [-1]), floats(2, 4), np.float32([6, 22])),
        (SUM, 'input { name: "x" data_type: TYPE_FP32 dims: 4 }', floats(1, 4), np.float32([[6]])),
        ("g (float[2] x) => (float[2] y) { y = Neg(x) }", None, floats(2), np.float32([0, -1])),
        ("g (float x) => (float y) { y = Exp(x) }", None, floats(1), np.float32([1])),
        ("g (float x) => (float y) { y = Exp(x) }", ports(0, 1, 1), floats(1), np.float32([1])),
        (
            "g (string[n] x) => (string[n] y) { y = Identity(x) }",
            None,
            np.array([["é".encode()]], object),
            np.array([["é".encode()]], object),
        ),
    ],
)
def test_an_onnx_model_completes_its_configuration(tmp_path, graph, config, request_, expected):
    onnx_model(tmp_path / "models", "net", graph, config)
    with imported(tmp_path / "models", "net", tmp_path / "out") as pipeline:
        assert ask_pipeline(pipeline, {"x": request_}) == answer(y=expected)


def test_an_onnx_step_with_no_configuration_gets_a_batch_axis_and_a_checked_input(tmp_path, capsys):
    models = triton_known.build_repository(tmp_path / "models")
    onnx_model(models, "sum", SUM)
    write_model(models, "both", ports(0, [1], [1]) + chain("stray", "sum"))
    with imported(models, "both", tmp_path / "out") as pipeline:
        assert pipeline.infer({"x": [0]})["y"].tolist() == [4]
        for number, cause in {1: "must be float32", 2: "must have shape", 4: "is missing"}.items():
            with pytest.raises(stagewise.RejectedError, match=f"input 'x' of 'sum' {cause}"):
                pipeline.infer({"x": [number]})
    assert "sum: the dynamic batching that Triton turns on unasked" in capsys.readouterr().err


def test_max_batch_size_declares_the_rows_of_a_graph_that_does_not_prove_them(tmp_path):
    graph = """g (float[n, 4] x) => (float[m, 4] y) <float least = {-1}> {
        top = ReduceMax <keepdims = 0> (x, axes)
        keep = Greater(top, least)
        y = Compress <axis = 0> (x, keep)
    }""".replace("<float least", "<int64[1] axes = {1}, float least")
    onnx_model(tmp_path / "models", "net", graph, ports(8, [4], [4]) + "dynamic_batching {}")
    with imported(tmp_path / "models", "net", tmp_path / "out") as pipeline:
        assert ask_pipeline(pipeline, {"x": floats(2, 4)}) == answer(y=floats(2, 4))
    module = yaml.safe_load((tmp_path / "out/pipeline.yaml").read_text())["modules"]["net"]
    assert (module["batch"], module["outputs"]) == ({"max_size": 8}, {"y": {"shape": ["batch", 4]}})


def test_a_completion_that_fails_is_explained(tmp_path, capsys):
    methods = "def auto_complete_config(config):\n    import absent_package"
    write_model(tmp_path / "models", "net", "", {"1/model.py": python_model("pass", methods)})
    command = ["import", "triton", str(tmp_path / "models"), "--model", "net"]
    assert main([*command, "-o", str(tmp_path / "out")]) == 2
    assert "No module named 'absent_package'" in capsys.readouterr().err


def test_a_completion_may_not_contradict_the_configuration(tmp_path):
    methods = """
    def auto_complete_config(config):
        config.add_input({"name": "x", "data_type": "TYPE_FP32", "dims": [5]})
    """
    files = {"1/model.py": python_model("pass", methods)}
    write_model(tmp_path / "models", "net", ports(0, [4], [4]), files)
    with pytest.raises(stagewise.ConfigError, match=r"has dims \[4\] in config.pbtxt, not \[5\]"):
        imported(tmp_path / "models", "net", tmp_path / "out")


def test_steps_whose_types_clash_are_refused(tmp_path, capsys):
    models = triton_known.build_repository(tmp_path / "models")
    write_model(models, "both", ports(0, [4], [4]) + chain("length", "same"))
    assert (
        main(["import", "triton", str(models), "--model", "both", "-o", str(tmp_path / "o")]) == 2
    )
    assert (
        "'t1' is float32 [4] in 'same', but float32 [-1, 1] in 'length'" in capsys.readouterr().err
    )


def test_a_python_step_can_be_given_batch(known, tmp_path):
    imported(known, "batch_same", tmp_path).stop()
    path = tmp_path / "pipeline.yaml"
    document = yaml.safe_load(path.read_text())
    document["modules"]["batch_same"]["batch"] = {"max_size": 3, "max_wait_ms": 60_000}
    path.write_text(yaml.safe_dump(document))
    with stagewise.Pipeline(path, mode="serial") as pipeline:
        requests = [floats(1, 4), floats(2, 4) + 9]
        tickets = [pipeline.run({"x": x}) for x in requests]
        for ticket, x in zip(tickets, requests, strict=True):
            assert answer(**pipeline.get_output(ticket)) == answer(y=x)
        assert [stage["tasks"] for stage in pipeline.stats()["stages"].values()] == [1]


def test_a_step_must_agree_with_the_ensembles_output_that_it_reads(tmp_path, capsys):
    models = triton_known.build_repository(tmp_path / "models")
    steps = step("flat_shape", {"x": "x"}, {"y": "y"}), step("same", {"x": "y"}, {"y": "t"})
    write_model(models, "both", ports(0, [4], [3]) + schedule(*steps))
    command = ["import", "triton", str(models), "--model", "both", "-o", str(tmp_path / "out")]
    assert main(command) == 2
    assert "'y' is float32 [4] in 'same', but float32 [3] in 'both'" in capsys.readouterr().err
