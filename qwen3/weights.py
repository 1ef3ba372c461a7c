"""Reading a safetensors checkpoint one tensor at a time, so that loading takes little more memory than the model."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vsgl.protocol.errors import ModelLoadError

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F8_E4M3": torch.float8_e4m3fn}
WIDEN_ROWS = 64  # At a time, so that their fp32 copy stays in the cache.


@dataclass(frozen=True)
class Stored:
    """Where a tensor is. safetensors' own reader would parse the header each time, or else keep all it read mapped."""

    path: Path
    start: int
    stop: int
    dtype: str
    shape: list[int]


class Weights:
    def __init__(
        self, folder: Path, renames: dict[str, str], fp8_block: tuple[int, int] | None, widened: torch.dtype
    ) -> None:
        """Tensors are asked for by Qwen3's names. `renames` turns parts of those into the checkpoint's.

        FP8 tensors are given as `widened`.
        """
        self.folder, self.renames, self.fp8_block, self.widened = folder, renames, fp8_block, widened
        self.stored = {name: stored for path in _shards(folder) for name, stored in _index(path).items()}

    def read(self, name: str, shape: list[int], *part: int | range) -> Tensor:
        """Part of a tensor, by an index or a range on each of its first axes. No other part is read.

        The result maps its file, which stays in memory until the result is dropped: copy what is kept.
        """
        for ours, theirs in self.renames.items():
            name = name.replace(ours, theirs)
        where = tuple(slice(at.start, at.stop) if isinstance(at, range) else at for at in part)
        tensor = self._map(name, shape)[where]
        return self._widen(name, shape, where, tensor) if tensor.dtype == torch.float8_e4m3fn else tensor

    def _map(self, name: str, shape: list[int]) -> Tensor:
        if not (stored := self.stored.get(name)):
            raise ModelLoadError(f"the checkpoint in {self.folder} has no tensor {name}")
        if stored.shape != shape:
            raise ModelLoadError(f"{name} has shape {stored.shape}, but config.json implies {shape}")
        if stored.dtype not in DTYPES:
            raise ModelLoadError(f"{name} is stored as {stored.dtype}; vsgl reads {', '.join(DTYPES)}")
        data = np.memmap(stored.path, mode="c", offset=stored.start, shape=stored.stop - stored.start)
        return torch.frombuffer(data, dtype=DTYPES[stored.dtype]).view(shape)

    def _widen(self, name: str, shape: list[int], where: tuple[int | slice, ...], tensor: Tensor) -> Tensor:
        """Despite its name, `scale_inv` multiplies."""
        if not self.fp8_block or len(shape) < 2:
            raise ModelLoadError(f"{name} is stored as FP8, but is no matrix with a weight_block_size in config.json")
        blocks = [-(-size // block) for size, block in zip(shape[-2:], self.fp8_block, strict=True)]
        scales = self._map(f"{name}_scale_inv", [*shape[:-2], *blocks]).float()
        *experts, rows, columns = [*where, slice(None), slice(None)][: len(shape)]
        row_blocks = torch.arange(shape[-2])[rows] // self.fp8_block[0]
        column_blocks = torch.arange(shape[-1])[columns] // self.fp8_block[1]
        by_column, result = scales[tuple(experts)][:, column_blocks], torch.empty(tensor.shape, dtype=self.widened)
        for some in (slice(first, first + WIDEN_ROWS) for first in range(0, len(tensor), WIDEN_ROWS)):
            result[some] = tensor[some].float() * by_column[row_blocks[some]]
        return result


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


def _index(path: Path) -> dict[str, Stored]:
    try:
        with safe_open(path, "pt"), path.open("rb") as file:  # The first checks the header against the file.
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data = file.tell()
    except (OSError, SafetensorError) as error:
        raise ModelLoadError(f"cannot read {path}, which may be missing or cut off: {error}") from None
    header.pop("__metadata__", None)
    return {
        name: Stored(
            path, data + entry["data_offsets"][0], data + entry["data_offsets"][1], entry["dtype"], entry["shape"]
        )
        for name, entry in header.items()
    }
