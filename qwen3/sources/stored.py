"""Mapping a checkpoint's tensors into memory, under the names that they are stored by.

Each tensor is ticked off as it is mapped. One that is left over may be a part of the model that the decoder lacks.
"""

import re

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.formats.format import TensorLocation
from vsgl.protocol.errors import ModelLoadError

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F8_E4M3": torch.float8_e4m3fn}
DTYPES = FLOATS | {"U8": torch.uint8, "I8": torch.int8, "I32": torch.int32, "I64": torch.int64}
# These tensors have no part in the logits of a text model, so they need not be read.
HARMLESS = re.compile(
    r"""
    (^|\.)rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)$  # Stored RoPE tables.
    | \.(input|output|activation|k|v|kv)_(scale|zero_point)$  # For activations and KV, which vsgl rounds its own way.
    | \.weight_shape$  # compressed-tensors repeats what the config says.
    # A vision tower, which is read only when the first image comes:
    | ^(model\.(language_model\.)*)?(visual|vision|vision_tower|vision_model|connector|(multi_modal|mm)_projector)\.
    | ^model\.(audio_tower|vision_embedder|embed_(vision|audio))\.  # Gemma 4's other inputs.
    | ^(v_head|value_head|medusa_head)\.  # Heads for reinforcement learning and for drafts.
    | ^(model\.)?mtp(_layers)?\.  # A head for multi-token prediction, which only makes drafts.
    """,
    re.VERBOSE,
)


class StoredTensors:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._locations = checkpoint.tensors
        self.unread = {name for name in self._locations if not HARMLESS.search(name)}

    def __contains__(self, name: str) -> bool:
        return name in self._locations

    def shape(self, name: str) -> list[int] | None:
        """This is None if there is no such tensor."""
        return self._locations[name].shape if name in self else None

    def locate(self, name: str, shape: list[int]) -> TensorLocation:
        """Find a tensor, which must have this shape."""
        if not (stored := self._locations.get(name)):
            raise ModelLoadError(f"the checkpoint in {self._checkpoint.origin} has no tensor {name}")
        if stored.shape != shape:
            config_name = self._checkpoint.format.config_name
            raise ModelLoadError(f"{name} has shape {stored.shape}, but {config_name} implies {shape}")
        return stored

    def map(self, name: str, shape: list[int], dtypes: tuple[str, ...] = tuple(FLOATS)) -> Tensor:
        """Map a tensor, which must have this shape and one of these types."""
        stored = self.locate(name, shape)
        if stored.dtype not in dtypes:
            raise ModelLoadError(f"{name} is stored as {stored.dtype}; vsgl reads {', '.join(dtypes)}")
        return torch.frombuffer(self.map_bytes(name), dtype=DTYPES[stored.dtype]).view(shape)

    def map_bytes(self, name: str) -> NDArray[np.uint8]:
        stored = self._locations[name]
        self.unread.discard(name)
        return np.asarray(np.memmap(stored.path, mode="c", offset=stored.start, shape=stored.stop - stored.start))
