"""Writes constraints.txt from what pip resolves for the project with all its extras."""

import json
import re
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HEADER = "# The versions that the tests run against. Written by `make constraints`.\n"


def resolve(requirements: list[str]) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        command = [f"{folder}/bin/pip", "install", "--quiet", "--dry-run", "--ignore-installed"]
        report = subprocess.check_output([*command, "--report=-", *requirements])
    packages = [item["metadata"] for item in json.loads(report)["install"]]
    return {re.sub(r"[-_.]+", "-", item["name"]).lower(): item["version"] for item in packages}


if __name__ == "__main__":
    if sys.version_info[:2] != (3, 11):
        sys.exit("Pin with Python 3.11, the oldest supported: make constraints PYTHON=python3.11")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    # The Makefile pins these two, since torch's dependencies differ from one build to another.
    optional = project["optional-dependencies"]
    extras = [item for name in optional.keys() - {"torch", "tvm"} for item in optional[name]]
    versions = resolve(project["dependencies"] + extras)
    pins = [f"{name}=={version}\n" for name, version in sorted(versions.items())]
    (ROOT / "constraints.txt").write_text(HEADER + "".join(pins))
