"""A Ray cluster on one machine, whose nodes have no route out.

Ray asks cloud metadata addresses and listens on every interface, so it is started only here: with
a private HOME, usage statistics off, and each node in namespaces of its own for its network,
processes, mounts and clock. A veth pair joins each further node to a bridge on the head.

    python tests/support/ray_cluster.py COMMAND...

runs a command on a cluster of one node, with STAGEWISE_TEST_RAY set to its address.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
HEAD_IP = "10.77.0.1"
ADDRESS = f"{HEAD_IP}:6379"
BRIDGE = "cluster"

_UNSHARE = ["unshare", "--net", "--pid", "--time", "--mount-proc", "--fork", "--kill-child"]
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    # A dead node is noticed in about 3 s, in place of 15.
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
    # Or Ray would start an idle process for each of the many CPUs that a node claims.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_memory_monitor_refresh_ms": "0",
}


def obstacle():
    """Why no cluster can be made here, if there is a reason."""
    try:
        version("ray")
    except PackageNotFoundError:
        return "Ray is not installed"
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        return f"making a network namespace needs {', '.join(missing)}"
    script = "ip link add name b0 type bridge && ip link add name v0 type veth peer name v1"
    trial = subprocess.run([*_UNSHARE, "sh", "-c", script], capture_output=True, text=True)
    return f"cannot make a network namespace: {trial.stderr.strip()}" if trial.returncode else None


def bytes_at_head():
    """What the head has received from other nodes and sent to them. To be called there."""
    lines = Path("/proc/net/dev").read_text().splitlines()
    (fields,) = (line.split(":")[1].split() for line in lines if f"{BRIDGE}:" in line)
    return np.array([int(fields[0]), int(fields[8])])


class Node:
    """Namespaces, held by one process. All that runs in them ends with it, as it does with us."""

    def __init__(self, folder, token, clock_ahead_s=0):
        self.folder = folder
        home = folder / "home"
        home.mkdir(parents=True)
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        hub = os.environ.get("HF_HOME") or str(Path.home() / ".cache" / "huggingface")
        self.env = {key: value for key, value in os.environ.items() if key != "RAY_ADDRESS"}
        self.env |= _SETTINGS | {"HOME": str(home), "HF_HOME": hub, "RAY_TMPDIR": str(folder)}
        self.env |= {"STAGEWISE_CACHE_DIR": str(folder / "cache"), "RAY_AUTH_TOKEN": token}
        # As the first process, the shell also reaps orphans.
        script = "ip link set lo up && echo ready && cat; exit"
        self._holder = subprocess.Popen(
            [*_UNSHARE, f"--monotonic={clock_ahead_s}", "sh", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline() == b"ready\n"
        children = Path(f"/proc/{self._holder.pid}/task/{self._holder.pid}/children")
        self.pid = int(children.read_text())

    def command(self, *command):
        spaces = ["--net", "--pid", "--mount", "--time", f"--wd={ROOT}"]
        return ["nsenter", f"--target={self.pid}", *spaces, "nice", *map(str, command)]

    def start(self, *command, env=None, **options):
        return subprocess.Popen(self.command(*command), env=self.env | (env or {}), **options)

    def run(self, *command, env=None):
        process = self.start(*command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        output = process.communicate()[0].decode(errors="replace")
        assert process.returncode == 0, output
        return output

    def start_ray(self, *options, python=sys.executable):
        common = ["--disable-usage-stats", "--object-store-memory=400000000"]
        log = self.folder / "ray-start.log"
        with log.open("w") as file:
            ray = Path(python).with_name("ray")
            status = self.start(ray, "start", *common, *options, stdout=file, stderr=file).wait()
        assert status == 0, log.read_text()

    def kill(self):
        self._holder.kill()
        self._holder.communicate()


class Cluster:
    def __init__(self):
        # Ray's socket paths must be short.
        self.folder = Path(tempfile.mkdtemp(prefix="swr", dir="/tmp"))
        # Only the head sees what is in here.
        self.private = self.folder / "private"
        self.private.mkdir()
        self._token = secrets.token_hex(32)
        self.head = Node(self.folder / "h", self._token)
        self.nodes = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in (*self.nodes.values(), self.head):
            node.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def start_head(self, cpus, python=sys.executable):
        script = f"ip link add name {BRIDGE} type bridge && {_raise(BRIDGE, HEAD_IP)}"
        self.head.run("sh", "-c", script)
        self.head.start_ray(
            "--head", "--include-dashboard=false", *_claim(HEAD_IP, cpus), python=python
        )

    def add_node(self, name, cpus, gpus=0):
        """It has a resource of its own name, one `seat`, and a clock days from the head's."""
        number = len(self.nodes) + 2
        node = self.nodes[name] = Node(self.folder / name, self._token, number * 100_000)
        ip, port = f"10.77.0.{number}", f"veth{number}"
        pair = ["name", port, "netns", self.head.pid, "type", "veth", "peer", "name", "eth0"]
        # Run inside the node's network, but where process ids are still ours.
        outside = ["nsenter", f"--target={node.pid}", "--net", "ip", "link", "add"]
        subprocess.run([*outside, *map(str, pair)], check=True)
        self.head.run("ip", "link", "set", "dev", port, "master", BRIDGE, "up")
        node.run("sh", "-c", _raise("eth0", ip))
        # The head's sockets and session files are not for other nodes either.
        for hidden in (self.private, self.head.folder):
            node.run("mount", "-t", "tmpfs", "none", hidden)
        resources = f"--resources={json.dumps({name: 100, 'seat': 1})}"
        node.start_ray(f"--address={ADDRESS}", resources, *_claim(ip, cpus, gpus))
        return node


def _raise(interface, ip):
    return f"ip address add {ip}/24 dev {interface} && ip link set dev {interface} up"


def _claim(ip, cpus, gpus=0):
    return f"--node-ip-address={ip}", f"--num-cpus={cpus}", f"--num-gpus={gpus}"


if __name__ == "__main__":
    if reason := obstacle():
        sys.exit(reason)
    with Cluster() as cluster:
        cluster.start_head(cpus=64)
        sys.exit(cluster.head.start(*sys.argv[1:], env={"STAGEWISE_TEST_RAY": ADDRESS}).wait())
