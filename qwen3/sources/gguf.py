"""The tensors of a GGUF model: floats, or blocks of one of its quantised types."""

from typing import cast

import numpy as np
from torch import Tensor

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.kernels.batch import Indices
from vsgl.kernels.quantized_weight import QuantizedWeight
from vsgl.qwen3.sources.gguf_blocks import read_blocks
from vsgl.qwen3.sources.source import Selection, as_index, whole_superblocks
from vsgl.qwen3.sources.stored import FLOATS, StoredTensors


class GgufSource:
    """A `TensorSource`. The checkpoint has already given the tensors their names in the spec."""

    def __init__(self, checkpoint: Checkpoint, stored: StoredTensors) -> None:
        self.stored = stored
        self.interleaved_qk = checkpoint.format.conventions.interleaved_qk
        self.head_dim = checkpoint.spec.attention_mixers[0].head_dim

    def __contains__(self, name: str) -> bool:
        return name in self.stored

    def quantized(self, name: str, shape: list[int], outputs: range, inputs: range) -> QuantizedWeight | None:
        block_type = self.stored.locate(name, shape).dtype
        if block_type in FLOATS:
            return None
        data = self.stored.map_bytes(name).reshape(shape[0], -1)
        covering, inputs = whole_superblocks(inputs, shape[1])
        start, stop = (data.shape[1] * column // shape[1] for column in (covering.start, covering.stop))
        rows = self._stored_rows(name, outputs)
        return read_blocks(block_type, data[:, start:stop], rows, len(covering)).with_inputs(inputs)

    def floats(self, name: str, shape: list[int], part: Selection) -> Tensor:
        tensor = self.stored.map(name, shape)
        if self._is_interleaved(name):
            return tensor[self._stored_rows(name, cast(range, part[0]))][:, *as_index(part[1:])]
        return tensor[as_index(part)]

    def _is_interleaved(self, name: str) -> bool:
        return self.interleaved_qk and name.endswith(("q_proj.weight", "k_proj.weight"))

    def _stored_rows(self, name: str, outputs: range) -> Indices:
        """Where the file has these outputs."""
        rows: Indices = np.arange(outputs.start, outputs.stop)
        if not self._is_interleaved(name):
            return rows
        dim = self.head_dim
        half, place = np.divmod(rows % dim, dim // 2)
        return cast(Indices, rows // dim * dim + 2 * place + half)
