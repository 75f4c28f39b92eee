"""How to start the Triton that `nvidia-pytriton` holds, for the tests and the benchmarks."""

import shutil
import subprocess


def triton_command(environment, repository, scratch, port):
    """The command, and the variables that it needs."""
    (home,) = environment.glob("lib/python*/site-packages/pytriton/tritonserver")
    version = home.parents[2].name.removeprefix("python")
    backend = shutil.copytree(home / "backends/python", scratch / "backends/python")
    shutil.copy(home / "python_backend_stubs" / version / "triton_python_backend_stub", backend)
    ask = "import sysconfig; print(sysconfig.get_config_var('LIBDIR'))"
    libraries = subprocess.check_output([environment / "bin/python", "-c", ask], text=True).strip()
    command = [
        home / "bin/tritonserver",
        f"--model-repository={repository}",
        f"--backend-directory={backend.parent}",
        "--grpc-address=127.0.0.1",
        f"--grpc-port={port}",
        "--allow-http=false",
        "--allow-metrics=false",
        "--exit-timeout-secs=5",
        "--log-info=false",
    ]
    return command, {
        "PATH": f"{environment / 'bin'}:/usr/bin:/bin",
        "LD_LIBRARY_PATH": f"{libraries}:{home.parents[1] / 'nvidia_pytriton.libs'}",
    }
