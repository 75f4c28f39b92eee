"""Real `stagewise serve` processes, small pipelines for them, and certificates."""

import datetime
import ipaddress
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

import stagewise
from stagewise.proto import pipeline_executor_pb2_grpc

COMMAND = (sys.executable, "-m", "stagewise")


def environment(extra=None):
    """The tests' own environment, less any server settings that it happens to hold."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("STAGEWISE_") or name == "STAGEWISE_CACHE_DIR"
    }
    return kept | {name: str(value) for name, value in (extra or {}).items()}


def command_line(*arguments, env=None, **options):
    """Runs `stagewise ARGUMENTS` to its end."""
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        env=environment(env),
        capture_output=True,
        text=True,
        timeout=120,
        **options,
    )


class Server:
    """`with Server(PATH, FLAG...) as server:` serves on a free loopback port, `server.target`."""

    def __init__(self, *arguments, env=None, port=0, wait=True):
        self._log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115 - closed in close()
        self._opened = []
        port_flag = [] if port is None else ["--port", port]
        self.process = subprocess.Popen(
            [*COMMAND, "serve", *map(str, [*port_flag, *arguments])],
            env=environment(env),
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            start_new_session=True,
        )
        if wait:
            try:
                self.wait_until_listening()
            except BaseException:
                self.close()
                raise

    def wait_until_listening(self):
        for line in self.process.stdout:
            if line.startswith("serving HTTP on "):
                self.rest_url = f"http://{line.split()[-1]}"
            if line.startswith("listening on "):
                break
        else:
            raise AssertionError(f"the server ended:\n{self.log}")
        self.target = line.split()[-1]
        self.port = int(self.target.rpartition(":")[2])

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def client(self, **options):
        self._opened.append(stagewise.Client(self.target, **options))
        return self._opened[-1]

    def channel(self, options=()):
        """A plain gRPC channel, with gRPC's own defaults."""
        self._opened.append(grpc.insecure_channel(self.target, options))
        return self._opened[-1]

    def stub(self, options=()):
        return pipeline_executor_pb2_grpc.PipelineExecutorStub(self.channel(options))

    def health(self, name=""):
        with grpc.insecure_channel(self.target) as channel:
            request = health_pb2.HealthCheckRequest(service=name)
            reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=60)
        return health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status)

    def signal(self, number=signal.SIGTERM):
        self.process.send_signal(number)

    def wait(self):
        return self.process.wait(60)

    def close(self):
        for opened in self._opened:
            opened.close()
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()
        self._log.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def worker_pids(pipeline):
    return [pid for worker in pipeline.stats()["workers"].values() for pid in worker["pids"]]


STAGES = """
import os
import time
from pathlib import Path

import numpy as np


def echo(x):
    return {"y": x}


def hold(key):
    path = Path(key.item())
    with open(path.with_suffix(".started"), "a") as marks:
        marks.write("x")
    while not path.parent.joinpath("open").exists():
        time.sleep(0.005)
    return key


def fail(text):
    raise ValueError(text.item())


def zeros(size):
    return np.zeros(size.item(), np.uint8)


def variables(x):
    print("a module speaks", flush=True)
    return [f"{name}={value}" for name, value in os.environ.items()]


class Scale:
    def __init__(self, factor=2, fuse=None):
        if fuse and Path(fuse).exists():
            raise RuntimeError("the fuse has blown")
        self.factor = factor

    def __call__(self, x):
        if (x < 0).any():
            raise ValueError("negative")
        return (x * self.factor).astype(x.dtype)

    def set_params(self, params):
        self.factor = params["factor"]
"""

PIPELINES = {
    "echo": """
        inputs: [x]
        modules:
          echo: {python: stages.py:echo, inputs: {x: inputs.x}, outputs: [y]}
        outputs: {y: echo.y}
    """,
    "scale": """
        inputs:
          x: {dtype: float32, shape: [n]}
          note: {dtype: string, shape: [], optional: true}
        modules:
          scale: {python: stages.py:Scale, inputs: {x: inputs.x}, outputs: [y]}
        outputs: {y: scale.y, note: inputs.note, x: inputs.x}
        params: {scale: scale}
    """,
    "hold": """
        inputs: {key: {dtype: string, shape: []}}
        modules:
          hold:
            python: stages.py:hold
            inputs: {key: inputs.key}
            outputs: [key]
            side_effects: true
            worker: {replicas: 1}
        outputs: {key: hold.key}
        limits: {max_requests: 4}
    """,
    "fail": """
        mode: serial
        inputs: {text: {dtype: string, shape: []}}
        modules:
          grumpy: {python: stages.py:fail, inputs: {text: inputs.text}, outputs: [y]}
        outputs: {y: grumpy.y}
    """,
    "zeros": """
        inputs: {size: {dtype: int64, shape: []}}
        modules:
          zeros: {python: stages.py:zeros, inputs: {size: inputs.size}, outputs: [y]}
        outputs: {y: zeros.y}
        limits: {max_requests: 8}
    """,
    "variables": """
        inputs: [x]
        modules:
          variables: {python: stages.py:variables, inputs: {x: inputs.x}, outputs: [y]}
        outputs: {y: variables.y}
    """,
}


def write_pipeline(folder, name, text=None):
    """Writes NAME.yaml, one of PIPELINES unless there is a `text`, beside the stages."""
    if not (folder / "stages.py").exists():
        (folder / "stages.py").write_text(STAGES)
    path = folder / f"{name}.yaml"
    # Replaced in one step, since a server may be reading it.
    path.with_suffix(".new").write_text(textwrap.dedent(text or PIPELINES[name]))
    return path.with_suffix(".new").replace(path)


class Door:
    """Requests for the `hold` pipeline, which wait in the module until the door opens."""

    def __init__(self, folder):
        self._folder = Path(tempfile.mkdtemp(dir=folder))

    def request(self, key):
        return {"key": str(self._folder / str(key))}

    def starts(self, key):
        """How many times the module began on this request."""
        marks = self._folder / f"{key}.started"
        return len(marks.read_text()) if marks.exists() else 0

    def open(self):
        (self._folder / "open").touch()


def issue_certificates(folder):
    """Writes ca.pem, and NAME.pem with NAME.key for server, client and a self-signed stranger."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    now = datetime.datetime.now(datetime.UTC)
    keys = {}
    issuers = {"ca": "ca", "server": "ca", "client": "ca", "stranger": "stranger"}
    for name, issuer in issuers.items():
        keys[name] = ec.generate_private_key(ec.SECP256R1())
        loopback = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
        certificate = (
            x509.CertificateBuilder()
            .subject_name(x509.Name.from_rfc4514_string(f"CN={name}"))
            .issuer_name(x509.Name.from_rfc4514_string(f"CN={issuer}"))
            .public_key(keys[name].public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - datetime.timedelta(days=1))
            .not_valid_after(now + datetime.timedelta(days=1))
            .add_extension(x509.BasicConstraints(name == issuer, None), critical=True)
            .add_extension(x509.SubjectAlternativeName([loopback]), critical=False)
            .sign(keys[issuer], hashes.SHA256())
        )
        pem = serialization.Encoding.PEM
        (folder / f"{name}.pem").write_bytes(certificate.public_bytes(pem))
        (folder / f"{name}.key").write_bytes(
            keys[name].private_bytes(
                pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            )
        )
    return folder
