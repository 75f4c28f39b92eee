"""Puts a module's exception into words."""

import re
import traceback
from pathlib import Path

from ...scheduler.errors import CodedError, ModuleError, RejectedError, StagewiseError
from ...scheduler.machine.messages import Failure

_MOST_CHARACTERS = 16_000
_PART_OF_A_WORD = re.compile(r"\A\S{1,4000}")
_OWN_CODE = str(Path(__file__).parents[1])


def describe_failure(module: str, error: BaseException, doing: str = "") -> Failure:
    """`doing` is what the module was about, if that was not a call: " while it loaded"."""
    if isinstance(error, RejectedError) and not doing:
        text = f"module {module!r} rejected its input: {error}"
        return Failure(module, _bounded(text), RejectedError.__name__)
    if isinstance(error, CodedError) and not doing:
        return Failure(module, _bounded(f"module {module!r} failed: {error}"), error.status)
    if isinstance(error, ModuleError) and error.module and not _frames_outside(error):
        return Failure(error.module, _bounded(str(error)))
    if isinstance(error, StagewiseError) and not _frames_outside(error):
        text = f"module {module!r} failed{doing}: {error}"
    else:
        summary = "".join(traceback.format_exception_only(error)).strip()
        text = f"module {module!r} raised{doing}: {summary}"
        if _frames_outside(error):
            detail = traceback.TracebackException.from_exception(error)
            detail.stack[:] = [f for f in detail.stack if not f.filename.startswith(_OWN_CODE)]
            text += "\n" + "".join(detail.format()).rstrip()
    return Failure(module, _bounded(text))


def describe_exit(error: BaseException) -> tuple[int, str]:
    """The exit status of a replica that this ends, and the reason that the status cannot give."""
    if not isinstance(error, SystemExit):
        return 1, _bounded("".join(traceback.format_exception(error)).rstrip())
    if isinstance(error.code, int | None):
        return 1 if error.code is None else error.code, ""
    return 1, _bounded(str(error.code))


def _frames_outside(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(not frame.f_code.co_filename.startswith(_OWN_CODE) for frame, _ in frames)


def _bounded(text: str) -> str:
    text = text.encode(errors="backslashreplace").decode()
    if len(text) <= _MOST_CHARACTERS:
        return text
    half = _MOST_CHARACTERS // 2
    # Between words, since half of a secret would not be recognised and hidden.
    head = _PART_OF_A_WORD.sub("", text[:half][::-1])[::-1]
    tail = _PART_OF_A_WORD.sub("", text[-half:])
    return f"{head}\n[{len(text) - len(head) - len(tail)} characters left out]\n{tail}"
