"""Files as operators save them: spellings, variables and limits."""

import json
import math

import pytest
from support.config_files import chain

from stagewise import ConfigError
from stagewise.executor.config.loader import load_graph
from stagewise.scheduler.describe import describe

CLEAN = """\
name: café
inputs:
  x: {dtype: float32, shape: [n, 3]}
modules:
  a: {onnx: rows.onnx, inputs: {x: inputs.x}, worker: {replicas: 2}}
  b: {onnx: rows.onnx, inputs: {x: a.y}, worker: {replicas: 2}}
outputs: {y: b.y}
"""
SAVED = {
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "utf-16-le": ("\ufeff" + CLEAN.replace("\n", "\r\n")).encode("utf-16-le"),
    "utf-16-be": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "markers": f"%YAML 1.2\n---\n{CLEAN}...\n",
    "trailing marker": f"---\n{CLEAN}---\n",
    "comments": "# top\n\n" + CLEAN.replace("\n", "  # why\n"),
    "merge": CLEAN.replace("a: {", "a: &a {").replace(
        "{onnx: rows.onnx, inputs: {x: a.y}, worker: {replicas: 2}}", "{inputs: {x: a.y}, <<: *a}"
    ),
    "quoted numbers": CLEAN.replace(": 2", ': "2"').replace("3]", "'3']"),
    "whole float": CLEAN.replace(": 2", ": 2.0"),
    "empty keys": CLEAN + "workers:\nlimits: null\nwarmup: ~\n",
    **{name: CLEAN.replace("float32", name) for name in ("FP32", "Float32", "TYPE_FP32")},
}


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_form_gives_the_clean_result(project, name):
    assert describe(project.load(SAVED[name])) == describe(project.load(CLEAN))


def bomb(levels):
    lines = (f"k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * 9)}]" for n in range(1, levels))
    return "\n".join(["k0: &k0 x", *lines])


