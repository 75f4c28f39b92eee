"""The public surface of the installed Stagewise, as facts about each named thing.

A later version keeps the surface if every fact still holds and no old thing has a new fact that
starts with "requires". `python -m support.surface`, in tests/, prints the record.
"""

import argparse
import ast
import inspect
import json
import os
import re
import tempfile
from collections import defaultdict
from dataclasses import is_dataclass
from importlib import import_module
from importlib.resources import files
from pathlib import Path
from unittest import mock

import msgspec
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

from stagewise.cli import _build_parser
from stagewise.executor.backends.remote.settings import Settings as RemoteSettings

from .monitoring import get, write_chain
from .servers import Server

REQUIRES = "requires"
# Public beyond `__all__`. Imported pipeline files name the second group.
UNLISTED = {
    "stagewise": (),
    "stagewise.backends": (),
    "stagewise.client": (),
    "stagewise.importers.triton.steps": ("PythonModel", "convert"),
}
# Users get these from the library, and do not build them.
HANDED_OUT = {"stagewise.client.RemotePipeline"}
SPECIAL_METHODS = ("__call__", "__enter__", "__exit__", "__aenter__", "__aexit__", "__iter__")
PROTOS = ("pipeline_executor_pb2", "open_inference_pb2")
ROUTES = ("/", "/healthz", "/readyz", "/metrics", "/status.json")
VARIABLE = re.compile(r"STAGEWISE_[A-Z_]*[A-Z]")


def read_surface():
    surface = defaultdict(set)
    for read in (python_facts, command_facts, variable_facts, proto_facts, http_facts, file_facts):
        for thing, fact in read():
            surface[thing].add(fact)
    return {thing: sorted(facts) for thing, facts in sorted(surface.items())}


def breaks(released, now):
    found = []
    for thing, facts in released.items():
        if thing not in now:
            found.append(f"{thing} is gone")
            continue
        for fact in sorted(set(facts) ^ set(now[thing])):
            if fact in facts and not fact.startswith(REQUIRES):
                found.append(f"{thing} no longer {fact}")
            elif fact not in facts and fact.startswith(REQUIRES):
                found.append(f"{thing} now {fact}")
    return found


def python_facts():
    for module_name, unlisted in UNLISTED.items():
        module = import_module(module_name)
        for name in unlisted or module.__all__:
            yield from object_facts(f"{module_name}.{name}", getattr(module, name))


def object_facts(path, value):
    if inspect.isclass(value):
        yield from _class_facts(path, value)
    else:
        yield path, "is a coroutine" if inspect.iscoroutinefunction(value) else "is a function"
        yield from _parameter_facts(path, inspect.signature(value).parameters.values())


def _class_facts(path, cls):
    yield path, "is a class"
    if issubclass(cls, BaseException):
        yield from ((path, f"is caught as {base.__name__}") for base in cls.__mro__[1:-1])
    for name in getattr(cls, "__abstractmethods__", ()):
        yield path, f"{REQUIRES} a subclass to define {name}"
    is_record = is_dataclass(cls) or issubclass(cls, msgspec.Struct)
    if path not in HANDED_OUT and (is_record or inspect.isfunction(cls.__init__)):
        parameters = inspect.signature(cls).parameters
        yield from _parameter_facts(path, parameters.values())
        yield from ((path, f"has {name}") for name in parameters if is_record)
    own = [base for base in cls.__mro__ if base.__module__ not in ("builtins", "abc", "msgspec")]
    for name in {name for base in own for name in vars(base)}:
        if name.startswith("_") and name not in SPECIAL_METHODS:
            continue
        yield path, f"has {name}"
        member = getattr(cls, name)
        if inspect.isfunction(member) and (name == "__call__" or not name.startswith("_")):
            yield from object_facts(f"{path}.{name}", member)
        elif isinstance(member, bool | int | float | str):
            yield path, f"sets {name} to {member!r}"


def _parameter_facts(path, parameters):
    for position, each in enumerate(p for p in parameters if p.name != "self"):
        if each.name.startswith("_"):
            continue
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield path, f"takes {each.kind.description} arguments"
            continue
        if each.kind is not each.KEYWORD_ONLY:
            yield path, f"takes {each.name} at position {position}"
        if each.kind is not each.POSITIONAL_ONLY:
            yield path, f"takes {each.name} by name"
        if each.default is each.empty:
            yield path, f"{REQUIRES} {each.name}"
        else:
            yield path, f"defaults {each.name} to {each.default!r}"


