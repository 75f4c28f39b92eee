"""Each mistake is told once, where it stands, and all of a file's together."""

import numpy as np
import pytest
from support.config_files import chain
from support.models import text_model

RIGHT = """
inputs:
  x: {dtype: float32, shape: [n, 3]}
  ids: {dtype: int64, shape: [n, length]}
  go: {dtype: bool, shape: [1]}
workers:
  shared: {replicas: 2}
modules:
  encode:
    onnx: rows.onnx
    inputs: {x: inputs.x}
    worker: shared
  pool:
    python: stages.py:two
    inputs: {a: encode.y, b: inputs.x}
    outputs: [mean]
    when: inputs.go
  embed:
    onnx: tokens.onnx
    inputs: {ids: inputs.ids}
    batch: {max_size: 4, pad: {ids: 0}}
outputs: {mean: pool.mean, y: embed.y}
params: {weights: encode}
warmup: [{x: [[1, 2, 3]], ids: [[1]], go: [true]}]
"""
COLD = RIGHT.partition("warmup")[0]

# What is replaced, by what, where the mistake is then told, and what the message must say.
MISTAKES = [
    ("a: encode.y", "a: encod.y", "14:17", ["no module 'encod'", "did you mean 'encode.y'?"]),
    ("a: encode.y", "a: encode.yy", "14:17", ["y (float32 [n, 3])", "did you mean 'encode.y'?"]),
    ("a: encode.y", "a: encode.2", "14:17", ["'encode.2', which does not exist"]),
    ("a: encode.y", "a: encode", "14:17", ["not a source", "did you mean 'encode.y'?"]),
    ("a: encode.y", "a: x", "14:17", ["did you mean 'inputs.x'?"]),
    ("a: encode.y", "a: [encode.y, encode.w]", "14:28", ["'encode.w'"]),
    ("a: encode.y", "a: []", "14:17", ["must not be an empty list"]),
    ("a: encode.y", "a: ", "14:17", ["must be text or a list, but is empty"]),
    ("b: inputs.x", "b: inputs.X", "14:30", ["inputs are: x (", "did you mean 'inputs.x'?"]),
    (", b: inputs.x", "", "14:5", ["module 'pool' input 'b' is not bound"]),
    ("{x: inputs.x}", "{image: inputs.x}", "10:14", ["does not have", "did you mean 'x'?"]),
    ("{x: inputs.x}", "{x: pool.mean}", "10:17", ["cycle: encode -> pool -> encode"]),
    ("when: inputs.go", "when: pool.mean", "16:11", ["cycle: pool -> pool"]),
    ("float32", "float64", "10:17", ["takes float32 [n, 3]", "'inputs.x' is float64", "dtypes"]),
    ("[n, 3]", "[n]", "10:17", ["the ranks differ: 1 is given and 2 is needed"]),
    ("[n, 3]", "[n, 4]", "10:17", ["axis 1 differs: 4 is given and 3 is needed"]),
    ("[n, 3]", "[n, 3], sequence: true", "10:17", ["a sequence is not a tensor"]),
    ("[n, 3]", "[n, -2]", "2:34", ["must be at least -1"]),
    ("[n, 3]", f"[{'1, ' * 33}]", "2:30", ["has 33 entries; the limit is 32"]),
    ("float32", "float", "2:14", ["no dtype 'float'", "did you mean 'float32'?"]),
    ("{mean: pool.mean, y: embed.y}", "{0: pool.mean, 2: embed.y}", "21:1", ["no output 1"]),
    ("{mean: pool.mean, y: embed.y}", "[pool.mean, ~, embed.y]", "21:22", ["'outputs[1]'"]),
    ("outputs: {mean: pool.mean, y: embed.y}", "", "1:1", ["has no outputs"]),
    ("outputs: {mean", "output: {mean", "21:1", ["unknown key", "did you mean 'outputs'?"]),
    ("inputs:\n  x", "input:\n  x", "1:1", ["did you mean 'inputs'?"]),
    ("modules:", "module:", "7:1", ["did you mean 'modules'?"]),
    ("workers:", "worker:", "5:1", ["did you mean 'workers'?"]),
    ("inputs: {a", "input: {a", "14:5", ["'modules.pool' has an unknown key 'input'"]),
    ("outputs: [mean]", "output: [mean]", "15:5", ["did you mean 'outputs'?"]),
    ("outputs: [mean]", "outputs: [mean, mean]", "15:21", ["'mean' is listed twice"]),
    ("worker: shared", "replicas: 2", "11:5", ["it belongs under `worker`"]),
    ("onnx: rows.onnx", "onxx: rows.onnx", "9:5", ["did you mean 'onnx'?"]),
    ("    onnx: rows.onnx\n", "", "8:3", ["has no kind", "onnx, python, pipeline, remote"]),
    ("worker: shared", "python: a.py:b", "8:3", ["is both onnx and python"]),
    ("rows.onnx", "row.onnx", "9:11", ["does not exist", "did you mean 'rows.onnx'?"]),
    ("rows.onnx", "stages.py", "9:11", ["module 'encode'", "stages.py"]),
    ("stages.py:two", "stages.py:tow", "13:13", ["did you mean 'two'?"]),
    ("stages.py:two", "no_such_package:f", "13:13", ["No module named 'no_such_package'"]),
    ("when: inputs.go", "files: {f: nowhere}", "16:16", ["file 'f'", "does not exist"]),
    ("worker: shared", "worker: share", "11:13", ["did you mean 'shared'?"]),
    ("replicas: 2", "replicas: 0", "6:22", ["must be at least 1, but is '0'"]),
    ("replicas: 2", "replicas: 1.5", "6:22", ["must be a whole number"]),
    ("replicas: 2", "device: gpu", "6:20", ["no device 'gpu'", "cuda:N"]),
    ("replicas: 2", "cpu_affinity: 3-1", "6:26", ["'3-1'"]),
    ("replicas: 2", "cpu_affinity: 0-999999999", "6:26", ["up to 8191"]),
    ("replicas: 2", "env: {A=B: c}", "6:18", ["`=` in its name"]),
    ("worker: shared", "worker: shared\n    stateful: true", "12:15", ["has 2 replicas"]),
    ("when: inputs.go", "when: not inputs.x", "16:11", ["takes one bool", "float32 [n, 3]"]),
    ("shape: [1]", "shape: [2]", "16:11", ["takes one bool"]),
    ("when: inputs.go", "for_each: [aa]", "16:16", ["not one of its bound", "mean 'a'?"]),
    ("when: inputs.go", "timeout_ms: 0", "16:17", ["must be more than 0"]),
    ("max_size: 4, ", "", "20:5", ["'modules.embed.batch.max_size' is missing"]),
    ("{ids: 0}", "{id: 0}", "20:32", ["pads 'id'", "did you mean 'ids'?"]),
    ("{ids: 0}", "{ids: 0.5}", "20:37", ["a filler that int64 cannot hold"]),
    ("{ids: 0}", "{ids: 1e19}", "20:37", ["a filler that int64 cannot hold"]),
    ("{ids: 0}", "{ids: [0]}", "20:37", ["must be one number"]),
    ("tokens.onnx", "doubled.onnx", "20:31", ["axis 1 of output 'y'", "matches no input axis"]),
    ("rows.onnx", "single.onnx\n    batch: {max_size: 2}", "10:5", ["fixed size on axis 0"]),
    ("weights: encode", "weights: encoder", "22:19", ["did you mean 'encode'?"]),
    ("weights: encode", "weights: pool", "22:19", ["has no parameters", "`set_params`"]),
    ("[n, 3]}", "[n, 3], default: [1]}", "2:47", ["default of input 'x' must have shape"]),
    ("params:", "mode: fast\nparams:", "22:7", ["must be parallel or serial"]),
    ("params:", "version: 2\nparams:", "22:10", ["must be 1, but is '2'"]),
]
WARMUP_MISTAKES = [
    ("ids: [[1]]", "id: [[1]]", "23:27", ["not an input", "did you mean 'ids'?"]),
    ("ids: [[1]], ", "", "23:10", ["input 'ids'", "is missing"]),
    ("[[1]]", "[[1], [2]]", "23:10", ["axis 'n' is 1 in input 'x' but 2"]),
    ("[[1]]", "[[a]]", "23:32", ["must be int64"]),
    ("[[1]]", "{file: none.npy}", "23:32", ["does not exist"]),
    ("[[1]]", "{file: stages.py}", "23:32", ["must be .npy"]),
    ("[[1]]", "{path: stages.py}", "23:32", ["{file: PATH}"]),
    ("[[1]]", "{file: objects.npy}", "23:32", ["objects.npy cannot be read"]),
    ("[[1]]", "{file: empty.npy}", "23:32", ["empty.npy cannot be read"]),
    ("[[1]]", "{file: huge.npy}", "23:32", ["huge.npy cannot be read"]),
]


