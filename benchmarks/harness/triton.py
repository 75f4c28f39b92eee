"""A workload as a Triton model repository."""

from pathlib import Path

from peers.setups import Setup
from peers.steps import Ports, Step, steps_of
from peers.workload import Workload

from .workloads import SESSIONS

# Triton does not pass PYTHONPATH on.
MODEL = f"""\
import sys
sys.path.append({str(Path(__file__).parents[1])!r})
from peers.%s import %s as TritonPythonModel
"""
X_TO_Y = """
input { name: "x" data_type: TYPE_FP32 dims: 16 }
output { name: "y" data_type: TYPE_FP32 dims: 16 }
"""
DECOUPLED = "model_transaction_policy { decoupled: true }"


def write_repository(workload: Workload, setup: Setup, repository: Path) -> None:
    if workload.kind == "streams":
        write_streams(setup, repository)
    elif workload.kind == "sessions":
        write_sessions(setup, repository)
    else:
        write_ensemble(workload, setup, repository)


def write_streams(setup: Setup, repository: Path) -> None:
    """The reader has one instance, since with more its elements would overtake each other."""
    batching = "dynamic_batching {}" if setup.batch > 1 else ""
    write_class(repository / "count", "Count", Setup(instances=setup.instances), DECOUPLED)
    write_class(repository / "double", "Double", Setup(batch=setup.batch), batching)
    schedule = [
        f'step {{ model_name: "{name}" model_version: -1 input_map {{ key: "x" value: "{x}" }} '
        f'output_map {{ key: "y" value: "{y}" }} }}'
        for name, x, y in (("count", "x", "counted"), ("double", "counted", "y"))
    ]
    config = ['platform: "ensemble" max_batch_size: 1', X_TO_Y, "ensemble_scheduling {"]
    write_model(repository / "streams", [*config, *schedule, "}"])


def write_sessions(setup: Setup, repository: Path) -> None:
    oldest = f"oldest {{ max_candidate_sequences: {SESSIONS // setup.instances} }}"
    strategy = "direct {}" if setup.direct else oldest
    batching = f"sequence_batching {{ max_sequence_idle_microseconds: 600000000 {strategy} }}"
    write_class(repository / "sessions", "Accumulate", setup, batching)


def write_class(folder: Path, name: str, setup: Setup, scheduling: str) -> None:
    config = [
        f'backend: "python" max_batch_size: {setup.batch}',
        X_TO_Y,
        f"instance_group {{ count: {setup.instances} kind: KIND_CPU }}",
        scheduling,
    ]
    (write_model(folder, config) / "model.py").write_text(MODEL % ("triton_streams", name))


def write_ensemble(workload: Workload, setup: Setup, repository: Path) -> None:
    steps = steps_of(workload, setup)
    # By port name, the ensemble's tensor that holds its newest value.
    tensors, schedule = {workload.input: workload.input}, []
    for index, step in enumerate(steps):
        model = write_model(repository / f"step{index}", step_config(step))
        (model / "model.py").write_text(MODEL % ("triton_model", "TritonPythonModel"))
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
