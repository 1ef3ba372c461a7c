"""Quantised weights on their way from a checkpoint to a backend, which can be sliced and fused as they are.

GGUF, AWQ, GPTQ, compressed-tensors and our own rounding all store a weight as a small integer, its code, and give each
group of neighbouring inputs a scale. They differ in how the bits are laid out. So each reader brings its own layout to
one common form, `Quants`, which loses nothing. A backend then packs that for its kernels, or widens it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vsgl.kernels.batch import Indices
from vsgl.kernels.bit_fields import WORD_CODES, Places, byte_places, gather_codes

GROUP_SIZE = 32  # This many consecutive inputs share a scale, or half as many at 2, 3 and 6 bits.
SUPERBLOCK = 256  # No scale serves more inputs than this, so a row can be cut at any multiple of it.
CHUNK_WEIGHTS = 2**19  # A weight is read in chunks of about this size, which stay in the CPU's cache.


@dataclass(frozen=True)
class Format:
    """What a kernel must know to turn a code into a weight, which is `scale * level + offset`."""

    bits: int  # From 2 to 6, or 8.
    has_offsets: bool = False
    # If so, a scale is the product of its superblock's float and its group's signed byte. So is an offset.
    has_subscales: bool = False
    table: tuple[int, ...] = ()  # The levels of a 3- or 4-bit format in which they are not evenly spaced.

    @property
    def group_size(self) -> int:
        return GROUP_SIZE // 2 if self.bits in (2, 3, 6) else GROUP_SIZE

    @property
    def terms(self) -> int:
        """How many numbers describe a group: its scale, and perhaps its offset."""
        return 1 + self.has_offsets

    @property
    def has_nibble_subscales(self) -> bool:
        """At 2 bits, a group's two subscales are unsigned, and share a byte. The scale's is the low nibble."""
        return self.bits == 2

    @property
    def subscale_bytes(self) -> int:
        return 1 if self.has_nibble_subscales else self.terms * self.has_subscales

    @property
    def levels(self) -> NDArray[np.float32]:
        """What each code stands for. Without offsets or a table, the middle code is zero."""
        first = 0 if self.has_offsets else -(2 ** (self.bits - 1))
        return np.array(self.table or range(first, first + 2**self.bits), np.float32)


@dataclass(frozen=True)
class Quants:
    """Some rows of a quantised weight. The last axis of the scales has the scale, and then any offset."""

    codes: NDArray[np.uint8]  # [rows, bytes], with a byte for each weight unless there are `places`.
    scales: NDArray[Any]  # [rows, superblocks, terms]
    subscales: NDArray[np.int8]  # [rows, groups, the format's `subscale_bytes`]
    places: Places | None = None  # Where the codes lie among a row's bytes, if they are still as a file packed them.

    def code_places(self) -> Places:
        return byte_places(self.codes.shape[1]) if self.places is None else self.places

    def code_bytes(self, bits: int) -> NDArray[np.uint8]:
        """[rows, depth], with a byte for each weight."""
        if self.places is None:
            return self.codes
        words = np.empty((len(self.codes), len(self.places)), np.uint32)
        gather_codes(np.ascontiguousarray(self.codes), self.places, bits, words)
        return words.view(np.uint8)


@dataclass(frozen=True)
class Layout:
    """All that two weights must have in common to be stored as one."""

    format: Format
    depth: int  # The codes in a row. It is a multiple of `GROUP_SIZE`, so there may be more codes than inputs.
    span: int = 1  # The groups in a superblock, which is a power of two.
    scale_type: type = np.float16  # A uint8 stands for a power of two, and is the exponent field of that fp32.

    @property
    def groups(self) -> int:
        return self.depth // self.format.group_size

    @property
    def superblocks(self) -> int:
        return math.ceil(self.groups / self.span)

    @np.errstate(all="ignore")  # A scale that is not finite reaches the logits, and is reported there.
    def dequantize(self, quants: Quants) -> NDArray[np.float32]:
        """[rows, depth]"""
        form = self.format
        scales = quants.scales
        if self.scale_type is np.uint8:
            scales = (scales.astype(np.uint32) << 23).view(np.float32)
        scales = scales.astype(np.float32).repeat(self.span, axis=1)[:, : self.groups]
        if form.has_nibble_subscales:
            scales *= np.concatenate([quants.subscales, quants.subscales >> 4], axis=2) & 15
        elif form.has_subscales:
            scales *= quants.subscales
        rows = len(scales)
        weights = form.levels.take(quants.code_bytes(form.bits)).reshape(rows, self.groups, form.group_size)
        weights *= scales[:, :, :1]
        if form.has_offsets:
            weights += scales[:, :, 1:]
        return weights.reshape(rows, self.depth)


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix that is read a few rows at a time, when a backend asks for them. It is never whole in memory."""

    shape: tuple[int, int]  # (outputs, inputs)
    layout: Layout
    read: Callable[[slice], Quants]
    # The input that each code of a row multiplies, or -1 for none. Without this, code k multiplies input k.
    columns: Indices | None = None

    def chunks(self, unit: int = 1) -> list[slice]:
        return cut_rows(self.shape[0], self.layout.depth, unit)

    def with_inputs(self, inputs: range) -> Self:
        """Keep the groups that these inputs lie in. Their codes for other inputs stay too, and multiply nothing."""
        assert self.columns is None
        if len(inputs) == self.shape[1]:
            return self
        old = self.layout
        start = inputs.start // GROUP_SIZE * GROUP_SIZE
        depth = math.ceil((inputs.stop - start) / GROUP_SIZE) * GROUP_SIZE if inputs else 0
        first_group = start // old.format.group_size
        # A cut inside a superblock makes all superblocks smaller, and each gets a copy of the scale that it had.
        layout = replace(old, depth=depth, span=math.gcd(old.span, first_group))
        superblocks = (first_group + np.arange(layout.superblocks) * layout.span) // old.span

        def read(rows: slice) -> Quants:
            whole = self.read(rows)
            subscales = whole.subscales[:, first_group : first_group + layout.groups]
            places = whole.code_places()[start // WORD_CODES : (start + depth) // WORD_CODES]
            return Quants(whole.codes, whole.scales[:, superblocks], subscales, places)

        columns = None
        if start != inputs.start:
            columns = np.arange(start, start + depth) - inputs.start
            columns[(columns < 0) | (columns >= len(inputs))] = -1
        return replace(self, shape=(self.shape[0], len(inputs)), layout=layout, read=read, columns=columns)


Part = Tensor | QuantizedWeight
# A linear layer's weight of [outputs, inputs]. A tuple has weights to fuse, such as Q, K and V, in order of output.
Weight = Part | tuple[Part, ...]


def parts_of(weight: Weight) -> tuple[Part, ...]:
    return weight if isinstance(weight, tuple) else (weight,)


def shape_of(weight: Weight) -> tuple[int, int]:
    parts = parts_of(weight)
    return sum(part.shape[0] for part in parts), parts[0].shape[1]


def cut_rows(rows: int, depth: int, unit: int) -> list[slice]:
    """Cut a matrix's rows into chunks, each of which starts at a multiple of `unit`."""
    size = math.ceil(CHUNK_WEIGHTS / max(1, depth) / unit) * unit
    return [slice(first, min(first + size, rows)) for first in range(0, rows, size)]


def runs_of(weight: Weight) -> list[tuple[Part, ...]]:
    """The parts of a weight, in runs of neighbours that are so alike that a backend can store them as one matrix."""
    runs: list[tuple[Part, ...]] = []
    for part in parts_of(weight):
        if runs and _are_alike(runs[-1][0], part):
            runs[-1] += (part,)
        else:
            runs.append((part,))
    return runs


def _are_alike(first: Part, second: Part) -> bool:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return isinstance(first, Tensor) and isinstance(second, Tensor)
    return first.layout == second.layout and first.columns is None and second.columns is None


def in_input_order(weights: NDArray[np.float32], columns: Indices | None, inputs: int) -> Tensor:
    """Dequantised rows of [rows, depth] as [rows, inputs]."""
    if columns is None:
        return torch.from_numpy(weights[:, :inputs])
    return torch.from_numpy(weights[:, np.argsort(columns)[len(columns) - inputs :]])


def widen(weight: Weight) -> Tensor:
    """The weight as floats. One that is a tensor already is returned as it is."""
    if isinstance(weight, Tensor):
        return weight
    if isinstance(weight, tuple):
        return torch.cat([widen(part) for part in weight])
    result = torch.empty(weight.shape)
    for rows in weight.chunks():
        result[rows] = in_input_order(weight.layout.dequantize(weight.read(rows)), weight.columns, weight.shape[1])
    return result
