"""The import rules of `make lint` catch what they are there to catch."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from support.examples import ROOT

BIN = Path(sys.executable).parent
PACKAGES = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]


@pytest.mark.parametrize(
    ("file", "statement", "allowed"),
    [
        ("executor/engine/a.py", "from ...scheduler import b", True),
        ("executor/rpc/a.py", "from ...proto import b", True),
        ("executor/engine/a.py", "from ..drivers import b", True),
        ("executor/worker/a.py", "from ..engine import b", False),
        ("executor/planning/a.py", "from ..drivers import b", False),
        ("executor/loose.py", "", False),
        ("server/grpc/a.py", "from ..http import b", False),
        ("server/a.py", "from ..executor import b", True),
        ("scheduler/a.py", "from ..executor import b", False),
        ("scheduler/a.py", "from ..proto import b", False),
        ("proto/a.py", "from ..scheduler import b", False),
        ("executor/engine/a.py", "from ...server import b", False),
        ("scheduler/machine/a.py", "from time import monotonic", False),
    ],
)
def test_imports_go_one_way(tmp_path, file, statement, allowed):
    package = tmp_path / "stagewise"
    for name in PACKAGES:
        folder = tmp_path.joinpath(*name.split("."))
        folder.mkdir()
        (folder / "__init__.py").touch()
        if name != "stagewise.executor":
            (folder / "b.py").touch()
    (package / "executor/pipeline.py").touch()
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
