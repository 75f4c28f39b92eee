"""Calls a user's function or object, and gives names to what it returns."""

from collections.abc import AsyncIterator, Callable, Generator, Mapping, Sequence
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import TYPE_CHECKING, Any, NoReturn

from numpy import ndarray

from ....scheduler.errors import InputError, ModuleError
from ....scheduler.signature import JSON, Signature, closest
from ...tensors.arrays import Array, Data
from ..base import Call, Instance
from ..devices import module_device
from .imports import Folder

if TYPE_CHECKING:
    from .event_loop import ModuleLoop


class PythonInstance(Instance):
    def __init__(
        self,
        name: str,
        signature: Signature,
        folder: Folder,
        function: Callable[..., Any],
        keywords: dict[str, Any],
        device: str,
        *,
        owned: bool,
    ) -> None:
        self._name = name
        self._outputs = signature.outputs
        self._names = tuple(name for name, port in signature.outputs.items() if not port.final)
        self._finals = [name for name, port in signature.outputs.items() if port.final]
        self._yields, self._is_async = signature.yields, signature.is_async
        self._function = function
        self._keywords = keywords
        self._device = device
        # Whether we built the object, and so are the ones to close it.
        self._owned = owned
        # Made now if it is sure to be needed, since calls may come on several threads at once.
        self._loop: ModuleLoop | None = _new_loop() if self._is_async else None
        self._folder = folder
        folder.acquire()

    def run(self, inputs: Mapping[str, Data], call: Call) -> Any:
        if module_device.get(None) is not self._device:
            module_device.set(self._device)
        given: Mapping[str, Any] = inputs
        if self._is_async:
            # A plain `for` over an iterator would block the loop, and every call on it.
            given = {k: _Async(v) if isinstance(v, AsyncIterator) else v for k, v in given.items()}
        with self._folder:
            result = self._function(**given, **self._keywords)
            if type(result) is CoroutineType:
                result = self._finish(result, call)
        if self._yields:
            return self._elements(result, call)
        return self._named(result, call)

    def _elements(self, generator: Any, call: Call) -> Generator[Mapping[str, Any], None, None]:
        if type(generator) is AsyncGeneratorType and self._loop:
            generator = self._loop.iterate(generator, call)
        try:
            while True:
                try:
                    with self._folder:
                        result = next(generator)
                except StopIteration as end:
                    if end.value is not None:
                        yield self._returned_finals(end.value)
                    return
                is_mapping = isinstance(result, Mapping) and not result.keys().isdisjoint(
                    self._finals
                )
                yield self._only_finals(result) if is_mapping else self._named(result, call)
        finally:
            with self._folder:
                generator.close()

    def _only_finals(self, result: Mapping[Any, Any]) -> Mapping[str, Any]:
        if not result.keys().isdisjoint(self._names):
            raise self._error("final outputs together with others; they come last, by themselves")
        return {name: result.get(name) for name in self._finals}

    def _returned_finals(self, result: Any) -> Mapping[str, Any]:
        if isinstance(result, Mapping) and self._finals:
            return self._only_finals(result)
        if isinstance(result, tuple) and (fields := self._named_fields(result, self._finals)):
            return self._only_finals(fields)
        values = result if isinstance(result, tuple) else (result,)
        if len(values) != len(self._finals):
            finals = ", ".join(self._finals) or "none"
            raise self._error(f"a value at its end, but its `final` outputs are: {finals}")
        return dict(zip(self._finals, values, strict=True))

    def _named(self, result: Any, call: Call) -> Mapping[str, Any]:
        if type(result) in (GeneratorType, AsyncGeneratorType):
            raise self._error("a generator; to stream, the function itself must `yield`")
        names = self._names
        if type(result) is ndarray and len(names) == 1:
            return {names[0]: result}
        if not names:
            return {}
        if isinstance(result, Mapping):
            return self._from_mapping(result, call, "a dict")
        if isinstance(result, tuple) and (fields := self._named_fields(result, names)):
            return self._from_mapping(fields, call, "a named tuple")
        if len(names) > 1:
            return self._from_tuple(result)
        port = self._outputs[names[0]]
        if isinstance(result, tuple):
            # For a sequence, a tuple of tensors is the value itself.
            wraps_list = len(result) == 1 and isinstance(result[0], list | tuple | None)
            if not port.sequence or wraps_list:
                return self._from_tuple(result)
        if result is None and not port.optional:
            hint = "declare it `optional` to skip one" if self._yields else "is `return` missing?"
            raise self._error(f"None instead of its output {names[0]!r}; {hint}")
        return {names[0]: result}

    def set_params(self, params: Mapping[str, Array]) -> None:
        method = getattr(self._function, "set_params", None)
        if method is None:
            raise InputError(f"module {self._name!r} has no set_params method")
        module_device.set(self._device)
        # Its exceptions pass as they are: an InputError would promise that nothing has changed.
        with self._folder:
            self._finish(method(dict(params)))

    def close_state(self, value: Any) -> None:
        with self._folder:
            self._finish(value.close())

    def close(self) -> None:
        module_device.set(self._device)
        try:
            if self._owned and (method := getattr(self._function, "close", None)):
                with self._folder:
                    self._finish(method())
        finally:
            self._folder.release()
            if self._loop:
                self._loop.stop()

    def _finish(self, result: Any, call: Call | None = None) -> Any:
        if type(result) is not CoroutineType:
            return result
        self._loop = self._loop or _new_loop()
        return self._loop.run(result, call)

    def _from_mapping(self, result: Mapping[Any, Any], call: Call, what: str) -> dict[str, Any]:
        outputs = {name: result.get(name) for name in self._names}
        for name in call.outputs:
            if name in outputs and name not in result and not self._outputs[name].optional:
                keys = [str(key) for key in result]
                text = f"{what} without its output {name!r}; it has: {', '.join(keys) or 'nothing'}"
                guess = closest(name, [key for key in keys if key not in outputs])
                if self._outputs[name].dtype == JSON and not guess:
                    text += f"; a dict is read by output name, so return {{{name!r}: VALUE}}"
                raise self._error(f"{text}; is {guess!r} misspelt?" if guess else text)
        return outputs

    def _named_fields(self, result: tuple[Any, ...], names: Sequence[str]) -> dict[str, Any] | None:
        """A named tuple by its fields, unless they say nothing against taking it by position."""
        # Those made in C, such as torch's, have only `__match_args__`.
        fields = getattr(result, "_fields", None) or getattr(result, "__match_args__", ())
        places = [(at, field) for at, field in enumerate(fields) if field in self._outputs]
        is_in_order = len(result) == len(names) > len(places) and all(
            names[at] == field for at, field in places
        )
        return dict(zip(fields, result, strict=False)) if places and not is_in_order else None

    def _from_tuple(self, result: object) -> dict[str, Any]:
        names = self._names
        if isinstance(result, tuple | list):
            if len(result) == len(names):
                return dict(zip(names, result, strict=True))
            found = f"{len(result)} value{'s' * (len(result) != 1)}"
        else:
            found = "None" if result is None else f"one {type(result).__name__}"
        raise self._error(
            f"{found}, but declares {len(names)}: {', '.join(names)}; "
            "return a dict by name, or a tuple in that order"
        )

    def _error(self, returned: str) -> ModuleError:
        verb = "yielded" if self._yields else "returned"
        return ModuleError(f"module {self._name!r} {verb} {returned}", module=self._name)


class _Async:
    """Only the async side of an iterator."""

    def __init__(self, iterator: AsyncIterator[Any]) -> None:
        self._iterator = iterator

    def __iter__(self) -> NoReturn:
        raise TypeError("an async module reads an `iterate` input with `async for`")

    def __aiter__(self) -> "_Async":
        return self

    async def __anext__(self) -> Any:
        return await anext(self._iterator)


def _new_loop() -> "ModuleLoop":
    from .event_loop import ModuleLoop  # asyncio is slow to import, and most workers never need it.

    return ModuleLoop()
