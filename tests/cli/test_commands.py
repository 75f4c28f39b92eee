"""`check`, `run` and `serve`: what they print, where, and their exit status."""

import fcntl
import json
import os
import pty
import struct
import subprocess
import termios

import numpy as np
import pytest
from support.servers import COMMAND, PIPELINES, Server, command_line, environment, write_pipeline

from stagewise.cli import main

LINES = '\ufeff{"x": [1]}\r\n\r\n{"x": [1\r\n{"x": [-1]}\r\n{"y": 1}\r\n' + '{"x": 3}\r\n' * 20


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("déjà vu")
    for name in ("scale", "variables", "fail"):
        write_pipeline(folder, name)
    tight = PIPELINES["scale"] + "\n        limits: {max_requests: 2}\n        mode: serial"
    write_pipeline(folder, "tight", tight)
    write_pipeline(folder, "broken", "modules: {a: {onnx: gone.onnx}}\noutputs: [b.y]")
    (folder / "in.jsonl").write_text(LINES, newline="")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    variables = {"STAGEWISE_PORT": "not read, since the flag wins", "STAGEWISE_NO_OPTIMIZE": "Yes"}
    with Server(folder / "tight.yaml", env=variables) as server:
        yield server


@pytest.fixture
def stagewise(capfd, folder, monkeypatch):
    """Runs a command in this process, which saves a start of Python."""
    monkeypatch.chdir(folder)

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
        return status, *capfd.readouterr()

    return run


def test_check_prints_the_map(stagewise):
    status, out, err = stagewise("check", "tight.yaml")
    assert status == 0
    assert "inputs.x" in out
    assert json.loads(stagewise("check", "tight.yaml", "--json")[1])["name"] == "tight"
    status, out, err = stagewise("check", "broken.yaml")
    assert (status, out) == (2, "")
    assert "broken.yaml:1:" in err
    assert "broken.yaml:2:" in err


def test_run_prints_or_saves(stagewise, tmp_path):
    request = ("run", "scale.yaml", "--mode", "serial", "--no-optimize", "-i", "x=[1, 2]")
    assert stagewise(*request, "--outputs", "y")[:2] == (0, "y: float32 [2]\n[2., 4.]\n")
    assert stagewise(*request, "note=hi", "-o", tmp_path / "out.npz")[:2] == (0, "")
    with np.load(tmp_path / "out.npz") as saved:
        assert (saved["y"].tolist(), saved["note"].item()) == ([2, 4], "hi")


@pytest.mark.parametrize("mode", ["parallel", "serial"])
def test_standard_output_holds_results_alone(folder, mode):
    done = command_line(
        *("run", folder / "variables.yaml", "--mode", mode, "-i", "x=0", "--json"),
        env={"STAGEWISE_TOKEN": "s3cret"},
    )
    assert any(variable.startswith("PATH=") for variable in json.loads(done.stdout)["y"])
    assert "s3cret" not in done.stdout
    assert "a module speaks" in done.stderr


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_bad_line_fails_alone(stagewise, server, is_remote):
    pipeline = ("tight", "--target", server.target) if is_remote else ("tight.yaml",)
    status, out, err = stagewise("run", *pipeline, "--jsonl", "in.jsonl", "-i", "note=all")
    first, *failures = map(json.loads, out.splitlines()[:4])
    assert first == {"y": [2], "note": "all", "x": [1]}
    assert [(line["error"]["line"], line["error"]["type"]) for line in failures] == [
        (3, "InputError"),
        (4, "ModuleError"),
        (5, "InputError"),
    ]
    assert [json.loads(line)["y"] for line in out.splitlines()[4:]] == [[6]] * 20
    assert status == 2
    assert "in.jsonl:3: " in err
    assert "3 of the requests failed" in err


def test_lines_from_a_pipe_and_a_reader_that_leaves(server):
    command = [*COMMAND, "run", "tight", "--target", server.target, "--jsonl", "-"]
    done = subprocess.run(command, input=b'{"x": 1}', env=environment(), capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b'{"y":[2.0],"x":[1.0]}\n', b"")
    read_end, write_end = os.pipe()
    os.close(read_end)
    left = subprocess.run(
        command,
        input=b'{"x": 1}\n' * 9,
        env=environment(),
        stdout=write_end,
        stderr=subprocess.PIPE,
    )
    os.close(write_end)
    assert (left.returncode, left.stderr) == (141, b"")
    assert server.client().pipeline("tight").stats()["requests"]["unfetched"] == 0


def test_a_terminal_shows_progress(folder, server):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    (folder / "three.jsonl").write_text('\ufeff{"x": 1}\n\n' * 3)
    done = subprocess.run(
        [*COMMAND, "run", "tight", "--target", server.target, "--jsonl", folder / "three.jsonl"],
        env=environment(),
        stdout=subprocess.PIPE,
        stderr=terminal,
    )
    assert len(done.stdout.splitlines()) == 3
    assert b"3/3" in os.read(screen, 65536)
    os.close(screen)
    os.close(terminal)


@pytest.mark.parametrize(
    ("arguments", "expected", "cause"),
    [
        ("", 2, "COMMAND"),
        ("run gone.yaml", 2, "gone.yaml"),
        ("run tight.yaml", 2, "input 'x' (float32 [n]) is missing"),
        ("run tight.yaml -i x=[1] -o gone/out.npz", 2, "there is no folder gone"),
        ("run tight.yaml --jsonl gone.jsonl", 2, "gone.jsonl: No such file"),
        ("run tight.yaml --jsonl /dev/null", 2, "holds no requests"),
        ("run tight.yaml --jsonl in.jsonl -o out.npz", 2, "redirect standard output"),
        ("run tight.yaml --deadline nan", 2, "'nan' is not a number"),
        ("run fail.yaml -i text=oh", 1, "ValueError: oh"),
        ("run tihgt --target {target}", 2, "did you mean 'tight'"),
        ("run tight --target http://{target}", 2, "a target is HOST:PORT"),
        ("run tight --target {target} --mode serial", 2, "the server decides"),
        ("serve --port 65536 tight.yaml", 2, "from 0 to 65535"),
        ("serve", 2, "serve needs a pipeline file"),
    ],
)
def test_mistakes_get_a_message_and_a_status(stagewise, server, arguments, expected, cause):
    status, out, err = stagewise(*arguments.format(target=server.target).split())
    assert (status, out) == (expected, "")
    assert cause in err


@pytest.mark.parametrize(
    ("path", "variables", "cause"),
    [
        ("broken.yaml", {}, "broken.yaml:1:"),
        ("gone.yaml", {}, "gone.yaml"),
        ("tight.yaml", {"STAGEWISE_GRACE": "long"}, "STAGEWISE_GRACE: 'long' is not a number"),
        ("tight.yaml", {"STAGEWISE_ALLOW_CONTROL": "maybe"}, "neither true nor false"),
        ("tight.yaml", {"STAGEWISE_TOKEN": ""}, "a token must be"),
        ("tight.yaml", {"STAGEWISE_TLS_CLIENT_CA": "tight.yaml"}, "holds no PEM certificate"),
    ],
)
def test_serve_refuses_to_start_on_a_mistake(folder, path, variables, cause):
    done = command_line("serve", path, "--port", 0, env=variables, cwd=folder)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


def test_every_serve_flag_has_a_variable(stagewise, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    text = stagewise("serve", "--help")[1]
    flags = [line.split()[0] for line in text.splitlines() if line.startswith("  --")]
    assert len(flags) > 10
    for flag in flags:
        assert f"[STAGEWISE_{flag[2:].replace('-', '_').upper()}]" in text
