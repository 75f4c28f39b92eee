"""The import rules of `make lint` catch what they are there to catch."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.examples import ROOT

BIN = Path(sys.executable).parent


@pytest.mark.parametrize(
    ("file", "statement", "allowed"),
    [
        ("executor/inner/a.py", "from ...scheduler import b", True),
        ("executor/a.py", "from ..proto import b", True),
        ("server/a.py", "from ..executor import b", True),
        ("scheduler/a.py", "from ..executor import b", False),
        ("scheduler/a.py", "from ..proto import b", False),
        ("proto/a.py", "from ..scheduler import b", False),
        ("executor/inner/a.py", "from ...server import b", False),
        ("scheduler/inner/a.py", "from time import monotonic", False),
    ],
)
def test_imports_go_one_way(tmp_path, file, statement, allowed):
    package = tmp_path / "stagewise"
    for name in (".", "executor", "proto", "scheduler", "server"):
        (package / name / "inner").mkdir(parents=True)
        for module in ("__init__.py", "b.py", "inner/__init__.py"):
            (package / name / module).touch()
    (package / file).write_text(statement)
    command = [BIN / "lint-imports", "--no-cache", ROOT / "pyproject.toml"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode == 0, "BROKEN" not in done.stdout) == (allowed, allowed), done.stdout


@pytest.mark.parametrize("statement", ["import executor", "from scheduler.graph import Graph"])
def test_the_source_folders_cannot_be_imported_by_their_bare_names(statement):
    command = [BIN / "ruff", "check", "--select=TID251", "--stdin-filename=executor/a.py"]
    done = subprocess.run(command, input=statement, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1
    assert "second copy" in done.stdout
