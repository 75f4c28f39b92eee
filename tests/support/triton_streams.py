"""A Triton repository of decoupled models and sequence models. Each takes `x`, one number."""

from .triton import python_model, schedule, step, write_model


def ports(*outputs):
    names = [("input", "x"), *(("output", name) for name in outputs)]
    return "".join(f'{side} {{ name: "{n}" data_type: TYPE_INT64 dims: 1 }}\n' for side, n in names)


PYTHON = 'backend: "python"\ninstance_group { kind: KIND_CPU }\n'
DECOUPLED = "model_transaction_policy { decoupled: true }\n"
# Counts to x. Some negative numbers ask for something else.
COUNT = """
import itertools, pathlib, threading, time
import numpy as np
import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL

class TritonPythonModel:
    def initialize(self, args):
        self.folder = pathlib.Path(args["model_repository"])

    def execute(self, requests):
        for request in requests:
            x = pb_utils.get_input_tensor_by_name(request, "x").as_numpy().item()
            if x == -3:
                raise ValueError("no such count")
            if x % 2:
                threading.Thread(target=self.count, args=(request.get_response_sender(), x)).start()
            else:
                self.count(request.get_response_sender(), x)

    def count(self, sender, x):
        y = np.zeros(1, np.int64)
        for y[0] in itertools.count() if x == -1 else range(abs(x)):
            if sender.is_cancelled():
                (self.folder / "cancelled").touch()
                break
            sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("y", y)]))
            time.sleep(0.001)
        if x == -2:
            sender.send(pb_utils.InferenceResponse(error=pb_utils.TritonError("broke")), FINAL)
        elif x != -4:
            sender.send(flags=FINAL)
"""
CONTROLS = """
control_input [
  { name: "START" control { kind: CONTROL_SEQUENCE_START int32_false_true: [5, 6] } },
  { name: "END" control { kind: CONTROL_SEQUENCE_END fp32_false_true: [0, 1] } },
  { name: "READY" control { kind: CONTROL_SEQUENCE_READY bool_false_true: [false, true] } },
  { name: "ID" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 } }
]
"""
IDLE = "max_sequence_idle_microseconds: 60000000"
_SHOW_CONTROLS = """
shown = {name.lower(): read(name) for name in ("START", "END", "READY", "ID")}
return shown | {"asked": np.array([request.correlation_id(), request.flags()])}
"""
_SHOWN = {"start": "INT32", "end": "FP32", "ready": "BOOL", "id": "UINT64", "asked": "INT64"}
# It keeps its state in `self`, as the direct strategy allows.
_TALLY = """
self.total = read("x") + (0 if read("START") == 6 else self.total)
return {"y": self.total}
"""
MODELS = ("count", "chain", "controls", "tally", "doubled_tally")


def build_repository(folder):
    def write(name, config, code):
        write_model(folder, name, PYTHON + config, {"1/model.py": code})

    write("count", ports("y") + DECOUPLED, COUNT)
    write("double", ports("y"), python_model('return {"y": 2 * read("x")}'))
    steps = step("count", {"x": "x"}, {"y": "y"}), step("double", {"x": "y"}, {"y": "twice"})
    write_model(folder, "chain", ports("y", "twice") + schedule(*steps))
    steps = step("chain", {"x": "x"}, {"twice": "t"}), step("double", {"x": "t"}, {"y": "y"})
    write_model(folder, "outer", ports("y") + schedule(*steps))

    shown = "".join(
        f'output {{ name: "{name}" data_type: TYPE_{dtype} dims: -1 }}\n'
        for name, dtype in _SHOWN.items()
    )
    oldest = f"sequence_batching {{ oldest {{ max_candidate_sequences: 4 }} {IDLE} {CONTROLS} }}"
    write("controls", f"max_batch_size: 1 {ports()} {shown} {oldest}", python_model(_SHOW_CONTROLS))
    direct = f"instance_group {{ kind: KIND_CPU }} sequence_batching {{ {IDLE} {CONTROLS} }}"
    write("tally", ports("y") + direct, python_model(_TALLY))
    steps = step("double", {"x": "x"}, {"y": "t"}), step("tally", {"x": "t"}, {"y": "y"})
    write_model(folder, "doubled_tally", ports("y") + schedule(*steps))
    return folder
