import subprocess
import sys

import numpy as np
import onnxruntime
import yaml
from support.ray_cluster import ADDRESS, bytes_at_head

import stagewise

REQUESTS = 10


def test_parts_on_two_nodes_give_the_same_result_and_bypass_the_server(private, cluster_folder):
    model, parts = cluster_folder / "private" / "minilm.onnx", private.folder / "parts"
    cut = "--at=/encoder/layer.2/output/LayerNorm/Add_1_output_0"
    subprocess.run(
        [sys.executable, "-m", "stagewise", "split", model, cut, "-o", parts], check=True
    )
    config = yaml.safe_load((parts / "pipeline.yaml").read_text())
    config["cluster"] = {"ray": ADDRESS}
    config.pop("workers", None)
    for module, node in zip(config["modules"].values(), ["left", "right"], strict=True):
        module["worker"] = {"threads": 1, "resources": {node: 1}}
    (parts / "pipeline.yaml").write_text(yaml.safe_dump(config))

    ids = np.random.default_rng(0).integers(1000, 20000, (REQUESTS, 4, 48))
    ones = np.ones_like(ids[0])
    requests = [{"input_ids": i, "attention_mask": ones, "token_type_ids": 0 * ones} for i in ids]
    with stagewise.Pipeline(parts / "pipeline.yaml") as pipeline:
        before = bytes_at_head()
        results = [result["last_hidden_state"] for result in pipeline.map(requests)]
        received, sent = bytes_at_head() - before

    whole = onnxruntime.InferenceSession(str(model))
    for request, result in zip(requests, results, strict=True):
        np.testing.assert_allclose(result, whole.run(None, request)[0], atol=1e-5)
    # What crosses the cut is as large as the output, and would count once in each direction.
    outputs = sum(result.nbytes for result in results)
    inputs = sum(array.nbytes for request in requests for array in request.values())
    print(f"inputs {inputs}, sent {sent}; outputs {outputs}, received {received}")
    assert outputs <= received < outputs * 1.4
    assert inputs <= sent < inputs + outputs * 0.4
