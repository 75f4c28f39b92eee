"""The common part of `triton_python_backend_utils`, as an adapted model.py imports it.

Names and parameters are Triton's. The importer reads `__all__` to tell whether a model fits.
"""

import logging
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np

from ...executor.backends.current import cancelled
from ...executor.tensors.arrays import NUMPY_DTYPES, Array
from .ports import DTYPES

__all__ = [
    "TRITONSERVER_REQUEST_FLAG_SEQUENCE_END",
    "TRITONSERVER_REQUEST_FLAG_SEQUENCE_START",
    "TRITONSERVER_RESPONSE_COMPLETE_FINAL",
    "InferenceResponse",
    "Logger",
    "Tensor",
    "TritonError",
    "TritonModelException",
    "get_input_config_by_name",
    "get_input_tensor_by_name",
    "get_model_dir",
    "get_output_config_by_name",
    "get_output_tensor_by_name",
    "triton_string_to_numpy",
    "using_decoupled_model_transaction_policy",
]

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 2
TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1

# The version folder of the model whose code is running. Several can share a process.
model_folder: ContextVar[str] = ContextVar("model_folder")
_log = logging.getLogger("stagewise.triton_python")


class TritonModelException(Exception):
    def message(self) -> str:
        return str(self)


class TritonError:
    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG = range(4)
    UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED = range(4, 8)

    def __init__(self, message: str, code: int = INTERNAL) -> None:
        self._message, self._code = message, code

    def message(self) -> str:
        return self._message

    def code(self) -> int:
        return self._code


class Tensor:
    def __init__(self, name: str, array: Array) -> None:
        self._name, self._array = name, array

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def is_cpu(self) -> bool:
        return True


class Request:
    """Not `InferenceRequest`: a model that builds one of those calls other models."""

    def __init__(
        self, inputs: list[Tensor], outputs: Iterable[str], sequence: int | str = 0, flags: int = 0
    ) -> None:
        self._inputs, self._outputs = inputs, outputs
        self._sequence, self._flags = sequence, flags
        # Only a decoupled model's request has one.
        self.sender: Any = None

    def inputs(self) -> list[Tensor]:
        return self._inputs

    def requested_output_names(self) -> set[str]:
        return set(self._outputs)

    def request_id(self) -> str:
        return ""

    def is_cancelled(self) -> bool:
        return bool(self.sender.is_cancelled()) if self.sender else cancelled()

    def correlation_id(self) -> int | str:
        return self._sequence

    def flags(self) -> int:
        return self._flags

    def get_response_sender(self) -> Any:
        if self.sender is None:
            raise TritonModelException("only a decoupled model has a response sender")
        return self.sender


class InferenceResponse:
    def __init__(
        self,
        output_tensors: Iterable[Tensor] | None = None,
        error: TritonError | TritonModelException | None = None,
    ) -> None:
        self._tensors, self._error = list(output_tensors or ()), error

    def output_tensors(self) -> list[Tensor]:
        return self._tensors

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | TritonModelException | None:
        return self._error


class Logger:
    VERBOSE, INFO, WARNING, ERROR = logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR
    log_verbose, log_info, log_warn, log_error = _log.debug, _log.info, _log.warning, _log.error

    @staticmethod
    def log(message: str, level: int = INFO) -> None:
        _log.log(level, message)


def get_input_tensor_by_name(inference_request: Request, name: str) -> Tensor | None:
    return next((each for each in inference_request.inputs() if each.name() == name), None)


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return next((each for each in inference_response.output_tensors() if each.name() == name), None)


def get_input_config_by_name(model_config: Mapping[str, Any], name: str) -> Any:
    return next((port for port in model_config.get("input", ()) if port["name"] == name), None)


def get_output_config_by_name(model_config: Mapping[str, Any], name: str) -> Any:
    return next((port for port in model_config.get("output", ()) if port["name"] == name), None)


def triton_string_to_numpy(triton_type_string: str) -> Any:
    return NUMPY_DTYPES.get(DTYPES[triton_type_string], np.dtype(object)).type


def using_decoupled_model_transaction_policy(model_config: Mapping[str, Any]) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def get_model_dir() -> str:
    return model_folder.get()
