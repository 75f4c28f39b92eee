"""The schemaless reader, against protobuf's own with Triton's schema."""

import pytest
from google.protobuf import text_format
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.grpc.model_config_pb2 import ModelConfig

from stagewise.importers.triton.pbtxt import Message, parse
from stagewise.scheduler.errors import ConfigError

seeded = settings(max_examples=100, derandomize=True, deadline=None, database=None)


@seeded
@given(st.text(), st.lists(st.integers(-1, 2**62)), st.lists(st.booleans(), min_size=4, max_size=4))
def test_reads_what_protobuf_writes(name, dims, flags):
    config = ModelConfig(name=name, input=[{"dims": dims, "optional": True}])
    styles = ("as_utf8", "as_one_line", "use_short_repeated_primitives", "pointy_brackets")
    message = parse(
        text_format.MessageToString(config, **dict(zip(styles, flags, strict=True))), ""
    )
    (port,) = message.all("input", Message)
    assert (message.get("name", ""), port.all("dims", int)) == (name, dims)
    assert port.get("optional", False) is True
    assert list(message.unread()) == []


@pytest.mark.parametrize(
    "text",
    [
        "name: 'a' \"#b\" # comment\nmax_batch_size: 0x10",
        r'name: "\u00e9 é \303\251 \x41\n\\u0041"; max_batch_size: 010,',
    ],
)
def test_agrees_with_protobuf_on_what_people_write(text):
    theirs, ours = text_format.Parse(text, ModelConfig()), parse(text, "")
    assert ours.get("name", "") == theirs.name
    assert ours.get("max_batch_size", 0) == theirs.max_batch_size


@seeded
@given(st.lists(st.sampled_from([*"{}[]<>:,;'\"\\#\n é", "a", "09", "-1.5", '"\\x"', '"\\777"'])))
def test_any_text_parses_or_is_refused_with_its_line(pieces):
    try:
        assert isinstance(parse("".join(pieces), "f"), Message)
    except ConfigError as error:
        assert 1 <= int(str(error).split(":")[1]) <= pieces.count("\n") + 1


def test_endless_nesting_is_refused():
    with pytest.raises(ConfigError, match="nested"):
        parse("a {" * 5000, "f")
