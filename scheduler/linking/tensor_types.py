"""How the types of ports compare and combine. What is unknown never disagrees with anything."""

from collections.abc import Sequence

from msgspec.structs import replace

from ..signature import JSON, TensorType

UNKNOWN = TensorType()
FREE = -1


def is_fixed(axis: int | str) -> bool:
    return isinstance(axis, int) and axis != FREE


def disagreement(given: TensorType, wanted: TensorType) -> str | None:
    """Why no value of type `given` could ever be taken as `wanted`, if that is so."""
    if None not in (given.sequence, wanted.sequence) and given.sequence != wanted.sequence:
        if given.sequence:
            return "a sequence is not a tensor; `for_each` runs a module once per element"
        return "a tensor is not a sequence"
    if given.dtype and wanted.dtype and given.dtype != wanted.dtype:
        return f"the dtypes differ: {given.dtype} is given and {wanted.dtype} is needed"
    if given.shape is None or wanted.shape is None:
        return None
    # Other servers take and give JSON text as a tensor of one element.
    sizes = {axis for axis in (*given.shape, *wanted.shape) if is_fixed(axis)}
    if JSON in (given.dtype, wanted.dtype) and sizes <= {1}:
        return None
    if len(given.shape) != len(wanted.shape):
        return f"the ranks differ: {len(given.shape)} is given and {len(wanted.shape)} is needed"
    for index, (size, needed) in enumerate(zip(given.shape, wanted.shape, strict=True)):
        if is_fixed(size) and is_fixed(needed) and size != needed:
            return f"axis {index} differs: {size} is given and {needed} is needed"
    return None


def filled(port: TensorType, other: TensorType) -> TensorType:
    """`port`, with what it leaves open taken from `other`."""
    shape = other.shape if port.shape is None else port.shape
    if port.shape is not None and other.shape is not None and len(port.shape) == len(other.shape):
        pairs = zip(port.shape, other.shape, strict=True)
        shape = tuple(theirs if ours == FREE else ours for ours, theirs in pairs)
    sequence = other.sequence if port.sequence is None else port.sequence
    return TensorType(port.dtype or other.dtype, shape, sequence, port.optional)


def common(types: Sequence[TensorType]) -> TensorType:
    """What holds of a value that has one of `types`."""
    merged = types[0] if types else UNKNOWN
    for other in types[1:]:
        shape = None
        if None not in (merged.shape, other.shape):
            ours, theirs = merged.shape or (), other.shape or ()
            if len(ours) == len(theirs):
                shape = tuple(a if a == b else FREE for a, b in zip(ours, theirs, strict=True))
        merged = TensorType(
            merged.dtype if merged.dtype == other.dtype else None,
            shape,
            merged.sequence if merged.sequence == other.sequence else None,
        )
    if any(each.stream for each in types):
        return replace(merged, optional=False, sequence=True, stream=True, final=False)
    return replace(merged, optional=False, final=False)


def without_axis_names(port: TensorType) -> TensorType:
    if port.shape is None:
        return port
    return replace(port, shape=tuple(axis if is_fixed(axis) else FREE for axis in port.shape))


def with_any_rows(port: TensorType) -> TensorType:
    if port.shape and is_fixed(port.shape[0]):
        return replace(port, shape=(FREE, *port.shape[1:]))
    return port


def item_of(whole: TensorType) -> TensorType:
    """What one call of `for_each` gets."""
    if whole.sequence:
        return TensorType(whole.dtype, whole.shape, False)
    if not whole.shape:
        return TensorType(whole.dtype, None, False)
    return TensorType(
        whole.dtype, (1 if whole.sequence is False else FREE, *whole.shape[1:]), False
    )


def whole_for(item: TensorType) -> TensorType:
    """What `for_each` can cut into such items: a sequence, or a tensor if they can be its rows."""
    if item.shape is None:
        return TensorType(item.dtype)
    if not item.shape or (is_fixed(item.shape[0]) and item.shape[0] != 1):
        return TensorType(item.dtype, item.shape, True)
    return TensorType(item.dtype, (FREE, *item.shape[1:]))


def gathered(result: TensorType, as_sequence: bool | None) -> TensorType:
    """What consumers see of a `for_each` module whose calls each give `result`."""
    if as_sequence or result.dtype == JSON:
        return replace(result, sequence=True)
    if as_sequence is None or result.shape is None:
        return replace(result, shape=None, sequence=as_sequence)
    return replace(result, shape=(FREE, *result.shape[1:]), sequence=False)