def test_the_file_that_the_mistakes_are_made_in_is_right(project):
    assert list(project.load(RIGHT).modules) == ["encode", "pool", "embed"]


def check(project, text, old, new, where, phrases):
    assert text.count(old) == 1
    error = project.error(text.replace(old, new))
    assert error.startswith(f"main.yaml:{where}: "), error
    assert all(phrase in error for phrase in phrases), error


@pytest.mark.parametrize("mistake", MISTAKES, ids=lambda mistake: mistake[1][:30])
def test_one_mistake_gives_one_error(project, mistake):
    check(project, COLD, *mistake)


@pytest.mark.parametrize("mistake", WARMUP_MISTAKES, ids=lambda mistake: mistake[1])
def test_warmup_mistakes(project, mistake):
    np.save(project.folder / "objects.npy", np.array([{}]), allow_pickle=True)
    project.write("empty.npy", b"")
    with open(project.folder / "huge.npy", "wb") as file:
        header = {"descr": "<i8", "fortran_order": False, "shape": (10**6, 10**6)}
        np.lib.format.write_array_header_1_0(file, header)
    check(project, RIGHT, *mistake)


def test_the_message_names_both_sides(project):
    assert project.error(COLD.replace("a: encode.y", "a: encode.zz")) == (
        "main.yaml:14:17: module 'pool' input 'a' is bound to 'encode.zz', which does not exist\n"
        "  'encode' has: y (float32 [n, 3]), z (float32 [n, 3])\n"
        "  did you mean 'encode.z'?"
    )


