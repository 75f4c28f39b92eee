"""Finds parts whose results ONNX Runtime's optimiser would change if they were one graph.

Disabling those rewrites is no fix: each part gets them when it runs alone, and its results must
stay the same.
"""

from collections.abc import Mapping

from onnx import ModelProto, NodeProto, TensorProto

from ....scheduler.errors import ConfigError
from ....scheduler.graph import split_source
from .protos import attribute_of, graphs_in, nodes_in
from .recipe import Recipe

_QUANTIZERS = {"QuantizeLinear", "DequantizeLinear"}
_RANDOM = ("Random", "Multinomial", "Bernoulli")


def check(recipe: Recipe, models: Mapping[str, ModelProto]) -> None:
    """Raises ConfigError with the reason not to fuse."""
    operators = {
        name: {node.op_type for node in nodes_in(model.graph)} for name, model in models.items()
    }
    for name, model in models.items():
        if _has_own_random_sequence(model):
            raise ConfigError(
                f"module {name!r} has a random operator with a seed or in a subgraph, "
                "and one graph could repeat its numbers"
            )
    # Two roundings in a row become one, and what lies between two becomes an integer kernel.
    quantized = [name for name, used in operators.items() if used & _QUANTIZERS]
    # Adjacent casts to and from float16 are removed, and so is their rounding.
    halved = [name for name, model in models.items() if _casts_to_float16(model)]
    for names, verb in ((quantized, "quantize"), (halved, "cast to float16")):
        if len(names) > 1:
            raise ConfigError(
                f"modules {names[0]!r} and {names[1]!r} both {verb}, "
                "and one graph would round differently"
            )
    # (1 / a) * b becomes b / a, for integers too.
    for _, source, _ in recipe.bindings():
        if not recipe.is_inside(source) or "int" not in (recipe.output_type(source).dtype or ""):
            continue
        writer = split_source(source)[0]
        if "Div" in operators.get(writer, ()) and any(
            "Mul" in used for name, used in operators.items() if name != writer
        ):
            raise ConfigError(
                f"{source!r} may be an integer quotient, and one graph could round it differently"
            )


def _has_own_random_sequence(model: ModelProto) -> bool:
    """Whether fusion could change the random numbers that the model draws.

    A seeded sequence restarts in each ONNX session of a fused module. An unseeded one depends on
    the operator's position in its graph, so two modules' subgraphs could draw the same numbers.
    """
    return any(
        is_subgraph or any(attribute.name == "seed" for attribute in node.attribute)
        for is_subgraph, graph in enumerate(graphs_in(model.graph))
        for node in graph.node
        if is_random(node)
    )


def is_random(node: NodeProto) -> bool:
    # Dropout is random only in training mode, which is its third input.
    return node.op_type.startswith(_RANDOM) or (node.op_type == "Dropout" and any(node.input[2:]))


def _casts_to_float16(model: ModelProto) -> bool:
    casts = (node for node in nodes_in(model.graph) if node.op_type == "Cast")
    return any(attribute_of(node, "to") == TensorProto.FLOAT16 for node in casts)
