import numpy as np
import pytest
from support.behaviour import module
from support.waiting import wait_until

import stagewise

REQUESTS = 2000
LARGE = 40_000
LEFT = {"resources": {"left": 1}}
# Two such replicas cannot share a node.
EVERYWHERE = {"replicas": 2, "threads": 5}
APART = {"replicas": 2, "resources": {"seat": 1}}


def size_of(number):
    """Objects cost more, so most requests that are far from the node's death have none."""
    return LARGE if number % 20 == 0 or abs(number - REQUESTS // 2) < 50 else 10


def outputs_of(number):
    return ["use", "timed"] if abs(number - REQUESTS // 2) < 300 else ["use"]


def test_a_node_dies_in_the_middle_of_the_work(private, bench, cluster_folder):
    """One pipeline, since a node dies only once: `outputs` picks what a request runs."""
    modules = {
        "make": module("inflate", {"x": "inputs.x", "size": "inputs.size"}, worker="both"),
        "use": module("scale", {"x": "make.y"}, worker="left"),
        # Its result must still be fetched from the node that dies, and its time runs meanwhile.
        "timed": module("identity", {"x": "make.y"}, timeout_ms=1500, worker=APART),
        # These keep a tensor from `make` waiting, on whichever node made it, until the gate opens.
        "gate": module("gated", {"x": "inputs.gate"}, args=bench.args, worker=LEFT),
        "late": module("add", {"a": "make.y", "b": "gate.y"}, worker="left"),
        "effect": module(
            "logged",
            args={**bench.args, "name": "effects"},
            when="inputs.act",
            side_effects=True,
            worker="left",
        ),
    }
    pipeline = private.start(
        modules,
        {"use": "use.y", "late": "late.y", "timed": "timed.y"},
        workers={"both": EVERYWHERE, "left": LEFT},
        inputs={
            "x": {},
            "size": {"default": LARGE},
            "gate": {"default": -1},
            "act": {"dtype": "bool", "default": False},
        },
    )
    # Sent in a burst, they are shared between the nodes.
    held = {n: pipeline.run({"x": n, "act": n % 4 > 1}, outputs=["late"]) for n in range(40)}
    wait_until(lambda: pipeline.stats()["stages"]["make"]["calls"] == len(held), "all are made")

    signal = cluster_folder / "kill-right"
    window = []
    for number in range(REQUESTS + 16):
        if number < REQUESTS:
            inputs = {"x": number % 60, "size": size_of(number)}
            window.append(pipeline.run(inputs, outputs=outputs_of(number)))
        if number == REQUESTS // 2:
            signal.touch()
        if number >= 16:
            results = pipeline.get_output(window[number - 16], timeout=120)
            made = np.full(size_of(number - 16), (number - 16) % 60)
            expected = {"use": made * 2, "timed": made}
            for name in outputs_of(number - 16):
                assert np.array_equal(results[name], expected[name])
    assert not signal.exists(), "the node was killed too late"
    assert pipeline.stats()["workers"]["both"]["restarts"] == 1
    assert pipeline.stats()["workers"]["timed"]["restarts"] == 1

    made = pipeline.stats()["stages"]["make"]["calls"]
    bench.open_gate()
    refused = 0
    for number, ticket in held.items():
        try:
            assert np.all(pipeline.get_output(ticket, timeout=120)["late"] == number - 1)
        except stagewise.ModuleError as error:
            assert number % 4 > 1 and error.module == "effect"
            assert "lost with its node" in str(error) and "has side effects" in str(error)
            refused += 1
    assert refused and pipeline.stats()["stages"]["make"]["calls"] > made
    assert sorted(map(int, bench.lines("effects"))) == [n for n in held if n % 4 > 1]
    with pytest.raises(stagewise.ConfigError, match="no node has more than 0 right"):
        private.start({"m": module("identity", worker={"resources": {"right": 1}})})
