import pytest

from stagewise.executor.system.framing import BadFrame, FrameReader, frame


@pytest.mark.parametrize("garbage", [b"a line of text\n", frame("no number")])
@pytest.mark.parametrize("valid", [[], [1], [1, 2]])
def test_messages_that_arrive_with_garbage_are_not_lost(valid, garbage):
    with pytest.raises(BadFrame) as raised:
        FrameReader(int).feed(b"".join(map(frame, valid)) + garbage)
    assert raised.value.before == valid