def command_facts(parser=None, command="command stagewise"):
    parser = parser or _build_parser()
    defaults = argparse.Namespace(**{each.dest: each.default for each in parser._actions})
    if variables := parser.get_default("variables"):
        with mock.patch.dict(os.environ, clear=True):
            variables.fill(defaults)
    for position, action in enumerate(parser._get_positional_actions()):
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from command_facts(inner, f"{command} {name}")
        else:
            yield from _flag_facts(command, f"argument {position}", action, defaults)
    for action in parser._get_optional_actions():
        for flag in action.option_strings:
            yield from _flag_facts(command, flag, action, defaults)


def _flag_facts(command, flag, action, defaults):
    counts = {None: [1], "?": [0, 1], "*": [0, 1, "several"], "+": [1, "several"]}
    for count in counts.get(action.nargs, [action.nargs]):
        yield command, f"takes {flag} with {count} values"
    if isinstance(action, argparse._AppendAction):
        yield command, f"takes {flag} repeatedly"
    for choice in action.choices or ():
        yield command, f"takes {flag} {choice}"
    for variable in VARIABLE.findall(action.help or ""):
        yield command, f"reads {flag} from {variable}"
    if action.required and action.nargs != "*":
        yield command, f"{REQUIRES} {flag}"
    elif (default := getattr(defaults, action.dest)) is not argparse.SUPPRESS:
        yield command, f"defaults {flag} to {default!r}"


def variable_facts():
    """Those that stand for no flag, and are spelled out in the source."""
    for package in ("stagewise", "stagewise.executor"):
        for file in Path(import_module(package).__file__).parent.rglob("*.py"):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.Constant) and VARIABLE.fullmatch(str(node.value)):
                    yield "environment", f"has {node.value}"


def proto_facts():
    for name in PROTOS:
        descriptor = import_module(f"stagewise.proto.{name}").DESCRIPTOR
        yield from proto_file_facts(FileDescriptorProto.FromString(descriptor.serialized_pb))


def proto_file_facts(file):
    scope = f"proto {file.package}"
    for service in file.service:
        for rpc in service.method:
            takes = "stream " * rpc.client_streaming + rpc.input_type
            gives = "stream " * rpc.server_streaming + rpc.output_type
            yield f"{scope}.{service.name}", f"has {rpc.name}({takes}) returns ({gives})"
    yield from _type_facts(scope, file.message_type, file.enum_type)


def _type_facts(scope, messages, enums):
    for enum in enums:
        yield from ((f"{scope}.{enum.name}", f"has {v.name} = {v.number}") for v in enum.value)
    for message in messages:
        path = f"{scope}.{message.name}"
        yield path, "is a message"
        for field in message.field:
            kind = field.type_name or FieldDescriptorProto.Type.Name(field.type)
            label = "repeated " * (field.label == field.LABEL_REPEATED)
            if field.HasField("oneof_index"):
                label = f"in oneof {message.oneof_decl[field.oneof_index].name}, "
            yield path, f"has {label}{kind} {field.name} = {field.number}"
        yield from _type_facts(path, message.nested_type, message.enum_type)


def http_facts():
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(write_chain(Path(folder)), "--mode", "serial", "--http-port", 0) as server,
    ):
        for route in ROUTES:
            for method in ("GET", "HEAD"):
                reply = get(server, route, method=method)
                kind = reply.headers.get_content_type()
                yield f"http {route}", f"answers {method} with {reply.status} {kind}"


def file_facts():
    text = (files("stagewise.executor.config") / "pipeline.schema.json").read_text()
    schema = json.loads(text)
    yield from schema_facts("file", schema, schema["$defs"])
    remote = msgspec.json.schema(RemoteSettings)
    yield from schema_facts("file.modules.*.remote", remote, remote["$defs"])


def schema_facts(path, schema, definitions):
    if "$ref" in schema:
        yield from schema_facts(path, definitions[schema["$ref"].split("/")[-1]], definitions)
    if "properties" in schema:
        yield path, "has keys"
    for choice in schema.get("anyOf", ()):
        yield from schema_facts(path, choice, definitions)
    types = schema.get("type", [])
    for taken in [types] if isinstance(types, str) else types:
        yield path, f"takes {taken}"
    yield from ((path, f"takes {value!r}") for value in schema.get("enum", ()))
    yield from ((path, f"{REQUIRES} {key}") for key in schema.get("required", ()))
    if "default" in schema:
        yield path, f"defaults to {schema['default']!r}"
    inner = {"*": schema.get("additionalProperties"), "[]": schema.get("items")}
    for key, value in (inner | schema.get("properties", {})).items():
        if isinstance(value, dict):
            yield from schema_facts(f"{path}.{key}", value, definitions)


if __name__ == "__main__":
    print(json.dumps(read_surface(), indent=1))
