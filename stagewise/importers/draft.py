"""What an importer makes: files, and a list of everything that they do not carry over."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ..output_folder import staged


@dataclass
class Draft:
    # Text by path, relative to the output folder.
    files: dict[str, str] = field(default_factory=dict)
    binary_files: dict[str, bytes] = field(default_factory=dict)
    losses: list[str] = field(default_factory=list)
    # What was read or is referred to, and so must not be written over.
    sources: list[Path] = field(default_factory=list)

    def lose(self, text: str) -> None:
        if text not in self.losses:
            self.losses.append(text)

    def header(self, origin: str) -> Iterable[str]:
        """The comment at the top of the pipeline file, so that the list outlives the terminal."""
        yield f"Imported from {origin}."
        if self.losses:
            yield from ("", "Not carried over:", *(f"- {loss}" for loss in self.losses))

    def write(self, folder: Path, *, force: bool = False) -> None:
        with staged(folder, force=force, sources=self.sources) as stage:
            texts = {name: text.encode() for name, text in self.files.items()}
            for name, content in (texts | self.binary_files).items():
                (stage / name).parent.mkdir(exist_ok=True)
                (stage / name).write_bytes(content)
