"""The embed example, and the cascade that nests it. One file, so that one process downloads."""

import json
import random
import shlex
import subprocess
import sys

import numpy as np
import openai
import pytest
import yaml
from support.examples import CONFIGS, PlainEncoder, counters_of
from support.pages import VOCABULARY
from support.servers import Server

import stagewise
from stagewise.executor.config.loader import load_graph
from stagewise.scheduler.passes.lower import lower


@pytest.fixture(scope="module")
def plain():
    return PlainEncoder()


@pytest.fixture(scope="module")
def embed():
    with stagewise.Pipeline(CONFIGS / "embed/pipeline.yaml") as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def cascade():
    with stagewise.Pipeline(CONFIGS / "cascade/pipeline.yaml") as pipeline:
        yield pipeline


def test_embeddings_equal_plain_onnx_runtime(embed, plain):
    texts = ["a cat", "", "Grüße aus 東京 🙂", "far too long " * 200]
    embedding = embed.infer({"text": texts})["embedding"]
    assert embedding.dtype == np.float32
    np.testing.assert_allclose(embedding, plain(texts), atol=1e-4, rtol=0)
    np.testing.assert_allclose(np.linalg.norm(embedding, axis=1), 1, atol=1e-5)


def test_no_texts_give_no_embeddings(embed):
    assert embed.infer({"text": []})["embedding"].shape == (0, 384)


def test_requests_are_batched_and_their_results_unchanged(embed, plain):
    rng = random.Random(0)
    texts = [" ".join(rng.sample(VOCABULARY.split(), rng.randint(8, 30))) for _ in range(96)]
    before = counters_of(embed, "encode")["tasks"]
    tickets = [embed.run({"text": [text]}) for text in texts]
    results = np.concatenate([embed.get_output(ticket)["embedding"] for ticket in tickets])
    np.testing.assert_allclose(results, plain(texts), atol=1e-4, rtol=0)
    assert 0 < counters_of(embed, "encode")["tasks"] - before < len(texts)


def test_the_model_skips_its_padding():
    (reason,) = lower(load_graph(CONFIGS / "embed/pipeline.yaml", mode="serial")).reasons
    assert reason.startswith("'encode' skips its padding")
    assert "36 of 48 matrix products" in reason


def test_the_demo_ranks_the_sentences_about_plants_first_and_its_curl_line_works(plain):
    command = [sys.executable, CONFIGS / "embed/demo.py"]
    query, *ranking, _, _, serve, curl = subprocess.check_output(command, text=True).splitlines()
    assert "houseplants" in query
    assert len(ranking) == 5
    assert {line.split()[1] for line in ranking[:2]} == {"Water", "Most"}

    with Server(*shlex.split(serve.replace("8000", "0"))[2:]) as server:
        curl = curl.replace("localhost:8000", server.rest_url)
        reply = json.loads(subprocess.check_output(shlex.split(curl)))
        with openai.OpenAI(base_url=f"{server.rest_url}/v1", api_key="none") as client:
            (stock,) = client.embeddings.create(model="embed", input="a cat").data
    vectors = [reply["data"][0]["embedding"], stock.embedding]
    np.testing.assert_allclose(vectors, plain(["a cat"] * 2), atol=1e-4, rtol=0)


def test_the_cascade_leaves_the_model_alone_when_keywords_are_clear(cascade):
    before = counters_of(cascade, "embed/encode")["calls"]
    result = cascade.infer({"text": "I forgot my PASSWORD again."}, outputs=["topic"])
    assert result["topic"].item() == "account"
    assert cascade.infer({"text": "Where is my refund?"})["by_keywords"]
    assert counters_of(cascade, "embed/encode")["calls"] == before


@pytest.mark.parametrize(
    ("text", "topic"),
    [
        ("The box never turned up", "delivery"),
        ("You took too much money from me", "billing"),
        ("It will not let me sign in", "account"),
        # Keywords of two topics.
        ("The app crashes and closes whenever I open an invoice", "fault"),
    ],
)
def test_the_cascade_asks_the_model_otherwise(cascade, text, topic):
    result = cascade.infer({"text": text})
    assert (result["topic"].item(), result["by_keywords"].item()) == (topic, False)


def test_the_cascades_centres_match_its_topics(plain):
    topics = yaml.safe_load((CONFIGS / "cascade/topics.yaml").read_bytes())
    means = np.stack([plain(topic["examples"]).mean(axis=0) for topic in topics.values()])
    expected = means / np.linalg.norm(means, axis=1, keepdims=True)
    np.testing.assert_allclose(np.load(CONFIGS / "cascade/centres.npy"), expected, atol=1e-4)
