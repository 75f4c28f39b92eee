"""Installs Stagewise as a user would, with no extras, and runs it inside and outside a clone."""

import json
import shutil
import sys
import venv
import zipfile

import pytest
from support.examples import CONFIGS, ROOT
from support.installs import copy_checkout, run

pytestmark = pytest.mark.timeout(600)

INSTALLED_AS = {
    "stagewise": "stagewise",
    "executor": "stagewise/executor",
    "proto": "stagewise/proto",
    "scheduler": "stagewise/scheduler",
}
SCRIPT = """
import sys
import stagewise

with stagewise.Pipeline(sys.argv[1], mode="parallel") as pipeline:
    print(stagewise.executor.__file__)
    print(pipeline.infer({"pixels": [[0, 20, 90]]})["name"][0])
    assert all(worker["pids"] for worker in pipeline.stats()["workers"].values())
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of what the build reads, so that it neither litters the checkout nor finds litter."""
    copy = tmp_path_factory.mktemp("source")
    for folder in INSTALLED_AS:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture(scope="module")
def wheel(source):
    # This builds the source distribution, then the wheel from it.
    run(sys.executable, "-m", "build", cwd=source)
    (path,) = source.glob("dist/*.whl")
    return path


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    return folder


def install_and_run(requirement, environment, folder):
    python = environment / "bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*pip, "uninstall", "--yes", "stagewise", cwd=folder)
    run(*pip, "install", "--no-compile", "-c", ROOT / "constraints.txt", requirement, cwd=folder)

    shutil.copytree(CONFIGS / "quickstart", folder, dirs_exist_ok=True)
    (folder / "script.py").write_text(SCRIPT)
    for name in ("executor", "proto", "scheduler"):
        (folder / f"{name}.py").write_text("raise SystemExit('a file of the user was imported')")

    config, clone = folder / "pipeline.yaml", copy_checkout(folder / "clone")
    command = ["run", config, "--json", "-i", "pixels=[[250, 10, 10]]"]
    for cwd, script, program in [
        (folder, ["script.py"], [environment / "bin/stagewise"]),
        (clone, ["-c", SCRIPT], [python, "-m", "stagewise"]),
    ]:
        location, name = run(python, *script, config, cwd=cwd).splitlines()
        assert location.startswith(str(environment))
        assert name == "dark blue"
        assert json.loads(run(*program, *command, cwd=cwd))["name"] == ["red"]


def test_the_wheel_holds_every_source_file_under_one_name(source, wheel):
    expected = {
        f"{installed}/{path.relative_to(source / folder)}"
        for folder, installed in INSTALLED_AS.items()
        for path in (source / folder).rglob("*")
        if path.is_file()
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


def test_a_pipeline_runs_from_the_wheel(wheel, environment, tmp_path):
    install_and_run(wheel, environment, tmp_path)


@pytest.mark.skipif(not (shutil.which("git") and (ROOT / ".git").exists()), reason="not a clone")
def test_a_pipeline_runs_from_the_git_url(environment, tmp_path):
    install_and_run(f"git+{ROOT.as_uri()}", environment, tmp_path)


def test_a_clone_that_is_not_installed_is_one_package(source):
    script = "import stagewise.scheduler.errors as errors; print(errors.__file__)"
    found = run(sys.executable, "-S", "-B", "-c", script, cwd=source)
    assert found == f"{source}/scheduler/errors.py\n"