@pytest.mark.parametrize("mode", ["serial", "parallel"])
def test_mistakes_of_every_step_come_together_in_file_order(project, mode):
    text = COLD
    for old, new in [
        ("y: embed.y", "y: embed.w, z: pool.men"),
        ("float32", "float16"),
        ("replicas: 2", "replica: 2"),
        ("stages.py:two", "stages.py:tow"),
        ("a: encode.y", "a: encod.y"),
        ("max_size: 4", "max_size: 4, max_size: 5"),
    ]:
        text = text.replace(old, new)
    lines = [int(error.split(":")[1]) for error in project.errors(text, mode)]
    assert lines == [6, 10, 13, 14, 20, 21, 21]


@pytest.mark.parametrize("name", ["inputs", "a.b", "a/b"])
def test_reserved_module_names(project, name):
    error = project.error(f"""
        modules: {{{name}: {{onnx: rows.onnx, inputs: {{x: inputs.y}}}}}}
        outputs: [{name}.y]
    """)
    assert f"{name!r} cannot name a module" in error


def test_consumers_that_disagree_on_an_undeclared_input(project):
    error = project.error("""
        modules:
          a: {onnx: rows.onnx, inputs: {x: inputs.x}}
          b: {onnx: tokens.onnx, inputs: {ids: inputs.x}}
        outputs: [a.y, b.y]
    """)
    assert "module 'b' input 'ids' takes int64" in error
    assert "'inputs.x' takes its type from module 'a' input 'x'" in error


@pytest.mark.parametrize(
    ("a", "result", "phrase"),
    [
        ("{shape: []}", "{}", "which is a scalar"),
        ("{shape: [3]}", "{}", "'a' (3 rows) and 'b' (2 rows), which cannot be zipped"),
        ("{shape: [2]}", "{sequence: true}", "sequences cannot be nested"),
    ],
)
def test_for_each_mistakes(project, a, result, phrase):
    assert phrase in project.error(f"""
        inputs: {{a: {a}, b: {{shape: [2]}}}}
        modules:
          m:
            python: stages.py:two
            inputs: {{a: inputs.a, b: inputs.b}}
            outputs: {{y: {result}}}
            for_each: [a, b]
        outputs: [m.y]
    """)


def test_a_port_that_carries_no_tensor_is_refused_only_if_bound(project):
    text_model(
        project.folder / "maps.onnx",
        """<ir_version: 10, opset_import: ["" : 18, "ai.onnx.ml" : 1]>
        g (float[n, 2] x) => (seq(map(int64, float)) table, float[n, 2] y) {
            table = ai.onnx.ml.ZipMap<classlabels_int64s = [1, 2]>(x)
            y = Neg(x)
        }""",
    )
    text = "modules: {m: {onnx: maps.onnx, inputs: {x: inputs.x}}}\noutputs: "
    assert project.load(text + "[m.y]").outputs == {"0": ("m.y",)}
    first, reason = project.error(text + "[m.table]").splitlines()
    assert first.endswith("output '0' is bound to 'm.table', which cannot be used")
    assert "map" in reason
    assert "use the output's name" in project.error(text + "[m.0]")


def test_a_long_cycle_is_one_short_error(project):
    error = project.error(chain(2000).replace("inputs.x", "m1999.y"))
    assert "cycle: m1999 -> m0 -> m1 -> " in error
    assert error.count("->") == 40


def test_thousands_of_mistakes_get_only_some_guesses(project):
    errors = project.errors(chain(2000, source="n{}.y"))
    assert errors[-1] == "and 999 more"
    assert sum("did you mean" in error for error in errors) == 20
