"""Reading a checkpoint's tensors one at a time, so that loading takes little more memory than the model itself.

Each tensor is ticked off as it is read. One that is left over may be a part of the model that the decoder lacks.
"""

import math
import re
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vsgl.checkpoint.checkpoint import Checkpoint, TensorLocation
from vsgl.checkpoint.download_gaps import find_gap
from vsgl.checkpoint.model_task import BARE_NORM, stored_head
from vsgl.kernels.batch import Indices
from vsgl.kernels.cpu.ops.quantize import quantize
from vsgl.kernels.quantized_weight import SUPERBLOCK, Part, QuantizedWeight, widen
from vsgl.protocol.errors import ModelLoadError
from vsgl.qwen3.families import FAMILIES
from vsgl.qwen3.gguf_blocks import read_blocks
from vsgl.qwen3.packed_weights import read_packed

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F8_E4M3": torch.float8_e4m3fn}
DTYPES = FLOATS | {"I8": torch.int8, "I32": torch.int32, "I64": torch.int64}
PACKED_NAMES = ("qweight", "weight_scale")  # A layer that has one of these tensors is quantised.
# With int4, these matrices get a fifth bit, since the model suffers most from their errors. So does a tied embedding.
SENSITIVE = ("v_proj.weight", "out_proj.weight", "down_proj.weight", "down_proj", "lm_head.weight")
# Beside a vision tower, the decoder's names start with this. Some tools that save fine-tuned models repeat it.
MULTIMODAL_PREFIX = re.compile(r"model\.(language_model\.)+(?=layers\.)")
DEQUANTIZE_ROWS = 64  # FP8 is widened this many rows at a time, so that their fp32 copy stays in the CPU's cache.
# These tensors have no part in the logits of a text model, so they need not be read.
HARMLESS = re.compile(
    r"""
    (^|\.)rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)$  # Stored RoPE tables.
    | \.(input|output|activation|k|v|kv)_(scale|zero_point)$  # For activations and KV, which vsgl rounds its own way.
    | \.weight_shape$  # compressed-tensors repeats what the config says.
    # A vision tower:
    | ^(model\.(language_model\.)*)?(visual|vision_tower|vision_model|multi_modal_projector|mm_projector)\.
    | ^(v|mm)\.  # The same, in Ollama's GGUF files.
    | ^(v_head|value_head|medusa_head)\.  # Heads for reinforcement learning and for drafts.
    | ^(model\.)?mtp(_layers)?\.  # A head for multi-token prediction.
    """,
    re.VERBOSE,
)


