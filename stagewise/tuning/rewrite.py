"""Copies a pipeline file to another folder, with other workers and the same meaning."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from ..executor.backends.onnx.session_keys import LIBRARIES
from ..executor.backends.remote.settings import FILE_KEYS
from ..executor.config import document
from ..executor.config.scalars import BadValue, Variables, is_null, is_one_variable, resolve
from ..executor.config.schema import EXTRA_KINDS
from ..executor.config.writer import Verbatim, format_pipeline
from ..scheduler.errors import ConfigError, InputError
from ..scheduler.linking.report import Findings
from .engines import Choice, Choices
from .placements import Placement


class _Null(yaml.ScalarNode):
    """Nothing, or in a list of names the name `null`."""

    def __bool__(self) -> bool:
        return False


class PipelineFile:
    """A pipeline file that can be written again with another placement."""

    def __init__(self, path: Path, name: str, folder: Path) -> None:
        """Paths are made to start from `folder`."""
        findings = Findings()
        parsed = document.read_document(str(path), str(path), findings)
        if parsed is None:
            raise ConfigError(str(findings))
        self._source = path.absolute().parent.resolve()
        self._way_back = os.path.relpath(self._source, folder.resolve())
        # By default the name comes from the file's own, which changes.
        self._entries: dict[str, Any] = {"name": name}
        self._entries |= {
            k: v for k, v in _as_written(parsed[0]).items() if not isinstance(v, _Null)
        }
        if self._way_back != os.curdir:
            self._move_paths()

    def format(
        self, placement: Placement, header: Iterable[str] = (), choices: Choices | None = None
    ) -> str:
        """Variables stay unexpanded. Anchors are written out, and comments are lost."""
        entries = dict(self._entries)
        modules = {name: dict(module) for name, module in entries.get("modules", {}).items()}
        for name, choice in (choices or {}).items():
            kept = {key: v for key, v in modules[name].items() if key not in Choice._fields}
            modules[name] = kept if choice == Choice() else kept | choice._asdict()
        workers = dict(entries.get("workers", {}))
        before = {_text_of(module.get("worker")) for module in modules.values()}
        for group in placement:
            for name in group.modules:
                modules[name]["worker"] = group.name
        for unused in before - {_text_of(module.get("worker")) for module in modules.values()}:
            workers.pop(unused, None)
        workers |= {g.name: {"replicas": g.replicas, "threads": g.threads} for g in placement}
        entries |= {"modules": modules, "workers": workers}
        if "mode" in entries:
            entries["mode"] = "parallel"
        if not workers:
            del entries["workers"]
        return format_pipeline(entries, header=header)

    def _move_paths(self) -> None:
        for module in self._entries.get("modules", {}).values():
            for kind in ("onnx", "pipeline", *EXTRA_KINDS):
                if module.get(kind) and not isinstance(module[kind], dict | list):
                    module[kind] = self._moved(module[kind])
            session = module.get("onnx") and (module.get("options") or {}).get("session")
            if session and (paths := session.get(LIBRARIES)):
                paths = paths if isinstance(paths, list) else [paths]
                session[LIBRARIES] = [self._moved(path) for path in paths]
            if module.get("python"):
                module["python"] = self._moved_python(module["python"])
            if isinstance(remote := module.get("remote"), dict):
                remote |= {key: self._moved(remote[key]) for key in FILE_KEYS if remote.get(key)}
            if files := module.get("files"):
                module["files"] = {name: self._moved(path) for name, path in files.items()}
        if isinstance(inputs := self._entries.get("inputs"), dict):
            for entry in filter(None, inputs.values()):
                self._move_files(entry.get("default"))
        for sample in self._entries.get("warmup", ()):
            self._move_files(list((sample or {}).values()))

    def _move_files(self, literal: object) -> None:
        if isinstance(literal, dict):
            literal["file"] = self._moved(literal["file"])
        elif isinstance(literal, list):
            for item in literal:
                self._move_files(item)

    def _moved(self, path: object) -> object:
        text = _text_of(path)
        expanded = Variables().expand(text)
        if "://" in expanded or os.path.isabs(os.path.expanduser(expanded)):
            return path
        way_back = self._way_back
        # The relative path has no links in it, so `..` can be removed by text.
        while text.startswith(("../", "./")):
            step, _, text = text.partition("/")
            way_back = os.path.normpath(os.path.join(way_back, step))
        return Verbatim(f"{way_back.replace('$', '$$')}/{text}")

    def _moved_python(self, target: object) -> object:
        source, _, name = Variables().expand(_text_of(target)).rpartition(":")
        if source.endswith(".py"):
            return self._moved(target)
        # A module's name is first looked for beside the pipeline file.
        if (self._source / source.partition(".")[0]).is_dir():
            raise InputError(
                f"the package of {source}:{name} lies beside the pipeline file, and is not found "
                f"from another folder; write the output to {self._source}"
            )
        is_beside = (self._source / f"{source}.py").is_file()
        return self._moved(f"{source}.py:{name}") if is_beside else target


def _as_written(node: document.Node) -> Any:
    if isinstance(node, document.Mapping):
        return {key: _as_written(value) for key, value in node.entries.items()}
    if isinstance(node, document.Sequence):
        return [_as_written(item) for item in node.items]
    if node.always_text and is_one_variable(node.text):
        return yaml.ScalarNode("!", node.text, style='"')
    if node.plain and is_null(node.text):
        return _Null(_tag_of(node.text or "null"), node.text or "null")
    if node.plain and _is_typed(node.text):
        # 010 is a number or a name, depending on its key, so it is written as it was.
        return yaml.ScalarNode(_tag_of(node.text), node.text)
    return Verbatim(node.text)


def _is_typed(text: str) -> bool:
    try:
        return not isinstance(resolve(text), str)
    except BadValue:
        return False


def _tag_of(text: str) -> str:
    """The tag under which the text is written with no quotes."""
    resolver: Any = yaml.resolver.Resolver()
    return str(resolver.resolve(yaml.ScalarNode, text, (True, False)))


def _text_of(value: object) -> str:
    return str(value.value if isinstance(value, yaml.ScalarNode) else value)
