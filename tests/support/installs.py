"""Copies of the checkout, and commands that run as they would in a user's shell."""

import os
import shutil
import subprocess

from support.examples import ROOT


def copy_checkout(folder):
    """What a clone would hold, with the changes that are not yet committed."""
    ignored = [line.strip("/") for line in (ROOT / ".gitignore").read_text().split()]
    return shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".git", *ignored))


def run(*command, cwd, env=None):
    """The standard output of a command that must succeed."""
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        command, cwd=cwd, env=inherited | (env or {}), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-4000:]
    return done.stdout
