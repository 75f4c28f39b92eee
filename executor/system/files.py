"""Finds the files that a pipeline names, on this machine or on the Hugging Face Hub."""

import glob
import os
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any
from urllib.parse import unquote

from ...scheduler.errors import ConfigError
from ...scheduler.signature import closest

HUB_PREFIX = "hf://"
# A revision ends at the first slash, unless it is a whole git reference such as refs/pr/1.
_HUB_FILE = re.compile(
    r"hf://(?P<repository>[^/]+/[^/@]+)(@(?P<revision>refs/[^/]+/[^/]+|[^/]*))?(?P<path>/.*|)"
)
_BAR_DELAY_S = 2


class MissingFile(ConfigError):
    """A file is missing. Suggesting another reads a folder, so that waits for `describe`."""

    def __init__(self, text: str, path: str) -> None:
        super().__init__(text, path)
        self._text, self._path = text, path

    def __str__(self) -> str:
        return self.describe(lambda name, folder: closest(name, names_in(folder)))

    def describe(self, guess: Callable[[str, str], str | None]) -> str:
        """`guess` gives the file in a folder that a name most likely meant."""
        text, path = self._text, self._path
        message = f"file {text!r} does not exist"
        if path != text:
            message += f" (looked for {os.path.normpath(path)})"
        if meant := guess(os.path.basename(path), os.path.dirname(path)):
            message += f"; did you mean {os.path.join(os.path.dirname(text), meant)!r}?"
        return message


def resolve_file(text: str, folder: str) -> str:
    """The absolute path of an existing file or folder. A relative `text` starts from `folder`.

    Links are kept as they are: in the Hub's cache, a file's siblings lie beside the link.
    """
    if not isinstance(text, str) or not text or "\0" in text:
        raise ConfigError(f"expected a path, not {text!r}")
    if text.startswith(HUB_PREFIX):
        return _download(text)
    if "://" in text:
        raise ConfigError(f"cannot fetch {text!r}: give a local path or hf://OWNER/REPO/PATH")
    path = os.path.join(os.path.abspath(folder), os.path.expanduser(text))
    try:
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        if os.path.islink(path):
            raise ConfigError(
                f"file {text!r} is a link to {os.readlink(path)}, which does not exist"
            ) from None
        raise MissingFile(text, path) from None
    except OSError as error:
        raise ConfigError(f"cannot read {text!r}: {error.strerror}") from None
    # Dropping `..` by text alone is wrong if the folder before it is a link.
    tidy = os.path.normpath(path)
    return tidy if os.path.exists(tidy) and os.path.samefile(tidy, path) else path


def changed_since_load(path: str) -> str:
    return f"{path} has changed since it was loaded; reload the pipeline"


def fetch_siblings(text: str, names: Iterable[str]) -> None:
    """Downloads files that lie beside the hf:// file `text`, such as a model's weights."""
    for name in names:
        _download(f"{text.rpartition('/')[0]}/{os.path.normpath(name)}")


def fetch_matching(text: str, names: Iterable[str]) -> str:
    """The local path of the hf:// folder `text`, with those of `names` that it has."""
    return _download(text, list(names))


def names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _download(text: str, only: list[str] | None = None) -> str:
    parts = _HUB_FILE.fullmatch(text)
    if not parts or ".." in parts["path"].split("/"):
        raise ConfigError(
            f"{text!r} must look like hf://OWNER/REPO/PATH or OWNER/REPO@REVISION/PATH"
        )
    revision = unquote(parts["revision"] or "") or None
    try:
        return _fetch(parts["repository"], revision, parts["path"].strip("/"), only)
    except ImportError:
        raise ConfigError(f"{text!r} needs huggingface_hub: pip install huggingface_hub") from None
    except Exception as error:  # The Hub's client lets its HTTP library's errors through.
        raise ConfigError(f"cannot fetch {text!r}: {_reason_of(error, revision)}") from None


def _fetch(repository: str, revision: str | None, path: str, only: list[str] | None) -> str:
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    snapshot = partial(snapshot_download, repository, revision=revision, tqdm_class=_late_bar())
    if only:
        patterns = [glob.escape(os.path.join(path, name)) for name in only]
        return os.path.join(snapshot(allow_patterns=patterns), path)
    if not path:
        return snapshot()
    try:
        return hf_hub_download(repository, path, revision=revision)
    except EntryNotFoundError as error:
        # It may be a folder.
        root = snapshot(allow_patterns=f"{glob.escape(path)}/*")
        if os.path.isdir(folder := os.path.join(root, path)):
            return folder
        if isinstance(error, LocalEntryNotFoundError):  # The Hub has not said that it is missing.
            raise
        raise FileNotFoundError(f"{repository} has no file or folder {path!r}") from None


def _late_bar() -> Any:
    """The Hub shows a folder's progress even if it is cached. This waits for a real download."""
    from huggingface_hub.utils.tqdm import tqdm

    class LateBar(tqdm):
        def __init__(self, *args: Any, **keys: Any) -> None:
            super().__init__(*args, **keys | {"delay": _BAR_DELAY_S})  # type: ignore[no-untyped-call]

        def display(self, *args: Any, **keys: Any) -> Any:
            # tqdm's own delay does not hold when the description changes.
            return self.format_dict["elapsed"] >= _BAR_DELAY_S and super().display(*args, **keys)

    return LateBar


def _reason_of(error: Exception, revision: str | None) -> str:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.RevisionNotFoundError):
        return f"there is no revision {revision!r}; write a slash in a branch's name as %2F"
    if isinstance(error, errors.LocalEntryNotFoundError | errors.OfflineModeIsEnabled):
        uncached = f"it is not in the cache ({constants.HF_HUB_CACHE})"
        if constants.HF_HUB_OFFLINE:
            return f"{uncached}, and offline mode (HF_HUB_OFFLINE) forbids a download"
        return f"{uncached}, and the request to the Hub failed: {_line(error.__cause__ or error)}"
    return _line(error)


def _line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__
