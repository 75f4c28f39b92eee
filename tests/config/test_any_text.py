"""Any text gives a sound graph or a ConfigError."""

import json
import re

import msgspec
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from support.config_files import Project

from stagewise import ConfigError
from stagewise.scheduler.describe import describe, format_description

INNER = """
inputs: {x: , k: {default: 1}}
modules: {m: {python: "stages.py:two", inputs: {a: inputs.x, b: inputs.k}, outputs: [y]}}
outputs: [m.y]
"""
RICH = """\
name: rich
inputs:
  x: {dtype: float32, shape: [n, 3], default: [[1, 2, 3]]}
  go: {optional: true}
  s: {dtype: bytes, sequence: true}
workers:
  w: &w {replicas: 2, cpu_affinity: "0-1", device: cpu, env: {A: "${B:-c}"}}
modules:
  a: {python: "stages.py:Tunable", inputs: {x: inputs.x}, outputs: {y: {shape: [n, 3]}}, worker: w}
  b:
    pipeline: inner.yaml
    inputs: {x: [a.y, inputs.x]}
    when: not inputs.go
    batch: {max_size: 2, pad: {x: 0}}
    worker: {<<: *w}
  c:
    python: stages.py:anything
    args: {k: [1, {d: e}]}
    files: {f: stages.py}
    inputs: {x: b.0, s: inputs.s}
    outputs: [y]
    for_each: [s]
    timeout_ms: 5
    stateful: true
outputs: {y: c.y, z: [b.0, a.0]}
params: {p: a}
warmup: [{s: [a, {file: stages.py}], x: [[0, 0, 0]]}]
limits: {max_memory_mb: 1}
"""
# No `remote`, and nothing importable: a made-up file must reach neither network nor library.
WORDS = sorted({*re.findall(r"[\w.:/-]+", RICH), "", "~", "-1", "1e999", ".nan", "b/m", "\0"})
VALUES = st.recursive(
    st.sampled_from(WORDS) | st.none() | st.booleans() | st.integers() | st.floats(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3)
    ),
    max_leaves=5,
)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("any"))
    project.write("inner.yaml", INNER)
    return project


def assert_sound(graph):
    known = {f"inputs.{name}" for name in graph.inputs}
    for module in graph.modules.values():
        assert known.issuperset(module.reads)
        assert set(module.for_each) <= set(module.inputs) <= set(module.signature.inputs)
        known.update(module.writes)
        if module.body:
            assert_sound(module.body)
    assert all(known.issuperset(binding) for binding in graph.outputs.values())


def load_or_refuse(project, content):
    try:
        graph = project.load(content)
    except ConfigError as error:
        assert re.match(r".+\.\w+:\d+:\d+: \S", str(error))
        return
    assert_sound(graph)
    assert {module.worker for module in graph.leaves()} <= {None, *graph.workers}
    msgspec.msgpack.encode(graph)
    format_description(json.loads(json.dumps(describe(graph), allow_nan=False)))


def test_the_file_that_is_mutated_is_right(project):
    assert_sound(project.load(RICH))


@seeded
@given(st.binary() | st.text().map(str.encode))
def test_any_bytes(project, content):
    load_or_refuse(project, content)


@seeded
@given(st.integers(0, len(RICH)), st.integers(0, 12), st.text("{}[]:,&*!$-'\"\n\t w1", max_size=4))
def test_any_slip_of_the_hand(project, start, length, typed):
    load_or_refuse(project, (RICH[:start] + typed + RICH[start + length :]).encode())


def slots(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from slots(node[key])


@seeded
@given(st.lists(st.tuples(st.integers(0, 10**4), VALUES), min_size=1, max_size=2))
def test_any_value_in_any_place(project, changes):
    tree = yaml.safe_load(RICH)
    places = list(slots(tree))
    for index, value in changes:
        parent, key = places[index % len(places)]
        parent[key] = value
    load_or_refuse(project, yaml.safe_dump(tree).encode())
