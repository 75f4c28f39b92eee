"""Keeps standard output for results, while modules that may print are running."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO


@contextmanager
def keep_stdout() -> Iterator[BinaryIO]:
    """Gives the real standard output, and sends whatever else is printed to standard error."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with open(original, "wb", closefd=False) as stdout:
            yield stdout
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)
