"""The peers' virtual environments, and the network namespace in which everything is measured."""

import os
import subprocess
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import platformdirs

from .processes import BenchError

REQUIREMENTS = {
    "triton": ["nvidia-pytriton==0.7.0"],
    "mosec": ["mosec==0.9.8"],
    "litserve": ["litserve==0.2.19"],
    "infinity": [
        "infinity-emb[server,optimum]==0.0.78",
        "optimum-onnx==0.1.0",
        "tokenizers==0.21.4",
        "torch==2.13.0",
        "transformers==4.48.3",
    ],
    "ray": ["ray[serve]==2.61.0"],
}
# Peers run the models with the very libraries that Stagewise does, unless they pin another.
SHARED = ("onnxruntime", "tokenizers")
DEFAULT_FOLDER = Path(
    os.environ.get("STAGEWISE_BENCH_PEERS") or platformdirs.user_cache_path("stagewise-bench")
)
# For peers that pip cannot install: each fills the folder that it is given.
INSTALLERS: dict[str, Callable[[Path], None]] = {}


def install(peers: Path, name: str) -> None:
    if name in INSTALLERS:
        return INSTALLERS[name](peers.resolve() / name)
    pinned = [each.partition("==")[0] for each in REQUIREMENTS[name]]
    shared = [f"{each}=={version(each)}" for each in SHARED if each not in pinned]
    requirements = REQUIREMENTS[name] + shared
    python, stamp = peers / name / "bin/python", peers / name / "installed.txt"
    if stamp.exists() and stamp.read_text().split() == requirements:
        return
    print(f"installing {' '.join(requirements)} in {peers / name}", file=sys.stderr)
    try:
        if not python.exists():
            subprocess.run([sys.executable, "-m", "venv", peers / name], check=True)
        pip = [python, "-m", "pip", "install", "--quiet", *requirements]
        subprocess.run(pip, check=True, stdout=sys.stderr)
    except subprocess.CalledProcessError:
        raise BenchError(f"cannot install {name}; --systems can leave it out") from None
    stamp.write_text("\n".join(requirements))


def isolating_prefix() -> list[str] | None:
    """What runs a command with only a loopback interface, if this machine allows that."""
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    script = 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"'
    prefix = ["unshare", "--net", *user, "sh", "-c", script, "sh"]
    try:
        subprocess.run([*prefix, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return prefix


if __name__ == "__main__":
    install(DEFAULT_FOLDER, sys.argv[1])
    print((DEFAULT_FOLDER / sys.argv[1]).resolve())
