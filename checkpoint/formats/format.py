"""The interface behind which each format of checkpoints stands, and the values that it gives.

The rest of the engine sees every checkpoint as a Hugging Face folder: some small JSON files, and tensors. A format that
has no such files makes them up. `qwen3/sources/` has the other half of each format, which reads tensors with torch.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from vsgl.checkpoint.config.pooling import PoolingConfig
from vsgl.checkpoint.spec import ModelSpec
from vsgl.protocol.errors import ModelLoadError
from vsgl.protocol.validation import JsonObject

FormatName = Literal["safetensors", "gguf"]


@dataclass(frozen=True)
class TensorLocation:
    path: Path
    start: int  # The offsets of its bytes in the file.
    stop: int
    dtype: str  # A name such as F16 or Q4_K.
    shape: list[int]  # In PyTorch's order, with the outermost axis first.


@dataclass(frozen=True)
class Conventions:
    """The ways in which a converter has changed a model's tensors. By default they are as transformers saves them."""

    interleaved_qk: bool = False  # The rows of the two halves of each Q and K head alternate.
    norms_include_one: bool = False  # A zero-centred norm is stored as one plus its weight.
    decay_is_rate: bool = False  # Gated DeltaNet has a tensor `A`, which is -exp(A_log), in place of `A_log`.
    tiled_value_heads: bool = False  # Gated DeltaNet lists one value head of each key head in turn.


class Format(Protocol):
    """A model's files. Each part is read when it is first asked for, and a fault is a `ModelLoadError`."""

    name: FormatName
    # These are what a message calls the places that have the config and the sampling defaults.
    config_name: str
    generation_config_name: str
    origin: Path  # The path that the user knows, even if the files are pinned.

    def origin_of(self, name: str) -> Path:
        """The user's file that has what this small file or this shard stands for."""

    def read_json(self, name: str, optional: bool = False) -> JsonObject:
        """One of the small files. An optional one that is missing is empty."""

    def write_small_files(self, target: Path) -> None:
        """Put all that is read, other than the weights, into a folder."""

    @property
    def spec(self) -> ModelSpec:
        """What the model computes, as its family reads the config."""

    @property
    def pooling(self) -> PoolingConfig:
        """How the model turns hidden states into a vector or a score, if it does."""

    @property
    def shards(self) -> list[str]:
        """The names of the weights files."""

    @property
    def tensors(self) -> dict[str, TensorLocation]:
        """The tensors of all shards, by their stored names."""

    def stored_name(self, name: str) -> str:
        """The stored form of a tensor's name in the spec, or of the start of one."""

    @property
    def conventions(self) -> Conventions:
        """How the stored tensors differ from those that transformers saves."""

    @property
    def is_quantized(self) -> bool:
        """Whether any weights are stored as small integers."""

    @property
    def may_lack_head(self) -> bool:
        """Whether a missing LM head means that the model is an embedder, and not that the checkpoint is damaged."""

    @property
    def warnings(self) -> list[str]:
        """What a user should know about how the weights will be held."""


def merge_shards(
    shards: Iterable[tuple[str, dict[str, TensorLocation]]], index: Mapping[str, str], origin: Path
) -> dict[str, TensorLocation]:
    """Join each shard's tensors. A tensor that is in two shards is refused, unless the index names its shard."""
    tensors: dict[str, TensorLocation] = {}
    found_in: dict[str, str] = {}
    for shard, own in shards:
        for name, location in own.items():
            if name in tensors and name not in index:
                raise ModelLoadError(f"{name} is in both {found_in[name]} and {shard}; move one out of {origin}")
            if name not in tensors or index[name] == shard:
                tensors[name] = location
                found_in[name] = shard
    return tensors
