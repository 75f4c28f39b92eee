"""Imports of decoupled and sequence models, where Triton's Python backend is no reference."""

import numpy as np
import pytest
from support.models import text_model
from support.triton import python_model, schedule, step, write_model
from support.triton_streams import CONTROLS, DECOUPLED, IDLE, build_repository, ports
from support.waiting import wait_until

import stagewise
from stagewise.cli import main


@pytest.fixture
def models(tmp_path):
    return build_repository(tmp_path / "models")


def run_import(models, name):
    return main(["import", "triton", str(models), "--model", name, "-o", str(models / "../out")])


def imported(models, name):
    assert run_import(models, name) == 0
    return stagewise.Pipeline(models.parent / "out/pipeline.yaml", mode="serial")


def state(initial):
    return f"""state {{
        input_name: "so_far" output_name: "next" data_type: TYPE_INT64 dims: -1 {initial}
    }}"""


FROM_FILE = 'initial_state { data_type: TYPE_INT64 dims: 1 data_file: "first" name: "first" }'
ZEROS = 'initial_state { data_type: TYPE_INT64 dims: 1 zero_data: true name: "zeros" }'


@pytest.mark.parametrize(("initial", "first"), [(FROM_FILE, 100), (ZEROS, 0), ("", 0)])
def test_an_onnx_model_gets_its_state_and_its_controls(models, capsys, initial, first):
    config = f"""max_batch_size: 1 {ports("y", "started")}
        sequence_batching {{ {IDLE} {CONTROLS} {state(initial)} }}"""
    folder = write_model(models, "sum", config)
    text_model(
        folder / "1/model.onnx",
        """g (int64[n, 1] x, int64[n, m] so_far, int32[n, 1] START, float[n, 1] END,
              bool[n, 1] READY, uint64[n, 1] ID)
           => (int64[n, 1] y, int64[n, m] next, int64[n, 1] started)
           { y = Add(x, so_far)  next = Identity(y)  started = Cast<to = 7>(START) }""",
    )
    (folder / "initial_state").mkdir()
    np.int64([100]).tofile(folder / "initial_state/first")
    with imported(models, "sum") as pipeline, pipeline.session() as a, pipeline.session() as b:
        found = [session.infer({"x": [[x]]}) for session, x in ((a, 1), (b, 10), (a, 2), (b, 20))]
    assert [each["y"].item() - first for each in found] == [1, 10, 3, 30]
    assert [each["started"].item() for each in found] == [6, 6, 5, 5]
    assert "not carried over" not in capsys.readouterr().err


def test_a_python_model_gets_its_state(models):
    body = 'both = np.append(read("so_far"), read("x"))\nreturn {"y": both[-2:-1], "next": both}'
    config = f"{ports('y')} sequence_batching {{ oldest {{}} {IDLE} {state(ZEROS)} }}"
    write_model(models, "last", config, {"1/model.py": python_model(body)})
    with imported(models, "last") as pipeline, pipeline.session() as session:
        assert [session.infer({"x": [x]})["y"].item() for x in (4, 5, 6)] == [0, 4, 5]


def test_a_dropped_sender_fails_its_request(models):
    with imported(models, "count") as pipeline:
        with pytest.raises(stagewise.ModuleError, match="dropped its response sender"):
            pipeline.infer({"x": [-4]})
        assert len(pipeline.infer({"x": [2]})["y"]) == 2


def test_a_model_that_sends_without_end_waits_for_its_reader(models):
    code = """
    import pathlib
    import numpy as np
    import triton_python_backend_utils as pb_utils

    class TritonPythonModel:
        def execute(self, requests):
            (request,), y = requests, 0
            while not request.is_cancelled():
                tensor = pb_utils.Tensor("y", np.full(131072, y := y + 1))
                request.get_response_sender().send(pb_utils.InferenceResponse([tensor]))
                pathlib.Path(pb_utils.get_model_dir(), f"{y}.sent").touch()
    """
    version = write_model(models, "flood", ports("y") + DECOUPLED, {"1/model.py": code}) / "1"
    with imported(models, "flood") as pipeline:
        chunks = pipeline.stream({"x": [0]})
        wait_until((version / "32.sent").exists)
        for y in range(1, 101):
            assert next(chunks)["y"][0] == y
            assert not (version / f"{y + 40}.sent").exists()
        chunks.close()


def test_a_nested_ensemble_streams(models):
    with imported(models, "outer") as pipeline:
        assert [chunk["y"].item() for chunk in pipeline.stream({"x": [3]})] == [0, 4, 8]


def test_an_onnx_step_runs_on_each_response(models):
    folder = write_model(models, "negate", ports("y"))
    text_model(folder / "1/model.onnx", "g (int64[1] x) => (int64[1] y) { y = Neg(x) }")
    steps = step("count", {"x": "x"}, {"y": "t"}), step("negate", {"x": "t"}, {"y": "y"})
    write_model(models, "both", ports("y") + schedule(*steps))
    with imported(models, "both") as pipeline:
        assert [chunk["y"].item() for chunk in pipeline.stream({"x": [3]})] == [0, -1, -2]


@pytest.mark.parametrize(
    ("model", "source", "outputs", "cause"),
    [
        ("tally", "t", ["y"], "which of them start and end a sequence cannot be carried over"),
        ("double", "x", ["t", "y"], "follow different decoupled steps: 'count' and none"),
    ],
)
def test_what_cannot_follow_a_decoupled_step_is_refused(
    models, capsys, model, source, outputs, cause
):
    steps = step("count", {"x": "x"}, {"y": "t"}), step(model, {"x": source}, {"y": "y"})
    write_model(models, "both", ports(*outputs) + schedule(*steps))
    assert run_import(models, "both") != 0
    assert cause in capsys.readouterr().err


def test_the_direct_strategy_is_listed(models, capsys):
    assert run_import(models, "tally") == 0
    assert "tally: the direct strategy's fixed slots" in capsys.readouterr().err
