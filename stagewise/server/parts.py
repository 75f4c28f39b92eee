"""The limit on a message's tensors and strings, each of which takes memory even if empty."""

from ..scheduler.errors import InputError, TooLargeError
from ..scheduler.values import ELEMENT_BYTES, MAX_ITEMS

# What a string of a tensor counts as, beyond its bytes, and how many a message may have.
STRING_BYTES = 32
MAX_STRINGS = 10 * MAX_ITEMS


def check_parts(tensors: int, strings: int, max_bytes: int) -> None:
    if tensors > MAX_ITEMS + 1024 or strings > MAX_STRINGS:
        raise InputError(
            f"a message may hold at most {MAX_ITEMS:,} tensors and {MAX_STRINGS:,} strings"
        )
    if tensors * ELEMENT_BYTES + strings * STRING_BYTES > max_bytes:
        raise TooLargeError(
            f"the request has too many elements for limits.max_memory_mb of "
            f"{max_bytes / (1 << 20):g}: a tensor counts as {ELEMENT_BYTES} bytes beside its "
            f"data, and a string as {STRING_BYTES}"
        )
