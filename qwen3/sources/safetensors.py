"""The tensors of a safetensors checkpoint: floats, FP8 with a scale for each block, packed integers, or MXFP4."""

import math

import torch
from torch import Tensor

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.kernels.quantized_weight import QuantizedWeight
from vsgl.protocol.errors import ModelLoadError
from vsgl.qwen3.sources.interleaved_experts import InterleavedExpert
from vsgl.qwen3.sources.packed import Module, read_packed
from vsgl.qwen3.sources.source import Selection, as_index
from vsgl.qwen3.sources.stored import FLOATS, StoredTensors

PACKED_NAMES = ("qweight", "weight_scale")  # A layer that has one of these tensors is quantised.
DEQUANTIZE_ROWS = 64  # FP8 is widened this many rows at a time, so that their fp32 copy stays in the CPU's cache.


class SafetensorsSource:
    """A `TensorSource`. FP8 counts as floats, and is widened to `fp8_as`."""

    def __init__(self, checkpoint: Checkpoint, stored: StoredTensors, fp8_as: torch.dtype) -> None:
        self.stored = stored
        self.stored_name = checkpoint.format.stored_name
        self.packing = checkpoint.spec.storage.packing
        self.fp8_block = checkpoint.spec.storage.fp8_block
        self.fp8_as = fp8_as
        self.attention = checkpoint.spec.attention_mixers[0]
        self.experts = checkpoint.spec.num_experts

    def __contains__(self, name: str) -> bool:
        return self.stored_name(name) in self.stored or self._packed_module(name) is not None

    def quantized(self, name: str, shape: list[int], outputs: range, inputs: range) -> QuantizedWeight | None:
        if expert := InterleavedExpert.find(self.stored, name, self.experts):
            return expert.quantized(shape, outputs, inputs)
        if not (self.packing and (module := self._packed_module(name))):
            return None
        # Some tools save a bias of zeros for a layer that has none.
        biased = ("q_proj", "k_proj", "v_proj") * self.attention.qkv_bias + ("o_proj",) * self.attention.output_bias
        has_place = name.startswith("vision.") or module.name.endswith(biased)
        if not has_place and module.shape("bias") and module.map("bias", shape[:1], tuple(FLOATS)).any():
            raise ModelLoadError(f"{module.name} has a bias, for which vsgl's decoder has no place")
        return read_packed(module, self.packing, shape, outputs, inputs)

    def floats(self, name: str, shape: list[int], part: Selection) -> Tensor:
        if expert := InterleavedExpert.find(self.stored, name, self.experts):
            return expert.floats(shape, part)
        name = self.stored_name(name)
        index = as_index(part)
        tensor = self.stored.map(name, shape)[index]
        return self._dequantize_fp8(name, shape, index, tensor) if tensor.dtype == torch.float8_e4m3fn else tensor

    def _packed_module(self, name: str) -> Module | None:
        module = self.stored_name(name).removesuffix(".weight")
        is_packed = self.packing and any(f"{module}.{part}" in self.stored for part in PACKED_NAMES)
        return Module(self.stored, module) if is_packed else None

    def _dequantize_fp8(self, name: str, shape: list[int], index: tuple[int | slice, ...], tensor: Tensor) -> Tensor:
        """Each block of a matrix has one scale. Despite its name, `scale_inv` multiplies the block's values."""
        if not self.fp8_block or len(shape) < 2:
            raise ModelLoadError(f"{name} is stored as FP8, but is no matrix with a weight_block_size in config.json")
        blocks = [math.ceil(size / block) for size, block in zip(shape[-2:], self.fp8_block, strict=True)]
        scales = self.stored.map(f"{name}_scale_inv", [*shape[:-2], *blocks]).float()
        *expert, rows, columns = [*index, slice(None), slice(None)][: len(shape)]
        row_blocks = torch.arange(shape[-2])[rows] // self.fp8_block[0]
        column_blocks = torch.arange(shape[-1])[columns] // self.fp8_block[1]
        column_scales = scales[tuple(expert)][:, column_blocks]  # [row blocks, columns]
        result = torch.empty(tensor.shape, dtype=self.fp8_as)
        for first in range(0, len(tensor), DEQUANTIZE_ROWS):
            some = slice(first, first + DEQUANTIZE_ROWS)
            result[some] = tensor[some].float() * column_scales[row_blocks[some]]
        return result
