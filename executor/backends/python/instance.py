"""Calls a user's function or object, and gives names to what it returns."""

import threading
from collections.abc import Callable, Coroutine, Mapping
from types import CoroutineType
from typing import Any

from numpy import ndarray

from ....scheduler.errors import InputError, ModuleError
from ....scheduler.signature import JSON, Signature, closest
from ...tensors.arrays import Array, Data
from ..base import Call, Instance
from ..devices import module_device
from .imports import Folder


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
        self._names = tuple(signature.outputs)
        self._function = function
        self._keywords = keywords
        self._device = device
        # Whether we built the object, and so are the ones to close it.
        self._owned = owned
        self._loop: _Loop | None = None
        self._folder = folder
        folder.acquire()

    def run(self, inputs: Mapping[str, Data], call: Call) -> Mapping[str, Any]:
        if module_device.get(None) is not self._device:
            module_device.set(self._device)
        with self._folder:
            result = self._function(**inputs, **self._keywords)
            if type(result) is CoroutineType:
                result = self._finish(result)
        names = self._names
        if type(result) is ndarray and len(names) == 1:
            return {names[0]: result}
        if not names:
            return {}
        if isinstance(result, Mapping):
            return self._from_mapping(result, call, "a dict")
        if isinstance(result, tuple) and (fields := self._named_fields(result)):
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
            raise self._error(f"None instead of its output {names[0]!r}; is `return` missing?")
        return {names[0]: result}

    def set_params(self, params: Mapping[str, Array]) -> None:
        method = getattr(self._function, "set_params", None)
        if method is None:
            raise InputError(f"module {self._name!r} has no set_params method")
        module_device.set(self._device)
        # Its exceptions pass as they are: an InputError would promise that nothing has changed.
        with self._folder:
            self._finish(method(dict(params)))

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

    def _finish(self, result: Any) -> Any:
        if type(result) is not CoroutineType:
            return result
        self._loop = self._loop or _Loop()
        return self._loop.run(result)

    def _from_mapping(self, result: Mapping[Any, Any], call: Call, what: str) -> dict[str, Any]:
        outputs = {name: result.get(name) for name in self._names}
        for name in call.outputs:
            if name not in result and not self._outputs[name].optional:
                keys = [str(key) for key in result]
                text = f"{what} without its output {name!r}; it has: {', '.join(keys) or 'nothing'}"
                guess = closest(name, [key for key in keys if key not in outputs])
                if self._outputs[name].dtype == JSON and not guess:
                    text += f"; a dict is read by output name, so return {{{name!r}: VALUE}}"
                raise self._error(f"{text}; is {guess!r} misspelt?" if guess else text)
        return outputs

    def _named_fields(self, result: tuple[Any, ...]) -> dict[str, Any] | None:
        """A named tuple by its fields, unless they say nothing against taking it by position."""
        # Those made in C, such as torch's, have only `__match_args__`.
        fields = getattr(result, "_fields", None) or getattr(result, "__match_args__", ())
        places = [(at, field) for at, field in enumerate(fields) if field in self._outputs]
        is_in_order = len(result) == len(self._names) > len(places) and all(
            self._names[at] == field for at, field in places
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
        return ModuleError(f"module {self._name!r} returned {returned}", module=self._name)


class _Loop:
    """An event loop for one async module, on a thread: the caller's may be running a loop already.

    It lasts as long as the module, so that connections opened in one call work in the next.
    """

    def __init__(self) -> None:
        import asyncio  # Slow to import, and most workers never need it.

        self._loop = asyncio.new_event_loop()
        self._submit = asyncio.run_coroutine_threadsafe
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        async def guarded() -> tuple[Any, BaseException | None]:
            try:
                return await coroutine, None
            except BaseException as error:  # SystemExit would end the loop, and hang the caller.
                return None, error

        result, error = self._submit(guarded(), self._loop).result()
        if error is not None:
            raise error
        return result

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
