"""Finding the projector that belongs to a GGUF model.

Nothing in a projector's header names its model for certain, and that of another model of the same width would give
wrong answers with no error. So the names must leave no doubt either. If they do, the model reads only text.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vsgl.checkpoint.formats.gguf_file_names import home_of, is_projector, model_name, projectors_of
from vsgl.checkpoint.formats.gguf_header import GgufHeader, read_header
from vsgl.checkpoint.formats.gguf_projector import has_own_tower, may_have_projector, read_tower
from vsgl.checkpoint.formats.small_files import blaming
from vsgl.protocol.errors import ModelLoadError


@dataclass(frozen=True)
class ProjectorChoice:
    path: Path | None = None
    note: str | None = None  # For the log, this says which file was taken, or why none was.

    @classmethod
    def of(cls, path: Path) -> "ProjectorChoice":
        return cls(path, f"the vision tower is that in {path}")


def files_beside(model: Path) -> tuple[Path, list[str]]:
    """The model's `home_of`, and the GGUF files that have the same one."""
    folder = Path(home_of(model))
    with suppress(OSError):  # A folder may allow opening a file, but not listing it.
        homes = [folder, *(one for one in folder.iterdir() if home_of(one / model.name) == folder)]
        return folder, sorted(str(path.relative_to(folder)) for home in homes for path in home.glob("*.gguf"))
    return folder, []


def find_projector(path: Path, model: GgufHeader) -> ProjectorChoice:
    """`path` is the model's first file."""
    if not may_have_projector(model):
        return ProjectorChoice()
    folder, files = files_beside(path)
    candidates = [folder / file for file in projectors_of(str(path.relative_to(folder)), files)]
    problems = []
    for candidate in [path, *candidates] if has_own_tower(model) else candidates:
        try:
            with blaming(candidate):
                _check(candidate, model if candidate == path else read_header(candidate), model)
            return ProjectorChoice.of(candidate)
        except ModelLoadError as error:
            problems.append(str(error))
    if others := [file for file in files if is_projector(file)]:
        problems.append(f"the names of the files in {folder} do not show that {others[0]} is this model's projector")
    reason = problems[0] if problems else f"there is no mmproj file beside {path}"
    return ProjectorChoice(None, f"images will be refused, unless --mmproj names a projector: {reason}")


def _check(path: Path, header: GgufHeader, model: GgufHeader) -> None:
    """A file that is only called mmproj-F16.gguf may be left from another model, which its header may then name."""
    read_tower(header, model)
    theirs, ours = (str(one.metadata.get("general.name", "")) for one in (header, model))
    if not model_name(path.name) and theirs and ours and _letters(theirs) != _letters(ours):
        raise ValueError(f"it was made for {theirs!r:.80}, but the model is {ours!r:.80}")


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
