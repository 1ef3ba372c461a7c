"""Reading a checkpoint's tensors one at a time, so that loading takes little more memory than the model itself.

The loader sees only this. It hides which format the tensors come from, and rounds floats if the precision says so.
"""

from typing import assert_never, cast

from torch import Tensor

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.formats.download_gaps import find_gap
from vsgl.checkpoint.model_task import stored_head
from vsgl.kernels.precision import Precision
from vsgl.kernels.quantize import quantize
from vsgl.kernels.quantized_weight import Part, QuantizedWeight, widen
from vsgl.protocol.errors import ModelLoadError
from vsgl.qwen3.sources.gguf import GgufSource
from vsgl.qwen3.sources.safetensors import SafetensorsSource
from vsgl.qwen3.sources.source import Selection, TensorSource, whole_superblocks
from vsgl.qwen3.sources.stored import HARMLESS, StoredTensors

# With int4, these matrices get a fifth bit, since the model suffers most from their errors. So does a tied embedding.
SENSITIVE = ("v_proj.weight", "out_proj.weight", "down_proj.weight", "down_proj", "lm_head.weight")
LISTED_NAMES = 3  # A message names this many tensors, and counts the rest.


class Weights:
    """Tensors are asked for by their names in the spec, whatever the checkpoint calls them."""

    def __init__(self, checkpoint: Checkpoint, precision: Precision) -> None:
        self._checkpoint = checkpoint
        self._quantization = precision.quantization
        self._stored = StoredTensors(checkpoint)
        self._source = _open_source(checkpoint, self._stored, precision)
        self.head = stored_head(checkpoint)
        self.conventions = checkpoint.format.conventions
        # A norm multiplies by its stored weight plus this.
        self.norm_offset = 1 if checkpoint.spec.zero_centered_norms and not self.conventions.norms_include_one else 0

    def __contains__(self, name: str) -> bool:
        return name in self._source

    def read(self, name: str, shape: list[int], *part: int | range) -> Tensor:
        """Read part of a tensor as floats. The part is an index or a range on each of its first axes.

        The result may map the file, which stays in memory until the result is dropped. So copy whatever is kept.
        """
        if quantized := self._read_quantized(name, shape, part):
            return widen(quantized)
        return self._source.floats(name, shape, part)

    def matrix(self, name: str, shape: list[int], *part: int | range) -> Part:
        """Read some outputs and inputs of a linear layer's weight, which `part` ends with, for a backend to store.

        `--quantization` rounds only a weight of floats, since rounding one of integers again would add to its error.
        """
        if quantized := self._read_quantized(name, shape, part):
            return quantized
        if not self._quantization:
            return self._source.floats(name, shape, part)
        # Whole superblocks are rounded, so that a weight is the same however it is split between ranks.
        covering, inputs = whole_superblocks(cast(range, part[-1]), shape[-1])
        floats = self._source.floats(name, shape, (*part[:-1], covering))
        return quantize((len(floats), len(covering)), floats.__getitem__, self._bits(name)).with_inputs(inputs)

    def unread(self, *prefixes: str) -> list[str]:
        """The checkpoint's own names for the tensors that start with one of these, and that nothing has read."""
        stored = tuple(map(self._checkpoint.format.stored_name, prefixes))
        return sorted(name for name in self._stored.unread if name.startswith(stored))

    def skip(self, *prefixes: str) -> None:
        """Tick off tensors that this rank is right not to read."""
        self._stored.unread.difference_update(self.unread(*prefixes))

    def check_whole(self) -> None:
        """Raise if a part of a file has never been written."""
        if found := find_gap(self._checkpoint.tensors, self._is_never_zero):
            name, gap = found
            raise ModelLoadError(
                f"{self._checkpoint.origin_of_tensor(name)} is not whole: it has {len(gap):,} bytes of zeros from byte "
                f"{gap.start:,} on, in {name}, as an unfinished download leaves them; download it again"
            )

    def _read_quantized(self, name: str, shape: list[int], part: Selection) -> QuantizedWeight | None:
        if len(shape) != 2:  # Only a matrix may be quantised.
            return None
        outputs, inputs = cast(tuple[range, range], (*part, *map(range, shape[len(part) :])))
        return self._source.quantized(name, shape, outputs, inputs)

    def _bits(self, name: str) -> int:
        if self._quantization == "int8" or name.startswith(("encoder.", "vision.")):  # Those are small, and fragile.
            return 8
        is_head = name == "model.embed_tokens.weight" and self._checkpoint.spec.tie_word_embeddings
        return 5 if is_head or name.endswith(SENSITIVE) else 4

    def _is_never_zero(self, stored: str) -> bool:
        """A norm's weight of zeros would erase its input, unless the norm adds one to it. DeltaNet's never does."""
        is_norm = stored.endswith("norm.weight") or stored == self._checkpoint.format.stored_name("model.norm.weight")
        adds_one = self.norm_offset and "linear_attn" not in stored
        return is_norm and not adds_one and not HARMLESS.search(stored)


def listed(names: list[str]) -> str:
    rest = f" and {len(names) - LISTED_NAMES:,} more" if len(names) > LISTED_NAMES else ""
    return ", ".join(names[:LISTED_NAMES]) + rest


def _open_source(checkpoint: Checkpoint, stored: StoredTensors, precision: Precision) -> TensorSource:
    match checkpoint.format.name:
        case "safetensors":
            return SafetensorsSource(checkpoint, stored, precision.fp8_as)
        case "gguf":
            return GgufSource(checkpoint, stored)
        case unknown:
            assert_never(unknown)
