"""Generation in a worker. tests/generate has the rest."""

import numpy as np
from support.behaviour import streaming
from support.decoders import Reference, llm, write_export


def test_a_generation_outlives_its_worker(bench):
    keys = llm(write_export(bench.folder / "model"), worker="both", concurrency=2)
    # The reader shares the worker, and kills it once.
    keys["modules"]["sum"] = streaming(
        "running_total", "llm.token", iterate=["x"], args=bench.args | {"dies_at": 9}, worker="both"
    )
    keys["outputs"] = {"y": "sum.y"}
    pipeline, reference = bench.start(**keys, workers={"both": {}}), Reference("grouped")
    prompts = ["Hello", "Hello again", "Bye"]
    tickets = [pipeline.run({"prompt": prompt, "max_tokens": 40}) for prompt in prompts]
    for prompt, ticket in zip(prompts, tickets, strict=True):
        expected = np.cumsum(reference(prompt.encode(), 40))
        assert pipeline.get_output(ticket)["y"] == expected.tolist()
    assert pipeline.stats()["workers"]["both"]["restarts"] == 1
