"""Code that serves every module kind asks a kind what it can do, and never for its name."""

import ast

import pytest
from support.examples import ROOT

from stagewise.executor.backends.registry import FUSED_KIND

NAMES = {"onnx", "python", "remote", FUSED_KIND}
FOLDERS = ["scheduler", *(f"executor/{f}" for f in ("drivers", "engine", "planning", "worker"))]


def lines_that_name_a_kind(source):
    return [
        node.lineno
        for node in ast.walk(ast.parse(source))
        if (isinstance(node, ast.Constant) and node.value in NAMES)
        or (isinstance(node, ast.Name) and node.id == "FUSED_KIND")
    ]


@pytest.mark.parametrize("folder", FOLDERS)
def test_no_kind_is_named(folder):
    files = list((ROOT / folder).rglob("*.py"))
    found = [f"{file}:{n}" for file in files for n in lines_that_name_a_kind(file.read_text())]
    assert files and not found


def test_a_name_is_noticed():
    source = 'a = kind == "onnx"\nb = "onnx models"\nc = kind in (FUSED_KIND,)'
    assert sorted(lines_that_name_a_kind(source)) == [1, 3]
