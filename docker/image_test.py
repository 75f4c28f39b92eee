"""Builds the CPU image, serves its pipeline from it, calls both fronts, and sends SIGTERM."""

import argparse
import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

import stagewise

ROOT = Path(__file__).resolve().parent.parent
IMAGE = "localhost/stagewise:test"
CONTAINER = f"stagewise-image-test-{os.getpid()}"
# Each hop of this request is larger than the 64 MB of /dev/shm that a container has by default.
MANY_PIXELS = 6_000_000


def output(*command: str) -> str:
    return subprocess.check_output(command, text=True).strip()


class Docker:
    def build(self, arguments: list[str]) -> None:
        subprocess.check_call(["docker", "build", *arguments])

    def start(self, port: int, rest_port: int) -> subprocess.Popen[str]:
        self._config = json.loads(output("docker", "image", "inspect", IMAGE))[0]["Config"]
        command = ["docker", "run", f"--name={CONTAINER}", f"--publish=127.0.0.1:{port}:50051"]
        command += ["--env=STAGEWISE_REST_PORT=8000", f"--publish=127.0.0.1:{rest_port}:8000"]
        return subprocess.Popen([*command, IMAGE], stdout=subprocess.PIPE, text=True)

    def status(self) -> str:
        """/proc/PID/status of the container's first process."""
        return output("docker", "exec", CONTAINER, "cat", "/proc/1/status")

    def is_healthy(self) -> bool:
        check = self._config["Healthcheck"]["Test"][1:]
        return subprocess.call(["docker", "exec", CONTAINER, *check]) == 0

    def terminate(self) -> None:
        output("docker", "kill", "--signal=TERM", CONTAINER)

    def remove(self) -> None:
        output("docker", "rm", "--force", CONTAINER)


class Buildah:
    """For a machine with no container engine. Needs root, and shares the host's network."""

    def __init__(self) -> None:
        os.environ.setdefault("BUILDAH_ISOLATION", "chroot")
        os.environ.setdefault("STORAGE_DRIVER", "vfs")

    def build(self, arguments: list[str]) -> None:
        # The OCI format has no health check.
        subprocess.check_call(["buildah", "build", "--format=docker", *arguments])

    def start(self, port: int, rest_port: int) -> subprocess.Popen[str]:
        image = json.loads(output("buildah", "inspect", "--type=image", IMAGE))
        self._config = config = image["Docker"]["config"]
        output("buildah", "from", f"--name={CONTAINER}", IMAGE)
        settings = {
            "HOST": "127.0.0.1",
            "PORT": port,
            "REST_PORT": rest_port,
            "HTTP_PORT": free_port(),
        }
        variables = [f"--env=STAGEWISE_{name}={value}" for name, value in settings.items()]
        output("buildah", "config", *variables, CONTAINER)
        # A chroot has no PID 1 of its own, so make the namespace that an engine would make.
        user = config["User"]
        command = ["buildah", "run", "--user=0", "--cap-add=CAP_SYS_ADMIN", CONTAINER, "--"]
        command += ["unshare", "--pid", "--kill-child", "--mount-proc", "-S", user, "-G", user]
        command += [*config["Entrypoint"], *config["Cmd"]]
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        return self._process

    def status(self) -> str:
        return Path(f"/proc/{self._first_process()}/status").read_text()

    def is_healthy(self) -> bool:
        check = self._config["Healthcheck"]["Test"][1:]
        return subprocess.call(["buildah", "run", CONTAINER, "--", *check]) == 0

    def terminate(self) -> None:
        os.kill(self._first_process(), signal.SIGTERM)

    def remove(self) -> None:
        if self._process.poll() is None:
            with suppress(OSError, ValueError):  # It may be on its way out, or never have started.
                os.kill(self._first_process(), signal.SIGKILL)
            self._process.wait(60)
        output("buildah", "rm", CONTAINER)

    def _first_process(self) -> int:
        """Follows buildah's children down to the first in another PID namespace."""
        pid = self._process.pid
        while os.readlink(f"/proc/{pid}/ns/pid") == os.readlink("/proc/self/ns/pid"):
            lists = Path(f"/proc/{pid}/task").glob("*/children")
            (pid,) = [int(child) for path in lists for child in path.read_text().split()]
        return pid


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def pick_engine() -> Docker | Buildah:
    docker = shutil.which("docker")
    if docker and subprocess.run([docker, "info"], capture_output=True).returncode == 0:
        return Docker()
    if shutil.which("buildah") and os.geteuid() == 0:
        return Buildah()
    sys.exit("the image test needs a running Docker engine, or buildah and root")


def check(holds: object, claim: str) -> None:
    if not holds:
        sys.exit(f"FAILED  {claim}")
    print(f"ok      {claim}", flush=True)


def names_over_http(port: int, pixels: list[list[int]]) -> object:
    body = json.dumps({"inputs": {"pixels": pixels}})
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(
            "POST", "/pipelines/quickstart", body, {"Content-Type": "application/json"}
        )
        return json.load(connection.getresponse()).get("outputs", {}).get("name")


def exercise(
    engine: Docker | Buildah, server: subprocess.Popen[str], port: int, rest_port: int
) -> None:
    check(any(line.startswith("listening on ") for line in server.stdout or ()), "it starts")
    status = dict(line.split(":", 1) for line in engine.status().splitlines())
    check(status["Name"].strip() == "stagewise", "the server is PID 1")
    check("0" not in status["Uid"].split(), "it is not root")
    check(engine.is_healthy(), "its health check passes")
    check(names_over_http(rest_port, [[250, 10, 10]]) == ["red"], "it answers over HTTP")

    with stagewise.Client(f"127.0.0.1:{port}") as client:
        pipeline = client.pipeline("quickstart")
        names = pipeline.infer({"pixels": [[250, 10, 10], [0, 20, 90]]})["name"]
        check(list(names) == ["red", "dark blue"], "it answers over gRPC")

        pixels = np.tile(np.array([0, 200, 0], np.uint8), (MANY_PIXELS, 1))
        ticket = pipeline.run({"pixels": pixels}, outputs=["probabilities"])
        engine.terminate()
        started = time.monotonic()
        classes = np.argmax(pipeline.get_output(ticket)["probabilities"], axis=1)
        check(
            classes.shape == (MANY_PIXELS,) and np.all(classes == 1),
            "a request of 168 MB, accepted before SIGTERM, is answered after it",
        )
    check(server.wait(60) == 0, "it exits with status 0")
    print(f"from SIGTERM to exit: {time.monotonic() - started:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", help="the base image, if not the Dockerfile's own")
    base = parser.parse_args().base

    engine = pick_engine()
    arguments = [f"--file={ROOT}/docker/Dockerfile", f"--tag={IMAGE}", str(ROOT)]
    engine.build([f"--build-arg=BASE={base}", *arguments] if base else arguments)
    port, rest_port = free_port(), free_port()
    server = engine.start(port, rest_port)
    try:
        exercise(engine, server, port, rest_port)
    finally:
        engine.remove()


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"FAILED  {error}")
