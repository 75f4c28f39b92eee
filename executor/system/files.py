"""Finds the files that a pipeline names, on this machine or on the Hugging Face Hub."""

import os
from collections.abc import Callable, Iterable
from urllib.parse import unquote

from ...scheduler.errors import ConfigError
from ...scheduler.signature import closest

HUB_PREFIX = "hf://"


class MissingFile(ConfigError):
    """Its suggestion costs a pass over a folder, so it is made only when it is shown."""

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
    # Dropping `..` by text alone goes astray if the folder before it is a link.
    tidy = os.path.normpath(path)
    return tidy if os.path.exists(tidy) and os.path.samefile(tidy, path) else path


def changed_since_load(path: str) -> str:
    return f"{path} has changed since it was loaded; reload the pipeline"


def fetch_siblings(text: str, names: Iterable[str]) -> None:
    """Downloads files that lie beside the hf:// file `text`, such as a model's weights."""
    for name in names:
        _download(f"{text.rpartition('/')[0]}/{os.path.normpath(name)}")


def names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _download(text: str) -> str:
    owner, _, rest = text.removeprefix(HUB_PREFIX).partition("/")
    pinned, _, path = rest.partition("/")
    name, _, revision = pinned.partition("@")
    if not owner or not name or ".." in path.split("/"):
        raise ConfigError(
            f"{text!r} must look like hf://OWNER/REPO/PATH or OWNER/REPO@REVISION/PATH"
        )
    try:
        return _fetch(f"{owner}/{name}", unquote(revision) or None, path.strip("/"))
    except ImportError:
        raise ConfigError(f"{text!r} needs huggingface_hub: pip install huggingface_hub") from None
    except Exception as error:  # The Hub's client lets its HTTP library's errors through.
        reason = " ".join(str(error).split()) or type(error).__name__
        raise ConfigError(f"cannot fetch {text!r}: {reason}") from None


def _fetch(repository: str, revision: str | None, path: str) -> str:
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import EntryNotFoundError

    if not path:
        return snapshot_download(repository, revision=revision)
    try:
        return hf_hub_download(repository, path, revision=revision)
    except EntryNotFoundError:
        # It may be a folder.
        root = snapshot_download(repository, revision=revision, allow_patterns=f"{path}/*")
        if not os.path.isdir(folder := os.path.join(root, path)):
            raise FileNotFoundError(f"{repository} has no file or folder {path!r}") from None
        return folder
