"""The shipped JSON Schema, and the reference page, agree with the reader."""

import json
import re
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

from stagewise.executor.config.json_schema import PATH, json_schema

ROOT = Path(__file__).parents[2]
SHIPPED = json.loads(PATH.read_text())
REFERENCE = ROOT / "docs" / "config.md"


def is_valid(text):
    # An editor sees every key as text.
    return Draft202012Validator(SHIPPED).is_valid(json.loads(json.dumps(yaml.safe_load(text))))


def test_it_is_current():
    assert json_schema() == SHIPPED, "run: python -m stagewise.executor.config.json_schema"
    Draft202012Validator.check_schema(SHIPPED)


def test_every_key_is_described_and_documented():
    reference = REFERENCE.read_text()
    for definition in (SHIPPED, *SHIPPED["$defs"].values()):
        for key, entry in definition["properties"].items():
            assert "description" in json.dumps(entry), key
            assert f"`{key}`" in reference


def test_the_examples_fit():
    texts = [path.read_text() for path in ROOT.glob("configs/*/pipeline.yaml")]
    texts += re.findall(r"```yaml\n(.*?)```", REFERENCE.read_text(), re.DOTALL)
    assert len(texts) > 5
    assert [text for text in texts if not is_valid(text)] == []


@pytest.mark.parametrize(
    "text",
    [
        "{version: 1, mode: '${MODE:-serial}', name: 010, outputs: [a.0, [a.y, b.y]]}",
        "inputs: [no, 887]",
        "inputs: {a: , b: {dtype: FP32, shape: [n, -1, 3], sequence: true, default: [1]}}",
        "modules: {m: {remote: {target: 'host:1', model: m}, worker: {}, for_each: x}}",
        "modules: {m: {pipeline: a.yaml, when: not a.b, batch: {max_size: 2, pad: {x: 0}}}}",
        "modules: {m: {onnx: a, options: {providers: [A]}, timeout_ms: 1e3, stateful: true}}",
        "workers: {a: {replicas: '2', threads: '${N}', cpu_affinity: [0, 1], env: {A: 1}}}",
        "workers: {a: {cpu_affinity: '0-3,8', device: 'cuda:0', resources: {gpu: 0.5}}}",
        "{params: {g: m}, warmup: [{x: {file: a}}], limits: {max_requests: 1}, cluster: {ray: a}}",
    ],
)
def test_it_accepts(text):
    assert is_valid(text)


@pytest.mark.parametrize(
    "text",
    [
        "output: {}",
        "mode: fast",
        "modules: {m: {inputs: {}}}",
        "modules: {m: {onnx: a, python: b}}",
        "modules: {m: {onnx: a, batch: {}}}",
        "workers: {a: {replicas: 0}}",
        "workers: {a: {replicas: many}}",
    ],
)
def test_it_refuses(text):
    assert not is_valid(text)
