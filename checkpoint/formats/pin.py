"""The record that stands in for the weights in the launcher's copy of a model. `launcher/pinning.py` makes the copy."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from vsgl.checkpoint.formats.format import FormatName

PIN = "vsgl-pin.json"


@dataclass(frozen=True)
class HeldFile:
    """A file that the launcher holds open. Its children have the same descriptor."""

    descriptor: int
    size: int
    modified_ns: int

    @classmethod
    def of(cls, descriptor: int) -> Self:
        found = os.fstat(descriptor)
        return cls(descriptor, found.st_size, found.st_mtime_ns)

    @property
    def path(self) -> Path:
        return Path(f"/dev/fd/{self.descriptor}")


class Pin(BaseModel):
    origin: Path
    format: FormatName
    weights: dict[str, HeldFile]  # By the names of the shards.
    projector: Path | None = None  # The user's file that has a GGUF model's vision tower. It is one of the shards.

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        return cls.model_validate_json((folder / PIN).read_bytes()) if os.path.exists(folder / PIN) else None

    def write(self, folder: Path) -> None:
        (folder / PIN).write_text(self.model_dump_json())
