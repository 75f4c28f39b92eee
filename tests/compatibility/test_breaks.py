"""The check of the public surface passes additions, and fails everything else."""

import argparse
from collections import defaultdict

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from support import surface

import stagewise
from stagewise.proto import pipeline_executor_pb2


def breaks(before, after):
    records = defaultdict(set), defaultdict(set)
    for record, facts in zip(records, (before, after), strict=True):
        for thing, fact in facts:
            record[thing].add(fact)
    return "; ".join(surface.breaks(*records))


@pytest.mark.parametrize(
    ("new", "complaint"),
    [
        (lambda a, b=1, c=2, *, d=3: 0, ""),
        (lambda a=0, b=1: 0, ""),
        (lambda a: 0, "f no longer takes b by name"),
        (lambda a, c=1: 0, "f no longer takes b by name"),
        (lambda a, b=2: 0, "f no longer defaults b to 1"),
        (lambda a, c=2, b=1: 0, "f no longer takes b at position 1"),
        (lambda a, *, b=1: 0, "f no longer takes b at position 1"),
        (lambda a, b=1, *, c: 0, "f now requires c"),
    ],
)
def test_a_function(new, complaint):
    found = breaks(surface.object_facts("f", lambda a, b=1: 0), surface.object_facts("f", new))
    assert complaint in found and bool(found) == bool(complaint)


def test_a_class(monkeypatch):
    before = list(surface.python_facts())
    monkeypatch.setattr(stagewise.Pipeline, "added", lambda self: 0, raising=False)
    assert not breaks(before, surface.python_facts())
    monkeypatch.delattr(stagewise.Pipeline, "cancel")
    monkeypatch.setattr(stagewise, "WaitTimeout", stagewise.StagewiseError)
    monkeypatch.setattr(stagewise.backends.Backend, "concurrency", 2)
    found = breaks(before, surface.python_facts())
    assert "Pipeline.cancel is gone" in found
    assert "WaitTimeout no longer is caught as TimeoutError" in found
    assert "Backend no longer sets concurrency to 1" in found


def test_a_command():
    def command(**flags):
        parser = argparse.ArgumentParser()
        for name, settings in flags.items():
            parser.add_argument(f"--{name}", **settings)
        return list(surface.command_facts(parser, "c"))

    a = {"default": "x", "choices": "xy", "help": "[STAGEWISE_A]"}
    assert not breaks(command(a=a), command(a=a | {"choices": "xyz"}, b={}))
    assert "no longer takes --a y" in breaks(command(a=a), command(a=a | {"choices": "x"}))
    assert "no longer defaults --a" in breaks(command(a=a), command(a=a | {"default": "y"}))
    assert "from STAGEWISE_A" in breaks(command(a=a), command(a=a | {"help": ""}))
    assert "now requires --b" in breaks(command(a=a), command(a=a, b={"required": True}))


def test_a_proto():
    file = FileDescriptorProto.FromString(pipeline_executor_pb2.DESCRIPTOR.serialized_pb)
    before = list(surface.proto_file_facts(file))
    message = next(message for message in file.message_type if message.field)
    message.field.add(name="added", number=999)
    assert not breaks(before, surface.proto_file_facts(file))
    field, rpc = message.field[0], file.service[0].method[0]
    was = f"{field.name} = {field.number}"
    field.number = 998
    rpc.server_streaming = not rpc.server_streaming
    found = breaks(before, surface.proto_file_facts(file))
    assert was in found and f"no longer has {rpc.name}(" in found


def test_a_key_of_the_pipeline_file():
    def file(required=(), **keys):
        return list(surface.schema_facts("file", {"properties": keys, "required": required}, {}))

    a = {"type": "integer", "default": 1}
    assert not breaks(file(a=a), file(a=a, b=a))
    assert breaks(file(a=a), file(b=a)) == "file.a is gone"
    assert breaks(file(a=a), file(["a"], a=a)) == "file now requires a"
    assert breaks(file(a=a), file(a=a | {"default": 2})) == "file.a no longer defaults to 1"
