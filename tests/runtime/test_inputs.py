import numpy as np
import pytest

from stagewise import InputError
from stagewise.executor.engine.inputs import InputChecker
from stagewise.scheduler.graph import Graph
from stagewise.scheduler.signature import TensorType

ROW = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"a": ROW.astype(np.int32), "b": ROW}, "must be float32, but is int32"),
        ({"a": ROW.T, "b": ROW}, "must have shape"),
        ({"a": ROW, "b": ROW[:1]}, "axis 'n' is 2 in input 'a' but 1 in input 'b'"),
        ({"a": ROW}, "input 'b' .* is missing"),
        ({"a": ROW, "c": ROW}, "there is no input 'c'"),
    ],
)
def test_a_request_that_passed_vouches_for_no_other_kind(inputs, message):
    input_checker = InputChecker(
        Graph("p", dict.fromkeys("ab", TensorType("float32", ("n", 3))), {}, {}, {})
    )
    assert input_checker.request({"a": ROW, "b": ROW}).size == 48
    for _ in range(2):
        with pytest.raises(InputError, match=message):
            input_checker.request(inputs)
