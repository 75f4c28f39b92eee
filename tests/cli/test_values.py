"""Inputs as people type and save them, and outputs as the command line writes them."""

import json

import ml_dtypes
import numpy as np
import pytest

from stagewise import InputError
from stagewise.cli import results, values
from stagewise.executor.tensors.arrays import conform_request
from stagewise.scheduler.signature import TensorType

PORTS = {
    "text": TensorType("string", ("n",), False, True),
    "blob": TensorType("bytes", (), False, True),
    "x": TensorType("float32", None, False, True),
    "pixels": TensorType("uint8", None, False, True),
    "half": TensorType("bfloat16", None, False, True),
    "pages": TensorType("bytes", (), True, True),
    "any": TensorType(optional=True),
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.array([[1, 2]], ">f4"))
    np.save("half.npy", np.array([1.5], ml_dtypes.bfloat16))
    np.save("objects.npy", np.array([{}], object))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-2])
    (tmp_path / "empty.npy").touch()
    (tmp_path / "binary").write_bytes(b"\xff\0")
    (tmp_path / "note").write_text("\ufeffcafé")


def parsed(*assignments):
    (data,) = conform_request(values.parse_inputs(assignments, PORTS), PORTS).values()
    return [item.tolist() for item in data] if isinstance(data, list) else data.tolist()


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        ("text=a cat", ["a cat"]),
        ("text=a=b", ["a=b"]),
        ("text=42", ["42"]),
        ("text=null", ["null"]),
        ("text=[1]", ["[1]"]),
        ("text=", [""]),
        ('text={"a": "b"}', ['{"a": "b"}']),
        ('text="@home"', ["@home"]),
        ('text=["a", "b"]', ["a", "b"]),
        ("text=@note", ["café"]),
        ("blob=@binary", b"\xff\0"),
        ("blob=é", "é".encode()),
        ('blob={"base64": "/wA="}', b"\xff\0"),
        ("pixels=@binary", [255, 0]),
        ("pages=@binary", [b"\xff\0"]),
        ('pages=[{"file": "binary"}, "a"]', [b"\xff\0", b"a"]),
        ("x=0.5", 0.5),
        ("x=[[1, 2]]", [[1, 2]]),
        ("x=x.npy", [[1, 2]]),
        ("half=half.npy", [1.5]),
        ("any=true", True),
        ("any=word", "word"),
    ],
)
def test_a_value_is_read_as_its_input_needs(assignment, expected):
    assert parsed(assignment) == expected


@pytest.mark.parametrize(
    ("assignments", "cause"),
    [
        (["text"], "NAME=VALUE"),
        (["txet=a"], "did you mean 'text'"),
        (["x=1", "x=2"], "given twice"),
        (["x=1,5"], "must be JSON"),
        (["x=" + "[" * 5000], "must be JSON"),
        (["x=gone.npy"], "cannot read 'gone.npy': No such file"),
        (["x=cut.npy"], "cannot read 'cut.npy'"),
        (["x=empty.npy"], "cannot read 'empty.npy'"),
        (["any=objects.npy"], "cannot read 'objects.npy'.*objects"),
        (["blob=@."], "Is a directory"),
        (["text=@binary"], "not UTF-8"),
        (['blob={"base64": "é"}'], "not base64"),
    ],
)
def test_a_bad_value_names_its_cause(assignments, cause):
    with pytest.raises(InputError, match=cause):
        parsed(*assignments)


CLEAN = '{"text": "café\u2028au lait"}\n{"x": [1]}\n'


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"\ufeff{CLEAN}".encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "\n \t\n\n").encode(),
        CLEAN.replace("\n", "\n\ufeff").encode(),
        CLEAN.rstrip().encode(),
    ],
    ids=["clean", "bom", "utf-16", "big-endian", "crlf", "cr", "blanks", "joined", "no newline"],
)
def test_json_lines_as_operators_save_them(tmp_path, saved):
    (tmp_path / "in.jsonl").write_bytes(saved)
    with values.open_lines("in.jsonl") as lines:
        records = [values.parse_line(text, PORTS) for _, text in values.numbered_lines(lines)]
    assert records == [{"text": ["café\u2028au lait"]}, {"x": [1]}]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"x": [1', "not a whole JSON object"),
        ("[1]", "one JSON object"),
        ('{"x": 1, "x": 2}', "given twice"),
        ('{"text": "caf\udce9"}', "not UTF-8"),
        ('{"x": {"a": 1}}', '"file" or "base64"'),
        ('{"x": ' + "[" * 100_000, "cannot be read"),
        ('{"x": ' + "9" * 5000 + "}", "cannot be read"),
    ],
    ids=range(7),
)
def test_a_bad_line_names_its_cause(line, cause):
    with pytest.raises(InputError, match=cause):
        values.parse_line(line, PORTS)


OUTPUTS = {
    "file": np.array([0.1, np.nan, -np.inf], np.float32),
    "scalar": np.array(0.1, np.float32),
    "large": np.array(2**64 - 1, np.uint64),
    "half": np.array([1.5], ml_dtypes.bfloat16),
    "complex": np.array(1 + 2j),
    "text": np.array(["é"], object),
    "blob": np.array(b"\xff\0", object),
    "items": [np.array([True]), np.zeros((0, 2))],
}


def test_outputs_as_json():
    assert json.loads(results.outputs_as_json(OUTPUTS)) == {
        "file": [0.1, "NaN", "-Infinity"],
        "scalar": 0.1,
        "large": 2**64 - 1,
        "half": [1.5],
        "complex": [1, 2],
        "text": ["é"],
        "blob": {"base64": "/wA="},
        "items": [[True], []],
    }


def test_outputs_for_people():
    text = results.format_outputs(OUTPUTS | {"long": np.arange(10_000)})
    assert "text: string [1]\n['é']\n" in text
    assert "items[1]: float64 [0, 2]" in text
    assert len(text) < 600


def test_outputs_are_saved_whole_and_without_pickles():
    results.save_chunks([OUTPUTS], "out.npz", ())
    with np.load("out.npz") as saved:
        assert saved["file"].tobytes() == OUTPUTS["file"].tobytes()
        names = ("half", "text", "blob", "items[0]")
        assert [saved[name].tolist() for name in names] == [[1.5], ["é"], [255, 0], [True]]
    with pytest.raises(InputError, match="ending in NUL"):
        results.save_chunks([{"blobs": np.array([b"a\0", b"b"], object)}], "out.npz", ())