REFUSED = {
    "tab": (CLEAN.replace("  a:", "\ta:"), "5:1: the line is indented with a tab"),
    "tab after spaces": (CLEAN.replace("  b:", "  \tb:"), "the line is indented with a tab"),
    "tab in utf-16": (CLEAN.replace("  a:", "\ta:").encode("utf-16"), "indented with a tab"),
    "no-break space": (CLEAN.replace("name: ", "name:\xa0"), "1:1: the line has a no-break space"),
    "code fence": (f"```yaml\n{CLEAN}```", "1:1: the line is a Markdown code fence"),
    "duplicate": (CLEAN + "name: b", "8:1: duplicate key 'name', first given on line 1"),
    "split section": (CLEAN.replace("  b:", "modules:\n  b:"), "6:1: duplicate key 'modules'"),
    "empty": ("", "1:1: the file is empty"),
    "only comments": ("# nothing\n---\n", "the file is empty"),
    "lfs": ("version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
    "latin-1": (CLEAN.encode("latin-1"), "1:1: the file is not UTF-8 or UTF-16 text"),
    "two documents": (f"{CLEAN}---\n{CLEAN}", "9:1: a second YAML document"),
    "a list": ("- a", "the pipeline must be a mapping, but is a list"),
    "open bracket": (CLEAN.replace("3]", "3"), "flow sequence that starts on line 3"),
    "bare variable": (CLEAN.replace("rows.onnx", "${M}"), 'needs quotes: "${NAME}"'),
    "python tag": ("name: !!python/name:os.getcwd", "the tag '!!python/name:os.getcwd'"),
    "bad tag": ("name: !%C0%80 a", "not valid YAML"),
    "no anchor": ("name: *a", "the alias *a has no complete anchor"),
    "own anchor": ("name: &a [*a]", "the alias *a has no complete anchor"),
    "merged text": ("<<: a", "`<<` takes a mapping"),
    "list as key": ("[a]: b", "a key must be a name"),
    "large": (b"#" * (4 * 2**20 + 1), "larger than the limit, 4 MB"),
    "deep": ("[" * 1_000_000, "values are nested deeper than the limit of 64"),
    "deep by alias": (f"a: &a {'[' * 40}{']' * 40}\nb: {'[' * 40}*a{']' * 40}", "limit of 64"),
    "aliases": (bomb(30), "with aliases expanded, the file has more than the limit"),
    "aliased text": (f"a: &a {'x' * 10**6}\nb: [{'*a,' * 200}]", "with aliases expanded"),
    "modules": (chain(10_001), "more than the limit of 10,000 modules"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_the_message_names_the_cause(project, name):
    content, phrase = REFUSED[name]
    assert phrase in project.error(content)


def test_a_path_that_is_no_file(project):
    with pytest.raises(ConfigError, match="cannot be read: No such file"):
        load_graph(project.folder / "missing.yaml")
    with pytest.raises(ConfigError, match="cannot be read: Is a directory"):
        load_graph(project.folder)
    with pytest.raises(ConfigError, match="path is not UTF-8"):
        load_graph(project.folder / "caf\udce9" / "pipeline.yaml")


def test_names_stay_as_typed(project):
    graph = project.load("""
        name: null
        inputs: [no, on, 010]
        workers: {null: {}}
        modules:
          1:
            python: stages.py:anything
            inputs: {true: inputs.no, 1e3: inputs.010}
            outputs: [887, null, 10]
            worker: null
        outputs: {887: 1.887, no: 1.null, 010: 1.10}
    """)
    assert (graph.name, list(graph.inputs)) == ("null", ["no", "on", "010"])
    assert graph.modules["1"].inputs == {"true": ("inputs.no",), "1e3": ("inputs.010",)}
    assert graph.modules["1"].worker == "null"
    assert graph.outputs == {"887": ("1.887",), "no": ("1.null",), "010": ("1.10",)}


def with_argument(text):
    return f"""
        modules:
          m:
            python: stages.py:anything
            side_effects: true
            args:
              value: {text}
    """


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-2", 0.01),
        ("-.inf", -math.inf),
        ("010", 10),
        ("0x1F", 31),
        ("0o17", 15),
        ("no", "no"),
        ("True", True),
        ("~", None),
        ("1_000", "1_000"),
        ("12:30", "12:30"),
        ("2024-01-02", "2024-01-02"),
        ("'7'", "7"),
        ("{1: [a, 2]}", {"1": ["a", 2]}),
        ("${NUMBER}", 12),
        ('["${NUMBER}"]', [12]),
        ("!!str ${NUMBER}", "12"),
        ("v${NUMBER}", "v12"),
        ("${NUMBER}${NUMBER}", "1212"),
        ("${UNSET_VARIABLE:-0.5}", 0.5),
        ("${EMPTY:-true}", True),
        ("${EMPTY}", ""),
        ("${YAML}", "{a: b} ${NUMBER}"),
        ("$${NUMBER} $5 $$", "${NUMBER} $5 $"),
        ("{'${NUMBER}': 1}", {"${NUMBER}": 1}),
    ],
)
def test_values(project, monkeypatch, text, value):
    for name, setting in {"NUMBER": "12", "EMPTY": "", "YAML": "{a: b} ${NUMBER}"}.items():
        monkeypatch.setenv(name, setting)
    found = project.load(with_argument(text)).modules["m"].spec.args["value"]
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("${UNSET_VARIABLE}", "variable UNSET_VARIABLE, which is not set"),
        ("${A", "does not start a variable"),
        ("${A-b}", "does not start a variable"),
        ("9" * 5000, "an integer of more than 64 bits"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_values(project, text, phrase):
    error = project.error(with_argument(text))
    assert error.startswith("main.yaml:6:14: 'modules.m.args.value'")
    assert phrase in error


def test_variables_take_the_type_of_their_field(project, monkeypatch):
    for name, value in {"COPIES": "2", "TITLE": "café", "KIND": "FP32", "WIDTH": "3"}.items():
        monkeypatch.setenv(name, value)
    text = CLEAN.replace(": 2", ': "${COPIES}"').replace("café", "${TITLE}")
    text = text.replace("float32", '"${KIND}"').replace("3]", '"${WIDTH}"]')
    assert describe(project.load(text)) == describe(project.load(CLEAN))


@pytest.mark.parametrize("mode", ["serial", "parallel"])
def test_variables_stay_out_of_errors(project, monkeypatch, mode):
    monkeypatch.setenv("TOKEN", "hunter2\\/")
    project.write("leaky.py", "import os\nraise ValueError(os.environ['TOKEN'])")
    errors = project.errors(
        """
        inputs: {x: {dtype: "${TOKEN}"}, n: {dtype: int8, default: "${TOKEN}"}}
        workers: {w: {replicas: "${TOKEN}", device: "${TOKEN}", cpu_affinity: "1,${TOKEN}"}}
        modules:
          a: {onnx: "${TOKEN}/model.onnx", inputs: {x: "${TOKEN}.y"}, worker: "${TOKEN}"}
          b: {python: "leaky.py:f", inputs: {x: "inputs.${TOKEN}"}}
          c: {pipeline: "${TOKEN}"}
        outputs: [a.y]
        """,
        mode,
    )
    assert len(errors) == 11
    assert not [error for error in errors if "hunter" in error]


def test_the_description_has_no_secrets(project, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    graph = project.load("""
        inputs: {key: {dtype: string, default: "${TOKEN}"}}
        modules:
          m:
            python: stages.py:anything
            args: {token: "${TOKEN}"}
            worker: {env: {TOKEN: "${TOKEN}"}}
        outputs: [inputs.key]
        cluster: {ray: "${TOKEN}"}
    """)
    assert graph.modules["m"].spec.args == {"token": "hunter2"}
    text = json.dumps(describe(graph))
    assert "hunter2" not in text
    assert "stages.py" not in text
