"""Multipart forms: their parts, and the JSON or the array that a part holds."""

import io
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from ...executor.tensors.arrays import Array
from ...executor.tensors.json_values import MAX_ELEMENTS, MAX_MARKS, count_marks, parse_json
from ...scheduler.errors import InputError, TooLargeError

MAX_PARTS = 1024
_NPY_HEADERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}


class _Tally:
    """Counts the values in all the parts of one form, each of which becomes a Python object."""

    def __init__(self) -> None:
        self._count = 0

    def add(self, count: int) -> None:
        self._count += count
        if self._count > MAX_MARKS:
            raise TooLargeError(f"the form holds more than {2 * MAX_ELEMENTS:,} values")


class Part(NamedTuple):
    """One field of a multipart form. Only an upload has a `filename`."""

    name: str
    data: bytes
    filename: str | None
    tally: _Tally

    @property
    def is_array(self) -> bool:
        return self.data.startswith(npy.MAGIC_PREFIX)

    def json(self, what: str) -> Any:
        self.tally.add(count_marks(self.data.decode("latin-1")))
        return parse_json(self.data, what)

    def array(self, what: str, *, as_objects: bool) -> Array:
        """Not with `np.load`, which allocates whatever the header says."""
        file = io.BytesIO(self.data)
        try:
            if (version := npy.read_magic(file)) not in _NPY_HEADERS:
                raise ValueError(f"it has version {version}")
            shape, is_fortran, dtype = _NPY_HEADERS[version](file)
            if dtype.hasobject:
                raise ValueError("it holds pickled objects")
            flat = np.frombuffer(self.data, dtype, offset=file.tell())
            if flat.size != prod(shape):
                raise ValueError(f"it has {flat.size} elements for the shape {shape}")
            array = flat.reshape(shape, order="F" if is_fortran else "C")
        except Exception as error:  # A bad header fails in many ways inside Python's parser.
            raise InputError(f"{what} is not a valid .npy file: {str(error)[:200]}") from None
        if as_objects or dtype.kind in "SU":
            self.tally.add(prod(filter(None, shape)))
        return array


def parse_form(body: bytes, content_type: str) -> list[Part]:
    """Not with Starlette's parser, which takes half a form for a whole one, and writes to disk."""
    kind, options = parse_options_header(content_type)
    if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
        raise InputError("the body must be multipart/form-data, with a boundary")
    form = _Form()
    try:
        parser = MultipartParser(
            options[b"boundary"],
            {
                "on_header_field": lambda data, start, end: form.field.extend(data[start:end]),
                "on_header_value": lambda data, start, end: form.value.extend(data[start:end]),
                "on_header_end": form.end_header,
                "on_part_data": lambda data, start, end: form.data.append(data[start:end]),
                "on_part_end": form.end_part,
                "on_end": form.end,
            },
        )
        parser.write(body)
    except (FormParserError, UnicodeError) as error:
        raise InputError(f"the form cannot be read: {error}") from None
    if not form.is_whole:
        raise InputError("the form ends before its last boundary")
    return form.parts


class _Form:
    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.is_whole = False
        self.field, self.value = bytearray(), bytearray()
        self.data: list[bytes] = []
        self._options: dict[bytes, bytes] = {}
        self._tally = _Tally()

    def end_header(self) -> None:
        if self.field.lower() == b"content-disposition":
            self._options = parse_options_header(bytes(self.value))[1]
        elif self.field.lower() == b"content-transfer-encoding":
            encoding = self.value.decode("latin-1").strip().lower()
            if encoding not in ("binary", "8bit", "7bit"):
                raise InputError(
                    f"a part has the Content-Transfer-Encoding {encoding[:40]!r}; "
                    "send its bytes as they are"
                )
        self.field, self.value = bytearray(), bytearray()

    def end_part(self) -> None:
        if b"name" not in self._options:
            raise InputError("a part of the form has no name")
        if len(self.parts) == MAX_PARTS:
            raise TooLargeError(f"a form may have at most {MAX_PARTS:,} parts")
        file = self._options.get(b"filename")
        filename = None if file is None else file.decode(errors="replace")
        name = self._options[b"name"].decode()
        self.parts.append(Part(name, b"".join(self.data), filename, self._tally))
        self.data, self._options = [], {}

    def end(self) -> None:
        self.is_whole = True
