"""A Triton ensemble of a workload's steps, and the command that serves it."""

import shutil
import subprocess
from pathlib import Path

from peers.setups import Setup
from peers.steps import Ports, Step, steps_of
from peers.workload import Workload

# Triton does not pass PYTHONPATH on.
MODEL = f"""\
import sys
sys.path.append({str(Path(__file__).parents[1])!r})
from peers.triton_model import TritonPythonModel
"""


def write_repository(workload: Workload, setup: Setup, repository: Path) -> None:
    steps = steps_of(workload, setup)
    # By port name, the ensemble's tensor that holds its newest value.
    tensors, schedule = {workload.input: workload.input}, []
    for index, step in enumerate(steps):
        model = write_model(repository / f"step{index}", step_config(step))
        (model / "model.py").write_text(MODEL)
        maps = [f'input_map {{ key: "{name}" value: "{tensors[name]}" }}' for name in step.inputs]
        for name in step.outputs:
            tensors[name] = workload.output if step is steps[-1] else f"{name}{index}"
            maps.append(f'output_map {{ key: "{name}" value: "{tensors[name]}" }}')
        schedule.append(f'step {{ model_name: "step{index}" model_version: -1 {" ".join(maps)} }}')
    (output,) = steps[-1].outputs.values()
    config = [
        'platform: "ensemble" max_batch_size: 1',
        *ports("input", steps[0].inputs),
        *ports("output", {workload.output: output}),
        "ensemble_scheduling {",
        *schedule,
        "}",
    ]
    write_model(repository / workload.folder.name, config)


def step_config(step: Step) -> list[str]:
    return [
        f'backend: "python" max_batch_size: {step.batch}',
        *ports("input", step.inputs, "allow_ragged_batch: true" if step.batch > 1 else ""),
        *ports("output", step.outputs),
        f"instance_group {{ count: {step.instances} kind: KIND_CPU }}",
        "dynamic_batching {}" if step.batch > 1 else "",
    ]


def ports(side: str, declared: Ports, extra: str = "") -> list[str]:
    return [
        f'{side} {{ name: "{name}" data_type: TYPE_{datatype.replace("BYTES", "STRING")} '
        f"dims: {dims} {extra} }}"
        for name, (datatype, dims) in declared.items()
    ]


def write_model(folder: Path, config: list[str]) -> Path:
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text("\n".join(config))
    return folder / "1"


def server_command(
    environment: Path, folder: Path, port: int
) -> tuple[list[object], dict[str, str]]:
    """Serves `folder`/models. Also gives the variables that the command needs."""
    (home,) = environment.glob("lib/python*/site-packages/pytriton/tritonserver")
    version = home.parents[2].name.removeprefix("python")
    backend = shutil.copytree(home / "backends/python", folder / "backends/python")
    shutil.copy(home / "python_backend_stubs" / version / "triton_python_backend_stub", backend)
    ask = "import sysconfig; print(sysconfig.get_config_var('LIBDIR'))"
    libraries = subprocess.check_output([environment / "bin/python", "-c", ask], text=True).strip()
    command: list[object] = [
        home / "bin/tritonserver",
        f"--model-repository={folder / 'models'}",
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
