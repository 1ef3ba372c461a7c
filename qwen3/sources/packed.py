"""Reading AWQ, GPTQ and compressed-tensors weights, with no loss.

In all three a weight is (code - zero point) * scale, where a group of an output's inputs shares the last two. Codes and
zero points are packed into int32 words from the low bits up. The formats differ in which axis they pack, and in what
order. Here K is the number of inputs, N that of outputs, G that of groups, and P the codes in a word.

                         codes                 zero points          scales
    AWQ                  [K, N / P]            [G, N / P]           [G, N]
    GPTQ                 [K / P, N]            [G, N / P]           [G, N]
    compressed-tensors   [N, K / P] or int8    [N / P, G] or none   [N, G]
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from vsgl.checkpoint.config.quantization import Packing
from vsgl.kernels.batch import Indices
from vsgl.kernels.bit_fields import split_bytes
from vsgl.kernels.quantized_weight import GROUP_SIZE, SUPERBLOCK, Format, Layout, QuantizedWeight, Quants
from vsgl.protocol.errors import ModelLoadError
from vsgl.qwen3.sources.gguf_blocks import Bytes
from vsgl.qwen3.sources.stored import StoredTensors

AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # The nibble of a word in which AWQ keeps each of its eight outputs.
FLOATS = ("F16", "BF16", "F32")


@dataclass(frozen=True)
class Module:
    """The tensors of one linear layer, by the last part of their names."""

    stored: StoredTensors
    name: str

    def shape(self, part: str) -> list[int] | None:
        """This is None if the layer has no such tensor."""
        return self.stored.shape(f"{self.name}.{part}")

    def map(self, part: str, shape: list[int], dtypes: tuple[str, ...]) -> Tensor:
        """Map a tensor, which must have this shape and one of these types."""
        return self.stored.map(f"{self.name}.{part}", shape, dtypes)


@dataclass(frozen=True)
class PackedLayer:
    """A layer in any of the formats. The functions give some outputs' unsigned values, with a byte for each."""

    bits: int
    codes: Callable[[Indices], Bytes]  # [outputs, K]
    zeros: Callable[[Indices], Bytes] | None  # [outputs, G]. Without them, the middle code is zero.
    scales: Tensor  # [N, G]
    group_of_input: Indices  # [K]
    is_scattered: bool = False  # Whether the checkpoint says that a group's inputs need not lie side by side.


