"""One pipeline file, read as far as it can be without looking at any other file."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from typing import Any

from ...scheduler.linking.report import Findings, KeyPath, Report
from . import schema
from .decode import Decoder
from .document import Node, find, locate, read_document
from .scalars import Variables


@dataclass
class SourceFile:
    """A pipeline file, parsed and decoded."""

    # Absolute.
    path: str
    # What messages call the file.
    shown: str
    root: Node
    value_count: int
    entry: schema.Pipeline
    report: Report
    decoder: Decoder

    @property
    def folder(self) -> str:
        return os.path.dirname(self.path)

    @property
    def name(self) -> str:
        path = PurePath(self.path)
        default = (path.stem == "pipeline" and path.parent.name) or path.stem
        return self.entry.name or default

    def node(self, key_path: KeyPath) -> Node | None:
        node, _, found = find(self.root, key_path)
        return node if found else None

    def untyped(self, key_path: KeyPath, *, as_text: bool = False) -> Any:
        """The plain data at `key_path`, for values whose type the schema cannot know."""
        node = self.node(key_path)
        return node and self.decoder.untyped(node, key_path, as_text=as_text)


def read_source_file(
    path: str, shown: str, findings: Findings, variables: Variables, kinds: Collection[str]
) -> SourceFile | None:
    """None if the file is not YAML. Its mistakes go to `findings`."""
    document = read_document(path, shown, findings)
    if document is None:
        return None
    root, value_count = document
    report = Report(findings, partial(locate, root), variables.redact)
    decoder = Decoder(report, variables, kinds)
    entry = decoder.pipeline(root)
    return SourceFile(os.path.abspath(path), shown, root, value_count, entry, report, decoder)
