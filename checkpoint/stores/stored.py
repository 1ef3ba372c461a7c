"""A model as a store has it."""

import os
from dataclasses import dataclass, field
from glob import glob
from pathlib import Path

from vsgl.protocol.validation import JsonObject


@dataclass(frozen=True)
class StoredModel:
    name: str  # This is the name by which the store's own users know it.
    store: str
    path: Path  # A folder or a GGUF file.
    aliases: tuple[str, ...] = ()
    settings: JsonObject = field(default_factory=dict)  # What the store keeps beside it, as fields of `EngineConfig`.
    problem: str | None = None  # Why it cannot be served, if the store alone shows that.
    projector: Path | None = None  # A GGUF model's vision tower, if the store names it. It may be of any type.


def files_in(folder: Path, pattern: str) -> list[str]:
    """Relative paths, in order. A folder that is missing, or that is another user's, has none."""
    found = glob(pattern, root_dir=folder, recursive=True)
    return sorted(name for name in found if os.path.isfile(folder / name))
