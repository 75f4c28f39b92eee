"""What the load says about streams, state and concurrency, and how `check` shows them."""

import pytest
from support.models import text_model

from stagewise.scheduler.describe import describe, format_description

CODE = """
def one(x): return x
def source(x): yield x
def keep(x, h): return x, h
def keep_two(x, h, g): return x, h
def keep_and_yield(x, h=0): yield x
async def wait(x): return x
"""
INNER = """
    inputs: {x: {}, h: {dtype: float32, shape: [2, n, 3]}}
    modules: {m: {python: "code.py:keep", inputs: {x: inputs.x, h: inputs.h}, outputs: [y, h]}}
    outputs: {y: m.y, h: m.h}
"""
MODELS = {
    "layers": """g (float[n, 3] x, float[2, n, 3] h) => (float[n, 3] y, float[2, n, 3] h_next)
        { y = Abs(x) h_next = Add(h, x) }""",
    "mixing": """g (float[n, 3] x, float[2, n, 3] h) => (float[n, 3] y, float[2, n, 3] h_next)
        { y = Abs(x) h_next = Softmax<axis = 1>(h) }""",
    "swapped": """g (float[n, 3] x, float[a, n, 3] h) => (float[n, 3] y, float[b, c, 3] h_next)
        { y = Abs(x) h_next = Transpose<perm = [1, 0, 2]>(h) }""",
    "narrowing": """g (float[n, 3] x, double[n, 3] h) => (float[n, 3] y) { y = Abs(x) }""",
}
X, STREAM = "inputs: {x: inputs.x}", "inputs: {x: s.y}"
BATCH, ON_AXIS_1 = "batch: {max_size: 2}", "state: {h: {from: h_next, axis: 1}}"


@pytest.fixture
def project(project):
    project.write("code.py", CODE)
    project.write("inner.yaml", INNER)
    for name, text in MODELS.items():
        text_model(project.folder / f"{name}.onnx", text)
    return project


def code(function, keys, outputs="[y]"):
    return f'python: "code.py:{function}", outputs: {outputs}, {keys}'


def pipeline(module):
    return f"""
        inputs: {{x: {{}}, number: {{dtype: int64, shape: []}}}}
        modules:
          s: {{{code("source", X)}}}
          m: {{{module}}}
        outputs: {{y: m.y, s: s.y}}
    """


def keeping(state, h="{}"):
    return code("keep", f"{X}, state: {state}", f"{{y: {{}}, h: {h}}}")


