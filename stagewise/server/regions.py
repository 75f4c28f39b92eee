"""Clients' shared memory, as Triton's system shared memory extension registers it.

A region is read and written by descriptor. Through a mapping, a client that shrank it would kill
the server with SIGBUS. It is opened anew for each use, so the server holds none of its memory.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ..executor.tensors.raw import Piece
from ..scheduler.errors import InputError, NotFoundError, OverloadedError

MAX_REGIONS = 1024
_LONGEST_NAME = 255
# Where Linux keeps what `shm_open` makes.
_FOLDER = "/dev/shm"


class Region(NamedTuple):
    """A registered part of a shared memory object."""

    name: str
    key: str
    offset: int
    size: int
    # Tells the object from a later one with the same key.
    inode: int


class Span(NamedTuple):
    """The part of a region that holds one tensor."""

    region: Region
    offset: int
    size: int


class Regions:
    """A server's regions by name. The event loop changes them, and any thread may use them."""

    def __init__(self, allowed: bool) -> None:
        self.allowed = allowed
        self._regions: dict[str, Region] = {}

    def register(self, name: str, key: str, offset: int, size: int) -> None:
        self._check_allowed()
        if not 0 < len(name) <= _LONGEST_NAME:
            raise InputError(f"a region's name must have 1 to {_LONGEST_NAME} characters")
        if name in self._regions:
            raise InputError(f"shared memory region {name!r} is already registered")
        if len(self._regions) >= MAX_REGIONS:
            raise OverloadedError(f"the server has {MAX_REGIONS} shared memory regions, its limit")
        file = key.removeprefix("/")
        if not 0 < len(file) <= _LONGEST_NAME or "/" in file or not file.isprintable():
            raise InputError(f"a region's key must be a name such as '/input', not {key[:200]!r}")
        region = Region(name, key, offset, size, 0)
        with _open(region, os.O_RDONLY) as (_, found):
            self._regions[name] = region._replace(inode=found.st_ino)

    def unregister(self, name: str) -> None:
        """All of them, if there is no name. As in Triton, an unknown one is no error."""
        if name:
            self._regions.pop(name, None)
        else:
            self._regions.clear()

    def named(self, name: str) -> list[Region]:
        """All of them, if there is no name."""
        if name and name not in self._regions:
            raise NotFoundError(f"there is no shared memory region {name[:200]!r}")
        return [self._regions[name]] if name else list(self._regions.values())

    def span(self, name: object, offset: object, size: object) -> Span:
        """Checks the parameters of a tensor."""
        self._check_allowed()
        if not isinstance(name, str) or (region := self._regions.get(name)) is None:
            raise InputError(f"there is no shared memory region {name!r:.200}")
        if type(offset) is not int or type(size) is not int or min(offset, size) < 0:
            raise InputError(
                "'shared_memory_byte_size' must be given, and it and 'shared_memory_offset' "
                "must be whole numbers, at least 0"
            )
        if offset + size > region.size:
            raise InputError(
                f"{size} bytes at offset {offset} go beyond shared memory region {name!r}, "
                f"which has {region.size}"
            )
        return Span(region, offset, size)

    def read(self, span: Span, data: memoryview) -> None:
        """Fills `data` with a copy, which the client cannot change once it has been checked."""
        start, done = span.region.offset + span.offset, 0
        with self._use(span.region, os.O_RDONLY) as descriptor:
            while done < span.size:
                if not (count := os.preadv(descriptor, [data[done:]], start + done)):
                    raise InputError(f"shared memory region {span.region.name!r} has shrunk")
                done += count

    def write(self, span: Span, data: Piece) -> None:
        """`data` must fit the span."""
        view, done = memoryview(data), 0
        start = span.region.offset + span.offset
        with self._use(span.region, os.O_WRONLY) as descriptor:
            while done < len(view):
                done += os.pwrite(descriptor, view[done:], start + done)

    @contextmanager
    def _use(self, region: Region, mode: int) -> Iterator[int]:
        if self._regions.get(region.name) != region:
            raise InputError(f"shared memory region {region.name!r} has been unregistered")
        with _open(region, mode) as (descriptor, found):
            if found.st_ino != region.inode:
                raise InputError(
                    f"shared memory region {region.name!r} has been removed and made anew; "
                    "register it again"
                )
            yield descriptor

    def _check_allowed(self) -> None:
        if not self.allowed:
            raise InputError(
                "this server uses a client's shared memory only if started with "
                "--allow-shared-memory"
            )


@contextmanager
def _open(region: Region, mode: int) -> Iterator[tuple[int, os.stat_result]]:
    label = f"shared memory region {region.name!r} (key {region.key!r})"
    path = f"{_FOLDER}/{region.key.removeprefix('/')}"
    try:
        # Anyone may put a link or a pipe in that folder.
        descriptor = os.open(path, mode | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            found = os.fstat(descriptor)
            if not stat.S_ISREG(found.st_mode):
                raise InputError(f"{label} is not a shared memory object")
            if found.st_size < (end := region.offset + region.size):
                raise InputError(f"{label} ends at byte {end}, but its object has {found.st_size}")
            yield descriptor, found
        finally:
            os.close(descriptor)
    except OSError as error:
        raise InputError(f"cannot use {label}: {error.strerror}") from None
