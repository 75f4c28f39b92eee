"""The folder that a command writes into. A failure leaves it as it was."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .scheduler.errors import InputError

PIPELINE_FILE = "pipeline.yaml"


@contextmanager
def staged(folder: Path, *, force: bool, sources: Iterable[Path] = ()) -> Iterator[Path]:
    """An empty folder, whose files move to `folder` if the block succeeds.

    A file that exists is replaced only with `force`, and never if it is one of `sources`.
    """
    kept = {source.resolve() for source in sources}
    # Known in advance, so that nobody waits for a result that cannot be written.
    _check_free([folder / PIPELINE_FILE], force, kept)
    created = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    stage = None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # On the same file system, where moving gigabytes costs nothing.
        stage = Path(tempfile.mkdtemp(prefix=".unfinished-", dir=folder))
        yield stage
        names = [path.relative_to(stage) for path in stage.rglob("*") if path.is_file()]
        _check_free([folder / name for name in sorted(names)], force, kept)
        for name in sorted(names, key=lambda name: name == Path(PIPELINE_FILE)):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (stage / name).replace(folder / name)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror or error}") from None
    finally:
        if stage:
            shutil.rmtree(stage, ignore_errors=True)
        for path in created:
            with suppress(OSError):
                path.rmdir()


def _check_free(paths: list[Path], force: bool, kept: set[Path]) -> None:
    taken = [path for path in paths if os.path.lexists(path)]
    for path in taken:
        if path.resolve() in kept or path.is_dir():
            what = "a folder" if path.is_dir() else "being read"
            raise InputError(f"{path} is {what} and cannot be replaced; choose another folder")
    if taken and not force:
        raise InputError(
            f"this would overwrite {', '.join(map(str, taken))}; "
            "choose another folder, or pass --force"
        )


def path_from(folder: Path, target: Path) -> str:
    """How a pipeline file in `folder` names `target`."""
    # The last step stays unresolved: a model's external data lies beside its link.
    return os.path.relpath(target.parent.resolve() / target.name, folder.resolve())
