"""Any tensor message gives an array or an InputError, and arrays come back exact."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stagewise import InputError
from stagewise.executor.rpc.tensors import (
    decode_ports,
    decode_tensors,
    encode_ports,
    encode_tensors,
    split_tensors,
)
from stagewise.executor.tensors.arrays import NUMPY_DTYPES
from stagewise.proto import pipeline_executor_pb2 as pb
from stagewise.scheduler.signature import DTYPES, TensorType
from stagewise.server.grpc.calls import parse

SIZES = st.sampled_from([0, 1, 1, 1, 2, 2, 4, -1, 2**31, 2**32, 2**62, 2**63 - 1, -(2**63)])
FLAT = st.builds(
    pb.Tensor,
    dtype=st.sampled_from([*DTYPES, "", "object", "FP32", "V8"]),
    shape=st.lists(SIZES, max_size=3) | st.lists(st.just(1), min_size=30, max_size=70),
    data=st.sampled_from([0, 0, 1, 2, 4, 8]).flatmap(lambda n: st.binary(min_size=n, max_size=n)),
    strings=st.just([]) | st.lists(st.text(max_size=3), max_size=2),
    blobs=st.just([]) | st.lists(st.binary(max_size=3), max_size=2),
)
TENSORS = st.recursive(
    FLAT,
    lambda inner: st.builds(
        pb.Tensor, sequence=st.builds(pb.Sequence, items=st.lists(inner, max_size=2))
    ),
    max_leaves=3,
)

NO_LIMIT = SimpleNamespace(max_bytes_of=lambda name: 1 << 40)


@settings(max_examples=500, derandomize=True, deadline=None)
@given(TENSORS)
def test_any_message_gives_what_it_holds_or_an_input_error(tensor):
    try:
        decoded = decode_tensors([tensor], "input")
    except InputError as error:
        assert str(error).startswith("input '' ")
        return
    again = pb.OutputReply.FromString(b"".join(encode_tensors(1, decoded, {}))).outputs[0]
    sent, got = ([*t.sequence.items] if t.HasField("sequence") else [t] for t in (tensor, again))
    for before, after in zip(sent, got, strict=True):
        # With no elements, nothing in an object array says which text type it was.
        if before.dtype == "bytes" and not before.blobs:
            after.dtype = "bytes"
        assert after == before


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.data())
def test_a_damaged_request_gives_arrays_or_an_input_error(data):
    tensors = {"x": np.eye(2, dtype=np.float32), "s": [np.array(["é"], object)]}
    message = bytearray(b"".join(encode_tensors(2, tensors, {})))
    message[data.draw(st.integers(0, len(message) - 1))] = data.draw(st.integers(0, 255))
    try:
        decoded = decode_tensors(parse(NO_LIMIT, pb.RunRequest, bytes(message)).inputs, "input")
    except InputError:
        return
    assert all(isinstance(value, np.ndarray | list) for value in decoded.values())


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dtype": "float32", "shape": [2**28], "data": b"1234"}, "4 bytes, but float32"),
        ({"dtype": "string", "shape": [2**28], "strings": ["a"]}, "1 elements, but"),
        ({"dtype": "float32", "shape": [-1, -1], "data": b"1234"}, "negative"),
        ({"dtype": "uint8", "shape": [2**32, 2**32]}, "overflows"),
        ({"dtype": "uint8", "shape": [0, 2**62, 2**62]}, "overflows"),
        ({"dtype": "uint8", "shape": [1] * 33, "data": b"1"}, "33 axes; the limit is 32"),
        ({"dtype": "bool", "data": b"\2"}, "other than 0 and 1"),
        ({"dtype": "object", "data": b"12345678"}, "not one of bool"),
        ({"dtype": "string", "data": b"abc"}, "belong in `strings`"),
        ({"sequence": {"items": [{"sequence": {}}]}}, "do not nest"),
    ],
)
def test_a_malformed_tensor_is_refused_before_anything_is_allocated(fields, cause):
    tensor = pb.Tensor(name="x", **fields)
    tracemalloc.start()
    try:
        with pytest.raises(InputError) as refusal:
            decode_tensors([tensor], "input")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert "input 'x'" in str(refusal.value)
    assert cause in str(refusal.value)
    assert peak < 10_000_000


def test_a_name_given_twice_is_refused():
    tensor = pb.Tensor(name="x", dtype="uint8", data=b"1")
    with pytest.raises(InputError, match="given twice"):
        decode_tensors([tensor, tensor], "input")


@pytest.mark.parametrize("dtype", NUMPY_DTYPES)
@pytest.mark.parametrize("rows", [0, 3, 20_000])
def test_our_encoding_is_protobufs_own(dtype, rows):
    array = (np.arange(rows * 2).reshape(2, rows) % 7).astype(NUMPY_DTYPES[dtype]).T
    expected = pb.Tensor(name="é", dtype=dtype, shape=array.shape, data=array.tobytes())
    encoded = b"".join(encode_tensors(pb.RunRequest.INPUTS_FIELD_NUMBER, {"é": array}, {}))
    assert pb.RunRequest.FromString(encoded) == pb.RunRequest(inputs=[expected])


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.data())
def test_a_large_message_reads_the_same_in_place_even_if_damaged(data):
    large = np.arange(20_000, dtype=np.int32)
    tensors = {"small": large[:2], "large": large, "items": [large[:3]]}
    message = bytearray(b"".join(encode_tensors(2, tensors, {})))
    assert [view is not None for view in split_tensors(bytes(message), 2)[1]] == [
        False,
        True,
        False,
    ]
    message[data.draw(st.integers(-45, 60))] = data.draw(st.integers(0, 255))

    def read(rest, views):
        try:
            arrays = decode_tensors(parse(NO_LIMIT, pb.RunRequest, rest).inputs, "input", views)
        except InputError as error:
            return str(error)
        return b"".join(encode_tensors(2, arrays, {}))

    assert read(*split_tensors(bytes(message), 2)) == read(bytes(message), ())


def test_ports_travel_whole():
    ports = {
        "any": TensorType(),
        "scalar": TensorType("bool", (), False, optional=True),
        "images": TensorType("uint8", ("n", -1, 0, 3), True),
    }
    assert decode_ports(encode_ports(ports)) == ports
