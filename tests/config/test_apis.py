"""The key `api`, as it is checked at load."""

import pytest

from stagewise.scheduler.describe import describe, format_description

EMBED = """
inputs: {text: {dtype: string, shape: [n]}}
modules:
  m: {python: stages.py:one, inputs: {x: inputs.text},
      outputs: {y: {dtype: float32, shape: [n, 4]}}}
outputs: {embedding: m.y}
"""
RENAMED = EMBED.replace("text", "sentences")


@pytest.mark.parametrize("api", ["[embeddings]", "{embeddings: {}}", "{embeddings: }"])
def test_roles_are_the_ports_of_their_names(project, api):
    graph = project.load(f"{EMBED}api: {api}")
    assert graph.apis == {"embeddings": {"text": "text", "embedding": "embedding"}}


def test_a_role_is_mapped_to_another_port_and_described(project):
    description = describe(project.load(RENAMED + "api: {embeddings: {text: sentences}}"))
    assert description["api"] == {"embeddings": {"text": "sentences", "embedding": "embedding"}}
    assert format_description(description).endswith("embeddings: sentences as text, embedding")


def test_an_output_named_as_a_field_of_the_reply_is_warned_of(project):
    graph = project.load(EMBED.replace("m.y", "m.y, usage: m.y") + "api: [embeddings]")
    assert "leaves out output 'usage'" in graph.serious_warnings[0]


@pytest.mark.parametrize(
    ("pipeline", "api", "told"),
    [
        (EMBED, "[embedings]", "6:7: there is no API 'embedings'\n  did you mean 'embeddings'?"),
        (EMBED, "embeddings", "'api' must be a list or a mapping"),
        (EMBED, "{embeddings: [text]}", "'api.embeddings' must be a mapping"),
        (RENAMED, "{embeddings: {txt: sentences}}", "has no role 'txt'"),
        (RENAMED, "[embeddings]", "write `api: {embeddings: {text: NAME}}`"),
        (RENAMED, "{embeddings: {text: sentence}}", "did you mean 'sentences'?"),
        (EMBED, "{embeddings: {prompt_tokens: count}}", "needs an output 'count'"),
        (EMBED.replace("[n]", "[]"), "[embeddings]", "but input 'text' is string []"),
        (EMBED.replace("float32", "int64"), "[embeddings]", "needs floats [n, d] as its"),
        (EMBED.replace("4]", "4], sequence: true"), "[embeddings]", "is sequence of float32"),
        (EMBED.replace("m: {", "m: {stateful: session, "), "[embeddings]", "has no sessions"),
        # One mistake is told once.
        (EMBED.replace("m.y", "m.z"), "[embeddings]", "'m.z', which does not exist"),
    ],
)
def test_mistakes_are_told(project, pipeline, api, told):
    assert told in project.error(f"{pipeline}api: {api}")
