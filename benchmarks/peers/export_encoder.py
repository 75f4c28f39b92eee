"""Exports a published encoder to ONNX, given its repository, its class and a path."""

import sys

import torch
import transformers


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=ids, attention_mask=mask)[0]


repository, class_name, path = sys.argv[1:]
model = FirstOutput(getattr(transformers, class_name).from_pretrained(repository)).eval()
# With no padding in the sample, the export would leave the mask out.
sample = torch.full((2, 3), 9), torch.tensor([[1, 1, 1], [1, 1, 0]])
axes = {0: "rows", 1: "tokens"}
output_axes = axes if model(*sample).ndim == 3 else {0: "rows"}
torch.onnx.export(
    model,
    sample,
    path,
    dynamo=False,
    opset_version=17,
    input_names=["ids", "mask"],
    output_names=["y"],
    dynamic_axes={"ids": axes, "mask": axes, "y": output_axes},
)
