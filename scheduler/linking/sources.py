"""Resolves the sources that a file names to the values they stand for."""

from collections.abc import Mapping
from typing import NamedTuple

from ..graph import INPUTS, Binding, source_of, split_source
from ..signature import TensorType
from .draft import Draft
from .report import KeyPath, did_you_mean, listing
from .tensor_types import UNKNOWN

_MAX_INDEX_DIGITS = 9


class Source(NamedTuple):
    # With the module's full path, and the output's name in place of an index.
    name: str
    type: TensorType
    key_path: KeyPath


class Sources:
    """The values that the bindings of one file can name."""

    def __init__(self, draft: Draft, inputs: Mapping[str, TensorType]) -> None:
        self._draft = draft
        self._report = draft.report
        # By local name. None where a reported mistake keeps the ports from being known.
        self._ports: dict[str, Mapping[str, TensorType] | None] = dict.fromkeys(draft.modules)
        self._ports[INPUTS] = None if draft.report.is_damaged((INPUTS,)) else inputs
        self._refused: dict[str, Mapping[str, str]] = {}
        self.read: set[str] = set()

    def provide(
        self, module: str, ports: Mapping[str, TensorType], refused: Mapping[str, str]
    ) -> None:
        if module != INPUTS:
            self._ports[module] = ports
            self._refused[module] = refused

    def resolve(self, binding: Binding, key_path: KeyPath, consumer: str) -> list[Source]:
        """The binding's sources. One that is wrong is reported, and has an unknown type."""
        sources = []
        for index, text in enumerate(binding):
            at = (*key_path, index)
            name, found = self._find(text, at, f"{consumer} is bound to {text!r}")
            sources.append(Source(name, found, at))
            self.read.add(name)
        return sources

    def _find(self, text: str, key_path: KeyPath, subject: str) -> tuple[str, TensorType]:
        owner, port = split_source(text)
        if self._report.is_damaged(key_path):
            return text, UNKNOWN
        if not port:
            self._report_no_port(owner, key_path, subject)
            return text, UNKNOWN
        if owner not in self._ports:
            self._report_no_module(text, key_path, subject)
            return text, UNKNOWN
        ports = self._ports[owner]
        if ports is None:
            return text, UNKNOWN
        if reason := self._refused.get(owner, {}).get(port):
            self._report.error(key_path, f"{subject}, which cannot be used", reason)
            return text, UNKNOWN
        if port not in ports and owner != INPUTS and _is_index(port, len(ports)):
            if refused := self._refused.get(owner):
                # The signature does not say where among the outputs those stood.
                message = (
                    f"{subject}, but indexes are unclear, since {listing(refused)} is left out"
                )
                self._report.error(
                    key_path, message, self._describe(owner), "use the output's name"
                )
                return text, UNKNOWN
            port = list(ports)[int(port)]
        if port not in ports:
            self._report.error(
                key_path,
                f"{subject}, which does not exist",
                self._describe(owner),
                did_you_mean(self._report.guess(port, ports), f"{owner}."),
            )
            return text, UNKNOWN
        path = owner if owner == INPUTS else self._draft.prefix + owner
        return source_of(path, port), ports[port]

    def _report_no_port(self, name: str, key_path: KeyPath, subject: str) -> None:
        guess = None
        if ports := self._ports.get(name):
            guess = source_of(name, next(iter(ports)))
        elif name in self._draft.inputs:
            guess = source_of(INPUTS, name)
        self._report.error(
            key_path,
            f"{subject}, which is not a source",
            "a source is inputs.NAME or MODULE.OUTPUT",
            did_you_mean(guess),
        )

    def _report_no_module(self, text: str, key_path: KeyPath, subject: str) -> None:
        owner, port = split_source(text)
        # A module whose own name was refused has been reported.
        refused_name = text.rpartition(".")[0] in self._draft.modules
        if refused_name or self._report.is_damaged(("modules",)):
            return
        guess = self._report.guess(owner, self._ports)
        self._report.error(
            key_path,
            f"{subject}, but there is no module {owner!r}",
            f"the modules are: {listing(self._draft.modules)}",
            did_you_mean(guess and source_of(guess, port)),
        )

    def _describe(self, owner: str) -> str:
        ports = list_ports(self._ports[owner] or {})
        return (
            f"the pipeline's inputs are: {ports}" if owner == INPUTS else f"{owner!r} has: {ports}"
        )


def list_ports(ports: Mapping[str, TensorType]) -> str:
    return listing(ports, lambda name: f"{name} ({ports[name]})")


def _is_index(text: str, count: int) -> bool:
    is_number = text.isascii() and text.isdigit() and len(text) <= _MAX_INDEX_DIGITS
    return is_number and int(text) < count
