import json

import numpy as np
import pytest
import yaml
from support.models import add_model, text_model

import stagewise
from stagewise.cli import main


def exported():
    """In the form that TVM's export_library wrote."""

    def module(index, *dependencies):
        outputs = [{"output_idx": i, "dependencies": each} for i, each in enumerate(dependencies)]
        return {"mod_idx": index, "cpu_affinity": "", "output": outputs, "dev": "1,0"}

    def to(index, name):
        return {"mod_idx": index, "input_name": name}

    return {
        "param_connection": [{"global_param_name": "param_0", "mod_idx": 1}],
        "input_connection": [
            {"global_interface_name": "data_a", "mod_idx": 0, "module_interface_name": "data"},
            {"global_interface_name": "data_b", "mod_idx": 2, "module_interface_name": "c"},
        ],
        "module_connection": [
            module(0, [to(1, "x")], [to(2, "b"), {"global_output_index": 1}]),
            module(1, [to(2, "a")]),
            module(2, [{"global_output_index": 0}]),
        ],
    }


def run_import(folder, config, name="pipeline_config", count=3):
    models = [
        text_model(
            folder / "m0.onnx",
            "g (float[2] data) => (float[2] z, float[2] a) { z = Neg(data) a = Mul(data, data) }",
        ),
        add_model(folder / "m1.onnx", 10, shape=[2]),
        text_model(
            folder / "m2.onnx",
            "g (float[2] a, float[2] b, float[2] c) => (float[2] y) "
            "{ t = Sub(a, b) y = Mul(t, c) }",
        ),
    ]
    (folder / "pipeline_config").write_text(json.dumps(config))
    listed = ",".join(map(str, models[:count]))
    return main(
        ["import", "tvm", str(folder / name), "--models", listed, "-o", str(folder / "out")]
    )


def test_the_wiring_and_parameter_groups_are_carried_over(tmp_path, capsys):
    assert run_import(tmp_path, exported()) == 0
    assert capsys.readouterr().err == ""
    request = {"data_a": [1, 2], "data_b": [2, 3]}
    with stagewise.Pipeline(tmp_path / "out/pipeline.yaml") as pipeline:
        outputs = {name: array.tolist() for name, array in pipeline.infer(request).items()}
        assert outputs == {"0": [16, 12], "1": [1, 4]}
        pipeline.set_params("param_0", {"w": np.array(20, np.float32)})
        assert pipeline.infer(request)["0"].tolist() == [36, 42]
        assert len(pipeline.stats()["workers"]) == 3


def test_a_group_with_nothing_to_set_is_listed_and_the_pipeline_loads(tmp_path, capsys):
    config = exported()
    config["param_connection"].append({"global_param_name": "empty", "mod_idx": 0})
    assert run_import(tmp_path, config) == 0
    assert "group 'empty': mod0 (m0.onnx) has no initializers" in capsys.readouterr().err
    path = tmp_path / "out/pipeline.yaml"
    assert yaml.safe_load(path.read_text())["params"] == {"param_0": "mod1"}
    assert main(["check", str(path)]) == 0


def test_devices_and_cores_are_carried_over_or_listed(tmp_path, capsys):
    config = exported()
    first, second, third = config["module_connection"]
    first |= {"dev": "2,1", "cpu_affinity": "3,0"}
    second["dev"] = "7,0"
    third["output"][0]["priority"] = 1
    assert run_import(tmp_path, config) == 0
    assert capsys.readouterr().err.splitlines()[1:] == [
        "  - module_connection[2].output[0].priority is not a field that this importer knows",
        "  - mod1 ran on Vulkan (dev 7,0), and now runs on the CPU",
    ]
    modules = yaml.safe_load((tmp_path / "out/pipeline.yaml").read_text())["modules"]
    workers = [module["worker"] for module in modules.values()]
    assert workers == [{"device": "cuda:1", "cpu_affinity": [0, 3]}, {}, {}]


@pytest.mark.parametrize("name", [".", "config"])
def test_the_exported_folder_or_its_index_will_do(tmp_path, name):
    index = {"load_config": "/gone/load_config", "pipeline_config": "/gone/pipeline_config"}
    (tmp_path / "config").write_text(json.dumps(index))
    assert run_import(tmp_path, exported(), name) == 0
    assert (tmp_path / "out/pipeline.yaml").exists()


def test_all_mistakes_are_reported_together(tmp_path, capsys):
    config = exported()
    config["input_connection"][0]["module_interface_name"] = "data_0"
    config["module_connection"][1]["output"][0]["output_idx"] = 4
    config["module_connection"][2]["cpu_affinity"] = "big"
    config["param_connection"][0]["mod_idx"] = 9
    assert run_import(tmp_path, config) == 2
    error = capsys.readouterr().err
    for message in (
        "input 'data_0' of mod0 (m0.onnx), which has: data; did you mean 'data'?",
        "mod1 (m1.onnx) has no output 4",
        "nothing is connected to input 'a' of mod2",
        "cpu_affinity of mod2",
        "'param_0' goes to mod_idx 9",
    ):
        assert message in error
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("config", "name", "count", "message"),
    [
        (exported(), "pipeline_config", 2, "has 3 modules, but --models names 2"),
        (exported(), "missing", 3, "cannot read"),
        (exported(), "m0.onnx", 3, "is not a TVM pipeline_config"),
        ({"module_connection": [{}]}, "pipeline_config", 3, "missing required field `mod_idx`"),
    ],
)
def test_a_wrong_file_is_explained(tmp_path, capsys, config, name, count, message):
    assert run_import(tmp_path, config, name, count) == 2
    assert message in capsys.readouterr().err
