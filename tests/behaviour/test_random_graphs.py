"""On random pipelines, every way of running agrees with a plain loop."""

import random

import pytest
from support.behaviour import RAY_ADDRESS
from support.random_graphs import RandomPipeline, assert_same

import stagewise


def check_agreement(folder, seed, mode):
    chance = random.Random(seed)
    pipeline = RandomPipeline(chance, folder, onnx=True)
    path = pipeline.write(**({"cluster": {"ray": RAY_ADDRESS}} if RAY_ADDRESS else {}))
    requests = [pipeline.request(chance, number) for number in range(25)]
    for optimize in (True, False):
        with stagewise.Pipeline(path, mode=mode, optimize=optimize) as running:
            tickets = [running.run(inputs, outputs=outputs) for inputs, outputs in requests]
            for ticket, (inputs, outputs) in zip(tickets, requests, strict=True):
                try:
                    expected = pipeline.evaluate(inputs, outputs)
                except ValueError:
                    with pytest.raises(stagewise.ModuleError, match="poison"):
                        running.get_output(ticket)
                else:
                    assert_same(running.get_output(ticket), expected)


@pytest.mark.local_only
@pytest.mark.parametrize("seed", range(40))
def test_serial(tmp_path, seed):
    check_agreement(tmp_path, seed, "serial")


@pytest.mark.parametrize("seed", range(10))
def test_parallel(tmp_path, seed):
    check_agreement(tmp_path, seed, "parallel")
