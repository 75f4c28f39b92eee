"""A Triton ensemble of a workload's steps."""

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
