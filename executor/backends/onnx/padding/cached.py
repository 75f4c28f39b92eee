"""Decides whether a model can skip its padding. A large model is examined only once."""

from msgspec import Struct
from msgspec.structs import replace

from .....scheduler.errors import ConfigError
from .....scheduler.graph import ModuleSpec
from .....scheduler.signature import Padding
from ...cache import key_of
from .. import runtime
from ..compiler import Compiler
from ..model_file import SMALL_MODEL_BYTES, ModelFile, Packing
from ..settings import read_settings

# Raise it when the rewrite, the choice of its nodes, or its check changes.
_FORMAT = 3
# The first with GatherND and CumSum.
_LEAST_OPSET = 11


class _Decision(Struct, frozen=True):
    reason: str
    packing: Packing | None = None
    affected: tuple[str, ...] = ()


def without_padding(
    spec: ModuleSpec, file: ModelFile, compiler: Compiler
) -> tuple[ModelFile, Padding | None]:
    """The model to run, which is the original unless its rewrite gives the same results."""
    if (mask := spec.mask) is None:
        return file, None
    # In full precision on the CPU, whatever the module asks for, so that rounding hides nothing.
    settings = replace(read_settings({}), libraries=compiler.settings.libraries)
    plain = Compiler(settings, 1, compiler.cache)
    if file.size < SMALL_MODEL_BYTES or settings.libraries:
        decision = _decide(spec, mask, file, plain)
    else:
        ports = spec.inputs, spec.joined, spec.input_axes, mask
        key = key_of("padding", _FORMAT, file.digest, *ports, runtime.machine())
        decision = plain.cache.remember(key, _Decision, lambda: _decide(spec, mask, file, plain))
    if decision.packing is None:
        return file, Padding(False, decision.reason, decision.affected)
    return file.packed(decision.packing), Padding(True, decision.reason)


def _decide(spec: ModuleSpec, mask: str, file: ModelFile, plain: Compiler) -> _Decision:
    from onnx import TensorProto

    from ..protos import opsets_of
    from ..rows.proof import follow_rows
    from .checking import differs, make_up_inputs
    from .finding import has_positions, is_dense, nodes_to_pack

    if file.ort_format:
        return _Decision("the model is in ORT format, whose graph is fixed")
    model = file.read()
    file.check_unchanged(plain.cache)
    if opsets_of(model).get("", 0) < _LEAST_OPSET:
        return _Decision(f"the model's opset is below {_LEAST_OPSET}")
    joined = {port: spec.input_axes.get(port, 0) for port in spec.joined or spec.inputs}
    model, facts = follow_rows(model, spec.inputs, joined)
    fact = facts.get(mask)
    if not fact or len(fact.shape or ()) != 2 or fact.axis or fact.dtype == TensorProto.STRING:
        return _Decision(f"{mask!r} is not an input of numbers with the shape [rows, positions]")

    length, graph = fact.sizes[1], model.graph.node
    nodes = {
        number: tuple(at for at, x in enumerate(graph[number].input) if x and facts[x].varies)
        for number in nodes_to_pack(model, facts, mask)
    }
    if not nodes:
        stop = next((f"; {fact.unproved}" for fact in facts.values() if fact.unproved), "")
        return _Decision(f"no dense layer is seen to work on the positions of {mask!r}{stop}")
    masked = (
        x for x in spec.inputs if x != mask and x in facts and has_positions(facts[x], length)
    )
    packing = Packing(mask, tuple(masked), tuple(nodes.items()), _FORMAT)
    try:
        rewritten = plain.open(file.packed(packing))
    except ConfigError as error:
        return _Decision(f"its rewrite does not load: {error}")
    original = plain.open(file)
    try:
        inputs = make_up_inputs(model, facts, spec.inputs, mask)
        results = original.run(None, inputs), rewritten.run(None, inputs)
        outputs = zip(original.get_outputs(), *results, strict=True)
        if affected := tuple(port.name for port, a, b in outputs if differs(a, b, inputs[mask])):
            return _Decision(f"padded positions affect its output {affected[0]!r}", None, affected)
    except Exception as error:  # ONNX Runtime's exceptions have no common base.
        return _Decision(f"it cannot be checked on made-up inputs: {runtime.reason_of(error)}")
    dense = f"{sum(is_dense(graph[number]) for number in nodes)} of {sum(map(is_dense, graph))}"
    return _Decision(
        f"{len(nodes)} ONNX nodes, among them {dense} matrix products, run only where {mask!r} is "
        "not 0; the results there were checked against the original's",
        packing,
    )
