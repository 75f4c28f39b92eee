"""The probe's process. Arguments: two descriptors, its socket and its lifeline."""

import os
import socket
import sys

from ..system.framing import READ_BYTES, FrameReader, frame
from ..system.lifeline import die_with_parent
from .messages import Answer, Fused, Measure, Question
from .probe import fuse_here
from .profiler import Profiler


def main() -> None:
    descriptor, lifeline = descriptors = list(map(int, sys.argv[1:]))
    for inherited in descriptors:
        os.set_inheritable(inherited, False)
    die_with_parent(lifeline)
    del sys.argv[1:]
    channel, own_pid = socket.socket(fileno=descriptor), os.getpid()

    def send(answer: Answer) -> None:
        if os.getpid() != own_pid:
            os._exit(0)  # A module forked, and only one of us may answer.
        channel.sendall(frame(answer))

    reader: FrameReader[Question] = FrameReader(Question)
    while data := channel.recv(READ_BYTES):
        for question in reader.feed(data):
            if isinstance(question, Measure):
                Profiler(question, send).run()
            else:
                send(Fused(fuse_here(question.modules, question.outputs, question.folder)))


try:
    main()
finally:
    # The planner says what went wrong, and the workers report a real fault in full.
    os._exit(0)