class Weights:
    """Tensors are asked for by Qwen3's names, whatever the checkpoint's family calls them."""

    def __init__(self, checkpoint: Checkpoint, fp8_as: torch.dtype, quantization: str | None = None) -> None:
        self.quantization = quantization
        self.checkpoint = checkpoint
        self.locations = checkpoint.tensors
        self.family = FAMILIES[checkpoint.config.model_type]
        prefix = next(filter(None, map(MULTIMODAL_PREFIX.match, self.locations)), None)
        self.renames = {"model.": prefix[0]} if prefix else self.family.tensor_names
        if BARE_NORM in self.locations:
            self.renames = {"model.": ""}
        self.head = stored_head(checkpoint)
        self.fp8_block = checkpoint.config.weight_block_size
        self.fp8_as = fp8_as
        self._unread = {name for name in self.locations if not HARMLESS.search(name)}

    def __contains__(self, name: str) -> bool:
        name = self._stored_name(name)
        return name in self.locations or self._is_packed(name)

    def unread(self, *prefixes: str) -> list[str]:
        """The checkpoint's own names for the tensors that start with one of these, and that nothing has read."""
        stored = tuple(map(self._stored_name, prefixes))
        return sorted(name for name in self._unread if name.startswith(stored))

    def skip(self, *prefixes: str) -> None:
        """Tick off tensors that this rank is right not to read."""
        self._unread.difference_update(self.unread(*prefixes))

    def check_whole(self) -> None:
        """Raise if a part of a file has never been written."""
        if found := find_gap(self.locations, self._is_never_zero):
            name, gap = found
            raise ModelLoadError(
                f"{self.checkpoint.origin_of_tensor(name)} is not whole: it has {len(gap):,} bytes of zeros from byte "
                f"{gap.start:,} on, in {name}, as an unfinished download leaves them; download it again"
            )

    def read(self, name: str, shape: list[int], *part: int | range) -> Tensor:
        """Read part of a tensor as floats. The part is an index or a range on each of its first axes.

        The result may map the file, which stays in memory until the result is dropped. So copy whatever is kept.
        """
        name = self._stored_name(name)
        if len(shape) == 2 and (quantized := self._read_quantized(name, shape, *part)):
            return widen(quantized)
        index = tuple(slice(axis.start, axis.stop) if isinstance(axis, range) else axis for axis in part)
        tensor = self._map(name, shape)
        if self._is_interleaved(name):
            return tensor[self._stored_rows(name, cast(range, part[0]))][:, *index[1:]]
        if tensor.dtype == torch.float8_e4m3fn:
            return self._dequantize_fp8(name, shape, index, tensor[index])
        return tensor[index]

    def matrix(self, name: str, shape: list[int], *part: int | range) -> Part:
        """Read some outputs and inputs of a linear layer's weight, which `part` ends with, for a backend to store.

        `--quantization` rounds only a weight of floats, since rounding one of integers again would add to its error.
        """
        if len(shape) == 2 and (quantized := self._read_quantized(self._stored_name(name), shape, *part)):
            return quantized
        if not self.quantization:
            return self.read(name, shape, *part)
        is_head = name == "model.embed_tokens.weight" and self.checkpoint.config.tie_word_embeddings
        bits = 8 if self.quantization == "int8" else 5 if is_head or name.endswith(SENSITIVE) else 4
        # Whole superblocks are rounded, so that a weight is the same however it is split between ranks.
        covering, inputs = _whole_superblocks(cast(range, part[-1]), shape[-1])
        floats = self.read(name, shape, *part[:-1], covering)
        return quantize((len(floats), len(covering)), floats.__getitem__, bits).with_inputs(inputs)

    def _read_quantized(self, name: str, shape: list[int], *part: Any) -> QuantizedWeight | None:
        """This is None if the matrix is stored as floats."""
        whole: list[Any] = [range(size) for size in shape[len(part) :]]
        outputs, inputs = [*part, *whole]
        if (packing := self.checkpoint.config.packing) and self._is_packed(name):
            module = PackedModule(self, name.removesuffix(".weight"))
            # Some tools save a bias of zeros for a layer that has none.
            has_place = self.family.qkv_bias and module.name.endswith(("q_proj", "k_proj", "v_proj"))
            if not has_place and module.shape("bias") and module.map("bias", shape[:1], tuple(FLOATS)).any():
                raise ModelLoadError(f"{module.name} has a bias, for which vsgl's decoder has no place")
            return read_packed(module, packing, shape, outputs, inputs)
        if not self.checkpoint.is_gguf or (stored := self._locate(name, shape)).dtype in FLOATS:
            return None
        data = self._map_bytes(name, stored).reshape(shape[0], -1)
        covering, inputs = _whole_superblocks(inputs, shape[1])
        start, stop = (data.shape[1] * column // shape[1] for column in (covering.start, covering.stop))
        rows = self._stored_rows(name, outputs)
        return read_blocks(stored.dtype, data[:, start:stop], rows, len(covering)).with_inputs(inputs)

    def _is_never_zero(self, name: str) -> bool:
        """A norm's weight of zeros would erase its input, unless the norm adds one to it."""
        adds_one = self.family.zero_centered_norms and not self.checkpoint.is_gguf and "linear_attn" not in name
        return name.endswith(("norm.weight", "ln_f.weight")) and not adds_one and not HARMLESS.search(name)

    def _is_packed(self, name: str) -> bool:
        module = name.removesuffix(".weight")
        return bool(self.checkpoint.config.packing) and any(
            f"{module}.{part}" in self.locations for part in PACKED_NAMES
        )

    def _is_interleaved(self, name: str) -> bool:
        is_llama_gguf = self.checkpoint.is_gguf and self.checkpoint.config.model_type == "llama"
        return is_llama_gguf and name.endswith(("q_proj.weight", "k_proj.weight"))

    def _stored_rows(self, name: str, outputs: range) -> Indices:
        """Where the file has these outputs. GGUF interleaves the two halves of each of Llama's Q and K heads."""
        rows: Indices = np.arange(outputs.start, outputs.stop)
        if not self._is_interleaved(name):
            return rows
        dim = self.checkpoint.config.head_dim
        half, place = np.divmod(rows % dim, dim // 2)
        return cast(Indices, rows // dim * dim + 2 * place + half)

    def _stored_name(self, name: str) -> str:
        for ours, theirs in self.renames.items():
            name = name.replace(ours, theirs)
        return name

    def _locate(self, name: str, shape: list[int]) -> TensorLocation:
        if not (stored := self.locations.get(name)):
            raise ModelLoadError(f"the checkpoint in {self.checkpoint.origin} has no tensor {name}")
        if stored.shape != shape:
            raise ModelLoadError(f"{name} has shape {stored.shape}, but {self.checkpoint.config_name} implies {shape}")
        return stored

    def _map_bytes(self, name: str, stored: TensorLocation) -> NDArray[np.uint8]:
        self._unread.discard(name)
        return np.asarray(np.memmap(stored.path, mode="c", offset=stored.start, shape=stored.stop - stored.start))

    def _map(self, name: str, shape: list[int], dtypes: tuple[str, ...] = tuple(FLOATS)) -> Tensor:
        stored = self._locate(name, shape)
        if stored.dtype not in dtypes:
            raise ModelLoadError(f"{name} is stored as {stored.dtype}; vsgl reads {', '.join(dtypes)}")
        return torch.frombuffer(self._map_bytes(name, stored), dtype=DTYPES[stored.dtype]).view(shape)

    def _dequantize_fp8(self, name: str, shape: list[int], index: tuple[int | slice, ...], tensor: Tensor) -> Tensor:
        """Each block of a matrix has one scale. Despite its name, `scale_inv` multiplies the block's values."""
        if not self.fp8_block or len(shape) < 2:
            raise ModelLoadError(f"{name} is stored as FP8, but is no matrix with a weight_block_size in config.json")
        blocks = [math.ceil(size / block) for size, block in zip(shape[-2:], self.fp8_block, strict=True)]
        scales = self._map(f"{name}_scale_inv", [*shape[:-2], *blocks]).float()
        *expert, rows, columns = [*index, slice(None), slice(None)][: len(shape)]
        row_blocks = torch.arange(shape[-2])[rows] // self.fp8_block[0]
        column_blocks = torch.arange(shape[-1])[columns] // self.fp8_block[1]
        column_scales = scales[tuple(expert)][:, column_blocks]  # [row blocks, columns]
        result = torch.empty(tensor.shape, dtype=self.fp8_as)
        for first in range(0, len(tensor), DEQUANTIZE_ROWS):
            some = slice(first, first + DEQUANTIZE_ROWS)
            result[some] = tensor[some].float() * column_scales[row_blocks[some]]
        return result


@dataclass
class PackedModule:
    """The tensors of one layer of an AWQ, GPTQ or compressed-tensors checkpoint."""

    weights: Weights
    name: str

    def shape(self, part: str) -> list[int] | None:
        stored = self.weights.locations.get(f"{self.name}.{part}")
        return stored.shape if stored else None

    def map(self, part: str, shape: list[int], dtypes: tuple[str, ...]) -> Tensor:
        return self.weights._map(f"{self.name}.{part}", shape, dtypes)


def _whole_superblocks(inputs: range, width: int) -> tuple[range, range]:
    """The inputs of the superblocks that these lie in, and where among those they are."""
    inputs = inputs or range(0)  # With many ranks a shard may be empty. It is then taken from the first superblock.
    start = inputs.start // SUPERBLOCK * SUPERBLOCK
    stop = min(width, max(1, math.ceil(inputs.stop / SUPERBLOCK)) * SUPERBLOCK)
    return range(start, stop), range(inputs.start - start, inputs.stop - start)
