"""Finds the pipeline files in the paths that a server was given.

A client's text is only ever compared with the names found here. It is never part of a path.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

from ..executor.config.loader import pipeline_name
from ..scheduler.errors import ConfigError


def name_files(files: Iterable[Path]) -> dict[str, Path]:
    named: dict[str, Path] = {}
    for file in files:
        name = pipeline_name(file)
        if not named.setdefault(name, file).samefile(file):
            raise name_clash(name, [named[name], file])
    return named


def scan_folders(folders: Iterable[Path]) -> dict[str, list[Path]]:
    """The files that claim each name: `*.yaml`, `*.yml` and `*/pipeline.yaml` in each folder."""
    named: dict[str, list[Path]] = {}
    for file in dict.fromkeys(file for folder in folders for file in _candidates(folder)):
        named.setdefault(_name_of(file), []).append(file)
    return named


def check_inside(file: Path, folders: Iterable[Path]) -> None:
    """For a file that was found earlier, and may have been swapped for a link since."""
    if not any(_is_inside(file, folder) for folder in folders):
        raise ConfigError(f"{file} is no longer a file inside the folders being served")


def name_clash(name: str, files: Iterable[Path]) -> ConfigError:
    listed = " and ".join(map(str, files))
    return ConfigError(f"{listed} share the name {name!r}; give one another `name`")


def _candidates(folder: Path) -> Iterator[Path]:
    for pattern in ("*.yaml", "*.yml", "*/pipeline.yaml", "*/pipeline.yml"):
        for file in sorted(folder.glob(pattern)):
            hidden = file.relative_to(folder).parts[0].startswith(".")
            if not hidden and _is_inside(file, folder):
                yield file


def _is_inside(file: Path, folder: Path) -> bool:
    return file.is_file() and file.resolve().is_relative_to(folder.resolve())


def _name_of(file: Path) -> str:
    try:
        return pipeline_name(file)
    except ConfigError:
        # Under its default name, so that Init can say what is wrong with it.
        return file.parent.name if file.stem == "pipeline" else file.stem
