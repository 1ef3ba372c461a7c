"""The interface by which a format gives its tensors. `checkpoint/formats/` has already found where they are."""

import math
from typing import Protocol

from torch import Tensor

from vsgl.kernels.quantized_weight import SUPERBLOCK, QuantizedWeight

Selection = tuple[int | range, ...]  # An index or a range on each of a tensor's first axes.


class TensorSource(Protocol):
    """A tensor is asked for by its name in the spec, and with the shape that the spec implies."""

    def __contains__(self, name: str) -> bool:
        """Whether the checkpoint has this tensor, in any form."""

    def quantized(self, name: str, shape: list[int], outputs: range, inputs: range) -> QuantizedWeight | None:
        """Some outputs and inputs of a matrix, with no loss. This is None if the matrix is stored as floats."""

    def floats(self, name: str, shape: list[int], part: Selection) -> Tensor:
        """Part of a tensor that is stored as floats. The result may map the file."""


def as_index(part: Selection) -> tuple[int | slice, ...]:
    """Indexing with a slice gives a view, where a range would give a copy."""
    return tuple(slice(axis.start, axis.stop) if isinstance(axis, range) else axis for axis in part)


def whole_superblocks(inputs: range, width: int) -> tuple[range, range]:
    """The inputs of the superblocks that these lie in, and where among those they are."""
    inputs = inputs or range(0)  # With many ranks a shard may be empty. It is then taken from the first superblock.
    start = inputs.start // SUPERBLOCK * SUPERBLOCK
    stop = min(width, max(1, math.ceil(inputs.stop / SUPERBLOCK)) * SUPERBLOCK)
    return range(start, stop), range(inputs.start - start, inputs.stop - start)
