"""Imports of models of Triton's PyTorch backend."""

import numpy as np
import pytest
import torch
from support.triton import schedule, step, write_model
from support.triton_answers import imported
from torch import Tensor

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")


class Three(torch.nn.Module):
    def forward(self, a, b):
        return a - b, a * b, a / b


class FromDict(torch.nn.Module):
    def forward(self, named: dict[str, Tensor]):
        return named["first"] - named["second"], named["first"] * named["second"]


class Shout(torch.nn.Module):
    def forward(self, words: list[str]):
        return [word + "!" for word in words]


def ports(inputs, outputs, form="data_type: TYPE_FP32 dims: 1"):
    sides = [("input", name) for name in inputs] + [("output", name) for name in outputs]
    return "".join(f'{side} {{ name: "{name}" {form} }}\n' for side, name in sides)


def write(folder, name, model, config):
    torch.jit.script(model).save(write_model(folder / "models", name, config) / "1/model.pt")


@pytest.mark.parametrize(
    ("model", "inputs", "outputs"),
    [
        (Three, {"b": 2, "a": 8}, {"gap": 6, "product": 16}),
        (Three, {"IN__1": 2, "IN__0": 8}, {"OUT__2": 4, "OUT__0": 6}),
        (Three, {"z__1": 8, "a": 2}, {"OUT__2": 6, "other": 16}),
        (FromDict, {"second": 2, "first": 8}, {"OUT__1": 16}),
    ],
)
def test_ports_are_matched_as_triton_matches_them(tmp_path, model, inputs, outputs):
    config = 'platform: "pytorch_libtorch" max_batch_size: 4 dynamic_batching {}\n'
    write(tmp_path, "net", model(), config + ports(inputs, outputs))
    with imported(tmp_path / "models", "net", tmp_path / "out") as pipeline:
        found = pipeline.infer({name: [[value]] for name, value in inputs.items()})
    assert {name: (y.dtype, y.tolist()) for name, y in found.items()} == {
        name: (np.float32, [[value]]) for name, value in outputs.items()
    }


def test_text_is_converted_and_reshaped_between_steps(tmp_path):
    text = "data_type: TYPE_STRING dims: 1"
    shout = ports(["x"], ["y"], f"{text} reshape {{ shape: [] }}")
    write(tmp_path, "shout", Shout(), f"max_batch_size: 4\n{shout}")
    steps = [step("shout", {"x": a}, {"y": b}) for a, b in (("in", "mid"), ("mid", "out"))]
    both = f"max_batch_size: 4\n{ports(['in'], ['out'], text)}{schedule(*steps)}"
    write_model(tmp_path / "models", "both", both)
    with imported(tmp_path / "models", "both", tmp_path / "out") as pipeline:
        assert pipeline.infer({"in": [[b"a"], [b"b"]]})["out"].tolist() == [[b"a!!"], [b"b!!"]]
