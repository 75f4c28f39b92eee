"""A `torch.export` file. Its signature is read from its JSON, which spares importing torch."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import IO, Any
from zipfile import ZipFile

from ....scheduler.errors import ConfigError
from ....scheduler.graph import ModuleSpec
from ....scheduler.signature import Signature, TensorType
from .ports import Forward, distinct, output_names

# The member of the archive that describes the program.
PROGRAM = "models/model.json"
_PLAIN_TYPES = (None, "builtins.tuple", "builtins.list", "builtins.dict", "collections.OrderedDict")
# By the numbers of the format's ScalarType.
_DTYPES = {
    1: "uint8",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    6: "float16",
    7: "float32",
    8: "float64",
    10: "complex64",
    11: "complex128",
    12: "bool",
    13: "bfloat16",
    28: "uint16",
    34: "uint32",
    35: "uint64",
}
_NUMBERS = {"int": "int64", "float": "float64", "bool": "bool"}
_TRUE, _ZERO = {"as_bool": True}, {"as_float": 0.0}


class _Program:
    """The flattened arguments and results of an exported `forward`."""

    def __init__(self, text: bytes, spec: ModuleSpec) -> None:
        self._module = module = json.loads(text)["graph_module"]
        call = module["module_call_graph"][0]["signature"]
        args, kwargs = json.loads(call["in_spec"])[1]["children_spec"]
        names = call["forward_arg_names"][: len(args["children_spec"])] + self._keys(kwargs)
        trees = zip(names, args["children_spec"] + kwargs["children_spec"], strict=True)
        names = [leaf for name, tree in trees for leaf in self._leaves(tree, name)]
        self.arguments = dict(
            zip(distinct(names, "inputs"), self._specs("input_specs"), strict=True)
        )
        results, tree = self._specs("output_specs"), json.loads(call["out_spec"])[1]
        self.returns_a_class = _has_a_class(tree)
        if self._keys(tree):
            names = distinct(list(self._leaves(tree)), "outputs")
        else:
            names = output_names(len(results), spec)
        self.results = dict(zip(names, results, strict=True))
        # Unrelated models share torch's own symbols, and axes of one name must be equal.
        self._axes: dict[str, str] = {}
        for name, argument in self.arguments.items():
            sizes = self._tensor(argument)["sizes"] if "as_tensor" in argument else []
            for axis, size in enumerate(sizes):
                if "as_expr" in size:
                    self._axes.setdefault(size["as_expr"]["expr_str"], f"{spec.name}_{name}_{axis}")

    def layer_in_training(self) -> str | None:
        for node in self._module["graph"]["nodes"]:
            given = {each["name"]: each["arg"] for each in node["inputs"]}
            if given.get("train") == _TRUE and given.get("p", given.get("dropout")) != _ZERO:
                return "dropout"
            if given.get("training") == _TRUE and "as_tensor" in given.get("running_mean", ()):
                return "batch norm"
        return None

    def type_of(self, name: str, argument: dict[str, Any]) -> TensorType:
        (tag,) = argument
        if tag == "as_none":
            return TensorType(optional=True)
        if number := _NUMBERS.get(tag.rpartition("_")[2]):
            return TensorType(number, (), sequence=False)
        if tag == "as_tensor" and (dtype := _DTYPES.get(self._tensor(argument)["dtype"])):
            shape = tuple(map(self._axis, self._tensor(argument)["sizes"]))
            return TensorType(dtype, shape, sequence=False)
        raise ConfigError(f"the model's {name!r} is neither a number nor a tensor that NumPy has")

    def _tensor(self, argument: dict[str, Any]) -> Any:
        return self._module["graph"]["tensor_values"][argument["as_tensor"]["name"]]

    def _axis(self, size: dict[str, Any]) -> int | str:
        if "as_int" in size:
            return int(size["as_int"])
        return self._axes.get(size["as_expr"]["expr_str"], -1)

    def _specs(self, key: str) -> list[dict[str, Any]]:
        """Leaves out parameters and buffers."""
        return [
            {"constant": value["value"]} if tag == "constant_input" else value["arg"]
            for entry in self._module["signature"][key]
            for tag, value in entry.items()
            if tag in ("user_input", "constant_input", "user_output")
        ]

    def _keys(self, tree: dict[str, Any]) -> list[str]:
        """Of a dict, a named tuple or a dataclass. A list or a tuple has none."""
        if tree["type"] == "collections.namedtuple":
            return list(self._module["treespec_namedtuple_fields"][tree["context"]]["field_names"])
        keys = json.loads(tree["context"] or "null") or []
        return [str(key) for key in (keys[0] if keys and isinstance(keys[0], list) else keys)]

    def _leaves(self, tree: dict[str, Any], name: str = "") -> Iterator[str]:
        if tree["type"] is None:
            yield name
        keys = self._keys(tree)
        for index, child in enumerate(tree["children_spec"]):
            key = keys[index] if keys else str(index)
            yield from self._leaves(child, f"{name}_{key}" if name else key)


def _has_a_class(tree: dict[str, Any]) -> bool:
    return tree["type"] not in _PLAIN_TYPES or any(map(_has_a_class, tree["children_spec"]))


@contextmanager
def _flattened(path: str, program: _Program) -> Iterator[IO[bytes]]:
    """A copy that returns a plain tuple. torch loads no result class that has not been imported."""
    leaf: dict[str, Any] = {"type": None, "context": None, "children_spec": []}
    flat = {"type": "builtins.tuple", "context": "null"}
    tree = flat | {"children_spec": [leaf] * len(program.results)}
    with TemporaryFile() as file:
        with ZipFile(path) as original, ZipFile(file, "w") as copy:
            for name in original.namelist():
                content = original.read(name)
                if name.endswith(f"/{PROGRAM}"):
                    document = json.loads(content)
                    call = document["graph_module"]["module_call_graph"][0]["signature"]
                    call["out_spec"] = json.dumps([1, tree])
                    content = json.dumps(document).encode()
                copy.writestr(name, content)
        file.seek(0)
        yield file


def signature(text: bytes, spec: ModuleSpec) -> Signature:
    program = _Program(text, spec)
    if layer := program.layer_in_training():
        raise ConfigError(
            f"it was exported in training mode, so its {layer} changes from call to call; "
            "call `model.eval()` before `torch.export.export`"
        )
    inputs = {name: each for name, each in program.arguments.items() if "constant" not in each}
    return Signature(
        {name: program.type_of(name, each) for name, each in inputs.items()},
        {name: program.type_of(name, each) for name, each in program.results.items()},
    )


def load(text: bytes, spec: ModuleSpec, device: str) -> Forward:
    import torch
    from torch.export.passes import move_to_device_pass
    from torch.utils._pytree import tree_leaves

    program = _Program(text, spec)
    # As a file, since torch wants a path to end in .pt2, and the Hub's cache has no such names.
    path = spec.target
    with _flattened(path, program) if program.returns_a_class else open(path, "rb") as file:
        loaded = move_to_device_pass(torch.export.load(file), device)
    module, unflatten = loaded.module(), loaded.call_spec.in_spec.unflatten
    specs = [each for each in loaded.graph_signature.input_specs if each.kind.name == "USER_INPUT"]
    arguments = list(zip(program.arguments.values(), specs, strict=True))

    def forward(values: list[Any]) -> dict[str, Any]:
        given, flat = iter(values), []
        for argument, described in arguments:
            if "constant" in argument:
                flat.append(described.arg.value)
            else:
                flat.append(next(given) if "as_tensor" in argument else next(given).item())
        args, kwargs = unflatten(flat)
        return dict(zip(program.results, tree_leaves(module(*args, **kwargs)), strict=True))

    return forward