def read_packed(module: Module, packing: Packing, shape: list[int], outputs: range, inputs: range) -> QuantizedWeight:
    """Some outputs and inputs of a weight of this shape."""
    layer = READERS[packing.method](module, packing, *shape)
    rows = np.arange(outputs.start, outputs.stop)
    group_of_input = layer.group_of_input
    groups = layer.scales.shape[1]
    if not 0 <= group_of_input.min() <= group_of_input.max() < groups:
        raise ModelLoadError(f"{module.name} has {groups} groups, but its g_idx names others")
    in_order = not layer.is_scattered and (np.diff(group_of_input) >= 0).all()
    sizes = np.bincount(group_of_input)
    # The kernels' scales each serve `unit` codes, so every group is padded to a multiple of that.
    unit = math.gcd(SUPERBLOCK, *sizes)
    if in_order and unit >= GROUP_SIZE:
        return _arrange(layer, rows, shape[1], unit, group_of_input[::unit], None).with_inputs(inputs)

    own_groups = group_of_input[inputs]
    if len(inputs) < shape[1] or unit < GROUP_SIZE:
        unit = GROUP_SIZE
    columns, group_of_unit = _sort_into_groups(own_groups, unit)
    if ".experts." in module.name and (len(inputs) < shape[1] or (sizes % unit).any()):
        # A layer's experts are stored as one, so each gets as many units as any order of the inputs could need.
        most_units = min(len(inputs) // unit + groups, int(np.ceil(sizes / unit).sum()), len(inputs))
        spare = most_units - len(group_of_unit)
        columns = np.pad(columns, (0, spare * unit), constant_values=-1)
        group_of_unit = np.pad(group_of_unit, (0, spare))
    weight = _arrange(layer, rows, len(inputs), unit, group_of_unit, inputs.start + columns.clip(0))
    return QuantizedWeight(weight.shape, weight.layout, weight.read, columns)


def _sort_into_groups(group_of_input: Indices, unit: int) -> tuple[Indices, Indices]:
    """Put each group's inputs side by side, and pad each group with -1 to whole units. Also give each unit's group.

    With units of 2, the groups [1, 0, 1, 1] give the columns [1, -1, 0, 2, 3, -1], whose units have groups [0, 1, 1].
    """
    counts = np.bincount(group_of_input)
    units = -(-counts // unit)  # This division rounds up.
    padding = units * unit - counts
    padding_before = padding.cumsum() - padding
    order = np.argsort(group_of_input, kind="stable")
    columns = np.full(units.sum() * unit, -1)
    columns[np.arange(len(order)) + padding_before[group_of_input[order]]] = order
    return columns, np.arange(len(counts)).repeat(units)


def _arrange(
    layer: PackedLayer, rows: Indices, inputs: int, unit: int, group_of_unit: Indices, order: Indices | None
) -> QuantizedWeight:
    """A weight whose codes are the layer's in this order, and in which each `unit` codes have one group's scale."""
    form = Format(layer.bits, has_offsets=layer.zeros is not None)
    # An fp32 holds any of the scales exactly, and also a 16-bit scale times a zero point.
    layout = Layout(form, len(group_of_unit) * unit, unit // GROUP_SIZE, np.float32)

    def read(some: slice) -> Quants:
        outputs = rows[some]
        scales = layer.scales[outputs].float().numpy()
        terms = [scales, -scales * layer.zeros(outputs)] if layer.zeros else [scales]
        codes = layer.codes(outputs)
        no_subscales = np.empty((len(outputs), layout.groups, 0), np.int8)
        return Quants(codes if order is None else codes[:, order], np.stack(terms, -1)[:, group_of_unit], no_subscales)

    return QuantizedWeight((len(rows), inputs), layout, read)


def _across_words(words: NDArray[np.int32], bits: int, places: Indices) -> Bytes:
    """Take some outputs' values from words that each hold several outputs: [N / P, X] -> [outputs, X]."""
    word, field = np.divmod(places, 32 // bits)
    shifts = (field * bits).astype(np.int32)[:, None]
    return (words[word] >> shifts).astype(np.uint8) & np.uint8(2**bits - 1)


def _along_words(words: NDArray[np.int32], bits: int, inputs: int, rows: Indices) -> Bytes:
    """Take some outputs' codes from words that each hold several inputs: [N, K / P] -> [outputs, K]."""
    return split_bytes(np.ascontiguousarray(words[rows]).view(np.uint8), bits)[:, :inputs]


def _signed_bytes(values: Tensor, rows: Indices) -> Bytes:
    return np.bitwise_xor(values.numpy()[rows].view(np.uint8), np.uint8(128))


def _matrix_shape(module: Module, part: str) -> list[int]:
    shape = module.shape(part)
    if shape is None or len(shape) != 2 or not all(shape):
        raise ModelLoadError(f"{module.name} is quantised, but has no matrix {part}")
    return shape


def _bits(module: Module, part: str, axis: int, codes: int) -> int:
    """The width at which so many codes fill this axis. A checkpoint may give some layers more bits than others."""
    return 8 if _matrix_shape(module, part)[axis] == math.ceil(codes / 4) else 4


def _even_groups(inputs: int, groups: int, group_size: int) -> Indices:
    """The last group may be short. A layer whose count of groups does not fit the config's size has its own."""
    if math.ceil(inputs / group_size) != groups:
        group_size = math.ceil(inputs / groups)
    return np.arange(inputs) // group_size


def _awq(module: Module, packing: Packing, outputs: int, inputs: int) -> PackedLayer:
    groups = _matrix_shape(module, "scales")[0]
    words = math.ceil(outputs / 8)
    codes = module.map("qweight", [inputs, words], ("I32",)).numpy().T
    zeros = module.map("qzeros", [groups, words], ("I32",)).numpy().T

    def unpack(packed: NDArray[np.int32]) -> Callable[[Indices], Bytes]:
        return lambda rows: _across_words(packed, 4, rows // 8 * 8 + AWQ_PLACES[rows % 8])

    scales = module.map("scales", [groups, outputs], FLOATS).T
    return PackedLayer(4, unpack(codes), unpack(zeros), scales, _even_groups(inputs, groups, packing.group_size or -1))


def _gptq(module: Module, packing: Packing, outputs: int, inputs: int) -> PackedLayer:
    groups = _matrix_shape(module, "scales")[0]
    bits = _bits(module, "qweight", 0, inputs)
    codes = module.map("qweight", [math.ceil(inputs * bits / 32), outputs], ("I32",)).numpy().T
    zeros = module.map("qzeros", [groups, math.ceil(outputs * bits / 32)], ("I32",)).numpy().T
    group_of_input = _even_groups(inputs, groups, packing.group_size or -1)
    if module.shape("g_idx"):
        group_of_input = module.map("g_idx", [inputs], ("I32",)).long().numpy()
    return PackedLayer(
        bits,
        partial(_along_words, codes, bits, inputs),
        lambda rows: _across_words(zeros, bits, rows) + np.uint8(packing.zero_bias) & np.uint8(2**bits - 1),
        module.map("scales", [groups, outputs], FLOATS).T,
        group_of_input,
        packing.reorders_inputs,
    )


def _compressed_tensors(module: Module, _: Packing, outputs: int, inputs: int) -> PackedLayer:
    groups = _matrix_shape(module, "weight_scale")[1]
    bits = _bits(module, "weight_packed", 1, inputs) if module.shape("weight_packed") else 8
    zeros = None
    if module.shape("weight_packed"):  # Each signed value is stored with the middle code added.
        words = module.map("weight_packed", [outputs, math.ceil(inputs * bits / 32)], ("I32",)).numpy()
        codes: Callable[[Indices], Bytes] = partial(_along_words, words, bits, inputs)
        if module.shape("weight_zero_point"):
            words = module.map("weight_zero_point", [math.ceil(outputs * bits / 32), groups], ("I32",)).numpy()
            zeros = partial(_across_words, words, bits)
    else:
        codes = partial(_signed_bytes, module.map("weight", [outputs, inputs], ("I8",)))
        if module.shape("weight_zero_point"):
            zeros = partial(_signed_bytes, module.map("weight_zero_point", [outputs, groups], ("I8",)))
    is_scattered = module.shape("weight_g_idx") is not None
    group_of_input = _even_groups(inputs, groups, -1)
    if is_scattered:
        group_of_input = module.map("weight_g_idx", [inputs], ("I32", "I64")).long().numpy()
    scales = module.map("weight_scale", [outputs, groups], FLOATS)
    return PackedLayer(bits, codes, zeros, scales, group_of_input, is_scattered)


READERS = {"awq": _awq, "gptq": _gptq, "compressed-tensors": _compressed_tensors}
