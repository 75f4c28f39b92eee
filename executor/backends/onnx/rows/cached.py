"""Finds a model's proof. Only a module that is batched pays for it, and a large model only once."""

from msgspec.structs import replace

from .....scheduler.graph import ModuleSpec
from .....scheduler.signature import RowProof
from ...cache import key_of
from .. import runtime
from ..compiler import Compiler
from ..model_file import SMALL_MODEL_BYTES, ModelFile
from ..settings import read_settings

# Raise it when a rule for following rows changes.
_FORMAT = 4


def row_proof(spec: ModuleSpec, file: ModelFile, compiler: Compiler) -> RowProof | None:
    if not spec.joined:
        return None
    if file.size < SMALL_MODEL_BYTES:
        return _prove(spec, file, compiler)
    axes = spec.input_axes, spec.output_axes
    key = key_of("rows", _FORMAT, file.digest, spec.inputs, spec.joined, spec.padded, *axes)
    return compiler.cache.remember(key, RowProof, lambda: _prove(spec, file, compiler))


def _prove(spec: ModuleSpec, file: ModelFile, compiler: Compiler) -> RowProof:
    from ..protos import parse
    from .proof import prove_rows, reached_by_filler

    if file.ort_format:
        # Only ONNX Runtime reads that format, but it can write the graph as ONNX.
        settings = replace(read_settings({}), libraries=compiler.settings.libraries)
        with compiler.cache.scratch() as folder:
            path, source = folder / "model.onnx", file.data or file.source
            runtime.open_session(source, settings, 1, ort_format=True, optimized=True, save_to=path)
            model = parse(str(path))
    else:
        model = file.read()
    file.check_unchanged(compiler.cache)
    joined = {port: spec.input_axes.get(port, 0) for port in spec.joined}
    proof = prove_rows(model, spec.inputs, joined, spec.output_axes)
    # Of several padded inputs, one may be a mask for the others.
    if len(spec.padded) != 1:
        return proof
    (port,) = spec.padded
    return replace(proof, filled=reached_by_filler(model, spec.inputs, port, joined[port]))
