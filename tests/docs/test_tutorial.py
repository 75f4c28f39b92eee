"""Follows docs/tutorial.md: saves its files, types its commands, and expects what it shows."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from support.servers import Server, environment

ROOT = Path(__file__).parents[2]
BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text(), re.M | re.S)


def test_the_tutorial_works_as_written(tmp_path, monkeypatch):
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    monkeypatch.chdir(tmp_path)
    env = environment({"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"})
    # Only the ports differ from the page, since other programs may have the usual ones.
    addresses = {}

    with ExitStack() as running:
        for language, text in BLOCKS:
            text = re.sub(r"127\.0\.0\.1:\d+", lambda it: addresses.get(it[0], it[0]), text)
            if language != "console":
                Path(text.splitlines()[0].removeprefix("# ")).write_text(text)
                continue
            command, _, shown = text.removeprefix("$ ").replace("\\\n", "").partition("\n")
            if command.startswith("stagewise serve "):
                server = running.enter_context(Server(*command.replace("8000", "0").split()[2:]))
                rest, grpc = (line.split()[-1] for line in shown.splitlines())
                addresses[rest] = server.rest_url.removeprefix("http://")
                addresses[grpc] = server.target
                continue
            done = subprocess.run(
                ["bash", "-ec", f"{command}\npwd"], env=env, capture_output=True, text=True
            )
            assert (done.returncode, done.stderr) == (0, ""), command
            printed, _, folder = done.stdout.rstrip().rpartition("\n")
            assert printed.strip() == shown.strip(), command
            monkeypatch.chdir(folder)
    assert addresses, "the tutorial served nothing"
