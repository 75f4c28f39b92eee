"""An imported model runs what was loaded, whatever has become of its files."""

import os
import signal
from contextlib import suppress

import pytest
from support.triton import python_model, write_model

import stagewise

BODY = """
    import above, beside
    return {"y": np.array([%d, beside.N, above.N, self.n])}
"""
INITIALIZE = """
    def initialize(self, args):
        self.n = int(json.loads(args["model_config"])["parameters"]["n"]["string_value"])
"""
CONFIG = """
    input { name: "x" data_type: TYPE_INT64 dims: 1 }
    output { name: "y" data_type: TYPE_INT64 dims: 4 }
    parameters { key: "n" value { string_value: "%d" } }
"""


@pytest.mark.parametrize("adapter", ["PythonStep", "PythonModel"])
def test_a_new_replica_runs_what_was_loaded(tmp_path, adapter):
    def write(n):
        code = {"1/model.py": python_model(BODY % n, INITIALIZE)}
        files = dict.fromkeys(["1/beside.py", "above.py"], f"N = {n}")
        write_model(tmp_path, "m", CONFIG % n, code | files)

    write(1)
    path = tmp_path / "pipeline.yaml"
    path.write_text(f"""
        inputs: {{x: {{dtype: int64, shape: [1]}}}}
        workers: {{w: {{replicas: 1}}}}
        modules:
          m:
            python: stagewise.importers.triton.steps:{adapter}
            files: {{model: m/1/model.py}}
            inputs: {{x: inputs.x}}
            outputs: [y]
            worker: w
        outputs: {{y: m.y}}
    """)
    with stagewise.Pipeline(path) as pipeline:
        assert pipeline.infer({"x": [0]})["y"].tolist() == [1] * 4
        write(2)
        os.kill(pipeline.stats()["workers"]["w"]["pids"][0], signal.SIGKILL)
        with suppress(stagewise.StagewiseError):  # It may still go to the dead replica.
            pipeline.infer({"x": [0]})
        assert pipeline.infer({"x": [0]})["y"].tolist() == [1] * 4
    with stagewise.Pipeline(path, mode="serial") as pipeline:
        assert pipeline.infer({"x": [0]})["y"].tolist() == [2] * 4


def test_a_spawned_process_finds_the_files_of_its_own_model(tmp_path):
    body = """
        import multiprocessing
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return {"y": np.array(pool.apply_async(above.four).get(15))}
    """
    for n in (1, 2):
        code = "import above\n" + python_model(body)
        files = {"1/model.py": code, "above.py": f"def four(): return [{n}] * 4"}
        write_model(tmp_path, f"m{n}", CONFIG % n, files)
    step = "python: 'stagewise.importers.triton.steps:PythonStep', inputs: {x: inputs.x}"
    path = tmp_path / "pipeline.yaml"
    path.write_text(f"""
        inputs: {{x: {{dtype: int64, shape: [1]}}}}
        workers: {{w: {{replicas: 1}}}}
        modules:
          a: {{{step}, files: {{model: m1/1/model.py}}, outputs: [y], worker: w}}
          b: {{{step}, files: {{model: m2/1/model.py}}, outputs: [y], worker: w}}
        outputs: {{a: a.y, b: b.y}}
    """)
    with stagewise.Pipeline(path) as pipeline:
        outputs = pipeline.infer({"x": [0]})
    assert {name: y.tolist() for name, y in outputs.items()} == {"a": [1] * 4, "b": [2] * 4}
