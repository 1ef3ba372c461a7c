"""Reading a safetensors checkpoint one tensor at a time, so that loading takes little more memory than the model."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from vsgl.protocol.errors import ModelLoadError

DTYPES = ("BF16", "F16", "F32")


class Weights:
    def __init__(self, folder: Path, renames: dict[str, str]) -> None:
        """Tensors are asked for by Qwen3's names. `renames` turns parts of those into the checkpoint's."""
        self.folder, self.renames = folder, renames
        self.files: dict[str, Path] = {}
        for path in _shards(folder):
            with _opened(path) as file:
                self.files.update(dict.fromkeys(file.keys(), path))

    def read(self, name: str, shape: list[int], *part: int | range) -> Tensor:
        """Part of a tensor, by an index or a range on each of its first axes. No other part is read.

        The result maps its file, which stays in memory until the result is dropped: copy what is kept.
        """
        for ours, theirs in self.renames.items():
            name = name.replace(ours, theirs)
        if name not in self.files:
            raise ModelLoadError(f"the checkpoint in {self.folder} has no tensor {name}")
        with _opened(self.files[name]) as file:
            stored = file.get_slice(name)
            if stored.get_shape() != shape:
                raise ModelLoadError(f"{name} has shape {stored.get_shape()}, but config.json implies {shape}")
            if stored.get_dtype() not in DTYPES:
                raise ModelLoadError(f"{name} is stored as {stored.get_dtype()}; vsgl reads {', '.join(DTYPES)}")
            tensor: Tensor = file.get_tensor(name)
            return tensor[tuple(slice(at.start, at.stop) if isinstance(at, range) else at for at in part)]


def _shards(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if index.exists():
        try:
            return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
        except (ValueError, KeyError) as error:
            raise ModelLoadError(f"cannot read {index}: {error!r}") from None
    if shards := sorted(folder.glob("*.safetensors")):
        return shards
    raise ModelLoadError(f"{folder} has no .safetensors file; vsgl reads no other format")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise ModelLoadError(f"cannot read {path}, which may be missing or cut off: {error}") from None
