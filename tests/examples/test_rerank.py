"""The rerank example, served."""

import httpx
import numpy as np
from support.examples import CONFIGS
from support.servers import Server

# The model's card gives these logits for this query.
QUERY = "How many people live in Berlin?"
LOGITS = {
    "Berlin is well known for its museums.": -4.320078,
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square "
    "kilometers.": 8.607138,
}


def test_scores_are_those_of_the_models_card():
    body = {"model": "rerank", "query": QUERY, "documents": [*LOGITS, "", "far too long " * 300]}
    with Server(CONFIGS / "rerank/pipeline.yaml", "--rest-port", "0") as server:
        reply = httpx.post(f"{server.rest_url}/v2/rerank", json=body, timeout=60)
    scores = {each["index"]: each["relevance_score"] for each in reply.json()["results"]}
    assert (len(scores), next(iter(scores))) == (4, 1)
    logits = [np.log(scores[index] / (1 - scores[index])) for index in (0, 1)]
    np.testing.assert_allclose(logits, list(LOGITS.values()), atol=1e-3)
