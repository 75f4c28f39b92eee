import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from stagewise.executor.config.writer import WIDTH, Verbatim, format_pipeline

AWKWARD = ["no", "On", "null", "~", "010", "1e-2", "0x1f", "", " a", "a: b", "#", "<<", "é\u2028"]
texts = st.sampled_from([*AWKWARD, "${HOME}", "$$", "x" * 1100]) | st.text(max_size=8)
scalars = texts | st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)


def escaped(value):
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return value.replace("$", "$$") if isinstance(value, str) else value


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(name=texts, args=values, note=st.text(max_size=20))
def test_what_is_written_reads_back(name, args, note):
    document = {"name": name, "modules": {name: {"args": args}}, "outputs": [name]}
    text = format_pipeline(document, header=[note], notes={name: [note]})
    assert yaml.safe_load(text) == {"version": 1, **escaped(document)}


def test_layout():
    document = {
        "name": "no",
        "inputs": {"010": {"dtype": "float32", "shape": ["n", 3]}},
        "modules": {
            "far": {
                "remote": {"target": Verbatim("${HOST:-a:1}"), "model": "$5"},
                "inputs": {"x": "inputs.010"},
            }
        },
        "outputs": {"y": "far.y"},
    }
    assert format_pipeline(document, header=["Made."], notes={"far": ["One\nline."]}) == (
        '# Made.\nversion: 1\nname: "no"\n\n'
        'inputs:\n  "010": {dtype: float32, shape: [n, 3]}\n\n'
        "modules:\n  # One line.\n  far:\n"
        '    remote: {target: "${HOST:-a:1}", model: "$$5"}\n'
        "    inputs: {x: inputs.010}\n\n"
        "outputs:\n  y: far.y\n"
    )


def test_long_mappings_are_spread_over_lines():
    for count in range(1, 12):
        inputs = {f"input_{i}": f"before.output_{i}" for i in range(count)}
        text = format_pipeline({"modules": {"after": {"inputs": inputs}}})
        assert max(map(len, text.splitlines())) <= WIDTH