MISTAKES = [
    (code("one", f"{X}, when: s.y"), "'s.y' is a stream", "nested pipeline"),
    (code("source", f"{X}, {BATCH}"), "cannot be batched: it is a generator"),
    (code("one", f"{STREAM}, iterate: [x], {BATCH}"), "cannot be batched: it has `iterate`"),
    (code("one", f"{X}, stateful: session, {BATCH}"), "belongs to one session"),
    (code("one", X, "{y: {final: true}}"), "is `final`, but module 'm' is no generator"),
    (code("source", f"{X}, for_each: [x]", "{y: {}, n: {final: true}}"), "has `for_each`"),
    (code("source", X, "{y: {sequence: true}}"), "sequences cannot be nested"),
    (code("one", f"{STREAM}, iterate: [xx]"), "not one of its bound inputs", "mean 'x'"),
    (code("one", f"{STREAM}, iterate: [x], for_each: [x]"), "both `iterate` and `for_each`"),
    (code("one", "inputs: {x: inputs.number}, iterate: [x]"), "which is a scalar"),
    (f"onnx: rows.onnx, {STREAM}, iterate: [x]", "a model, which cannot iterate"),
    (f"pipeline: inner.yaml, {STREAM}, iterate: [x], state: {{h: h}}", "a module inside it"),
    (f"onnx: rows.onnx, {STREAM}", "is stream of", "`for_each`"),
    (code("one", "inputs: {x: [s.y, inputs.number]}"), "its alternative 'inputs.number'"),
    (code("one", f"{X}, stateful: true, concurrency: 2"), "one by one"),
    (code("one", f"{X}, concurrency: 0"), "concurrency", "1"),
    (code("one", f"{X}, stateful: sessions"), "stateful", "session"),
    (keeping("{h: hh}"), "'hh', which is not one of its outputs", "mean 'h'"),
    (keeping("{hh: h}"), "has `state` for input 'hh', which it does not have", "mean 'h'"),
    (code("one", f"{X}, state: {{x: y}}"), "both bound and `state`"),
    (keeping("{h: h}"), "has no first value", "`initial`"),
    (keeping("{h: h}", "{dtype: json}"), "has no first value"),
    (keeping("{h: h}", "{dtype: int8, shape: [100000, 100000]}"), "zeros would take over 64 MB"),
    (keeping("{h: {from: h, axis: 1}}", "{dtype: int8, shape: [n]}"), "has no axis 1"),
    (keeping("{h: {from: h, axis: -1}}"), "axis", "0"),
    (keeping("{h: {from: h, axis: 2, initial: [[0]]}}"), "'h'", "no axis 2"),
    (keeping("{h: {from: h, initial: words}}", "{dtype: int8}"), "'h'", "int8"),
    (keeping("{h: {from: h, initial: [1, 2]}}", "{shape: [3]}"), "'h'", "[3]"),
    (keeping("{h: {from: h, initial: {file: no.npy}}}"), "no.npy"),
    (keeping("{h: {initial: 0}}"), "from"),
    (code("keep_and_yield", f"{X}, state: {{h: y}}"), "which is a stream", "`final: true`"),
    (code("keep_and_yield", f"{X}, state: {{h: y}}, for_each: [x]"), "a stream", "`for_each`"),
    (code("keep", f"{X}, state: {{h: {{from: y, initial: [0]}}}}, for_each: [h]"), "is `state`"),
    (code("keep", f"{X}, state: {{h: {{from: y, initial: [0]}}}}, iterate: [h]"), "is `state`"),
    (
        code("keep_two", f"{X}, state: {{h: {{from: y, initial: 0}}, g: {{from: y, axis: 1}}}}"),
        "another `axis`",
    ),
    (f"onnx: narrowing.onnx, {X}, state: {{h: y}}", "the dtypes differ"),
    (f"onnx: layers.onnx, {X}, state: {{h: h_next}}, {BATCH}", "size on axis 0", "axis: N"),
    (f"onnx: mixing.onnx, {X}, {ON_AXIS_1}, {BATCH}", "across the rows", "[2, batch, 3]"),
    (f"onnx: swapped.onnx, {X}, {ON_AXIS_1}, {BATCH}", "'h_next'", "axis"),
    (f"pipeline: inner.yaml, {X}, state: {{h: {{from: h, axis: 1}}}}, {BATCH}", "'m/m' inside"),
]


@pytest.mark.parametrize("case", MISTAKES, ids=lambda case: case[1])
def test_a_mistake_is_named_once_and_placed(project, case):
    module, *words = case
    error = project.error(pipeline(module))
    assert error.startswith("main.yaml:4:") and all(word in error for word in words), error


@pytest.mark.parametrize(
    ("keys", "is_hinted"), [("", True), ("concurrency: 1", False), ("stateful: true", False)]
)
def test_an_async_module_gets_a_hint_until_its_author_has_chosen(project, keys, is_hinted):
    warnings = project.load(pipeline(code("wait", f"{X}, {keys}"))).warnings
    assert any("`concurrency: N`" in warning for warning in warnings) == is_hinted


def test_state_is_joined_along_its_axis(project):
    module = project.load(pipeline(f"onnx: layers.onnx, {X}, {ON_AXIS_1}, {BATCH}")).modules["m"]
    assert module.batch and module.spec.joined == ("x", "h")
    assert module.state["h"].initial.shape == (2, 1, 3)


def test_the_description_shows_streams_and_state_but_no_first_value(project):
    description = describe(
        project.load(f"""
            modules:
              s: {{{code("source", X, "{y: {dtype: string, shape: []}, n: {final: true}}")}}}
              r: {{{code("wait", f"{STREAM}, iterate: [x], concurrency: 4")}}}
              t: {{{code("one", f"{STREAM}, for_each: [x], stateful: session")}}}
              m: {{{keeping("{h: {from: h, initial: sesame}}")}}}
              v: {{onnx: layers.onnx, {X}, {ON_AXIS_1}}}
            outputs: {{t: t.y, r: r.y, n: s.n}}
        """)
    )
    assert description["outputs"]["t"]["stream"] and "stream" not in description["outputs"]["n"]
    assert description["modules"]["v"]["state"] == {"h": {"from": "h_next", "axis": 1}}
    assert "sesame" not in str(description)
    lines = {line.strip() for line in format_description(description).splitlines()}
    assert {
        "pipeline main (serial, needs a session)",
        "y: stream of string [] -> r.x, t.x",
        "n: any, final -> outputs.n",
        "r (python, iterates over x, concurrency 4)",
        "t (python, for each x, stateful for each session)",
        "h: float32 [2, n, 3] <- the session's last h_next, sessions on axis 1",
        "h_next: float32 [2, n, 3] -> v.h (state)",
        "t: stream of any <- t.y",
    } - lines == set()
