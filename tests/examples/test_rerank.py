"""The rerank example, served."""

import runpy
import shutil

import httpx
import numpy as np
from support.examples import CONFIGS
from support.servers import Server

from stagewise.executor.config.loader import load_graph
from stagewise.scheduler.passes.lower import lower

# The model's card gives these logits for this query.
QUERY = "How many people live in Berlin?"
LOGITS = {
    "Berlin is well known for its museums.": -4.320078,
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square "
    "kilometers.": 8.607138,
}


def test_scores_are_those_of_the_models_card(tmp_path):
    example = shutil.copytree(CONFIGS / "rerank", tmp_path / "rerank")
    runpy.run_path(str(example / "make_model.py"), run_name="__main__")
    body = {"model": "rerank", "query": QUERY, "documents": [*LOGITS, "", "far too long " * 300]}
    with Server(example / "pipeline.yaml", "--rest-port", "0") as server:
        reply = httpx.post(f"{server.rest_url}/v2/rerank", json=body, timeout=60)
    (reason,) = lower(load_graph(example / "pipeline.yaml", mode="serial")).reasons
    assert reason.startswith("'score' skips its padding")
    scores = {each["index"]: each["relevance_score"] for each in reply.json()["results"]}
    assert (len(scores), next(iter(scores))) == (4, 1)
    logits = [np.log(scores[index] / (1 - scores[index])) for index in (0, 1)]
    np.testing.assert_allclose(logits, list(LOGITS.values()), atol=1e-3)
