"""A tile's dot products of bytes on an ARM CPU that has i8mm.

Its instruction `smmla` multiplies eight inputs of two rows by eight weights of two columns, which is twice the work of
`sdot`. The integers are the same. It needs a column's eight weights side by side, so it pays only where a panel is
unpacked once for many rows, and can be put in that order meanwhile.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from vsgl.kernels.cpu.vector.emit import I8, I32_VECTOR, I64, LANES, emit_call, emit_join, emit_slice, i32_constants
from vsgl.kernels.cpu.vector.emit_int import I8_VECTOR


def emit_interleave(builder: Any, lines: Sequence[Any]) -> list[Any]:
    """Turn each two lines of [16 columns, 4 bytes] into two of [8 columns, 8 bytes]."""
    words = [builder.bitcast(line, I32_VECTOR) for line in lines]
    order = [column + LANES * line for column in range(LANES) for line in (0, 1)]
    return [
        builder.bitcast(builder.shuffle_vector(first, second, i32_constants(*half)), I8_VECTOR)
        for first, second in zip(words[::2], words[1::2], strict=True)
        for half in (order[:LANES], order[LANES:])
    ]


def emit_matrix_dots(builder: Any, starts: list[Any], inputs: list[Any], lines: Sequence[Any]) -> list[Any]:
    """For each row, add the products of its inputs and a panel's interleaved lines to its start.

    `starts` has a vector for each row, with one value in all its lanes, and `inputs` has each row's address.
    """
    registers = [emit_slice(builder, line, range(at, at + 16)) for line in lines for at in range(0, 64, 16)]
    last = len(inputs) - 1
    pairs = [(row, min(row + 1, last)) for row in range(0, len(inputs), 2)]  # An odd row is paired with itself.
    xs = [_load_pair(builder, inputs[first], inputs[second], len(lines) // 2) for first, second in pairs]
    # A square has the sums of two rows by two columns. The columns go outermost, so that a weight is loaded only once.
    squares: list[list[Any]] = [[] for _ in pairs]
    for columns in range(LANES // 2):
        for (first, second), x, own in zip(pairs, xs, squares, strict=True):
            square = builder.shuffle_vector(starts[first], starts[second], i32_constants(0, 0, LANES, LANES))
            for operands in zip(x, registers[columns :: LANES // 2], strict=True):
                square = emit_call(builder, "llvm.aarch64.neon.smmla.v4i32.v16i8", square.type, square, *operands)
            own.append(square)
    lanes = [i32_constants(*(at for at in range(2 * LANES) if at // 2 % 2 == row)) for row in (0, 1)]
    both_rows = [emit_join(builder, own) for own in squares]
    dots = [builder.shuffle_vector(both, both, own) for both in both_rows for own in lanes]
    return dots[: len(inputs)]


def _load_pair(builder: Any, first: Any, second: Any, steps: int) -> list[Any]:
    """A register for each step, with eight inputs of the first row and then eight of the second."""
    kind = ir.VectorType(I64, steps)
    rows = [builder.load(builder.bitcast(row, kind.as_pointer()), align=1) for row in (first, second)]
    pairs = [builder.shuffle_vector(*rows, i32_constants(step, steps + step)) for step in range(steps)]
    return [builder.bitcast(pair, ir.VectorType(I8, 16)) for pair in pairs]
