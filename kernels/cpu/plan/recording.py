"""Recording a step: what the `cpu` kernels do when the model calls them.

A call from Python costs as much as a small kernel, and so does waking the threads. A step has hundreds of kernels. So
the kernels compute nothing when they are called. They take and return a `Value`, which has a shape but no memory yet,
and add their operations to a `Recording`. `step_plan.py` then makes that into a table that one compiled call runs.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from torch import Tensor

from vsgl.kernels.cpu.jit import Array, Constant, Pointer, operation
from vsgl.kernels.cpu.plan.system import MAX_ARGUMENTS
from vsgl.kernels.cpu.vector.simd import LANES, load_first, store_first

BY_ROW = "row"  # The `split` of an operation whose task i reads and writes only row i of its values.
# The `split` of an operation with a task for each KV head of each token. A task also has that head's query heads.
BY_KV_HEAD = "kv head"


@dataclass(eq=False)
class Variable:
    """An argument that may change between two runs of a plan: an integer, or an array of one type."""

    content: Any = 0


class Value:
    """An array that will exist when the plan runs."""

    def __init__(self, recording: "Recording", shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.recording = recording
        self.shape = shape
        self.dtype = np.dtype(dtype)
        self.nbytes = math.prod(shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __add__(self, other: "Value") -> "Value":
        y = self.recording.empty(*self.shape)
        self.recording.add(_add, len(y), (self, checked(other, *self.shape), y, y.shape[1]), BY_ROW)
        return y

    def map_rows(self, convert: Callable[["Value"], "Value"]) -> "Value":
        """Apply a function that treats each row alone. This is here so that a GEMM can take `GatheredRows` too."""
        return convert(self)

    def on_host(self, function: Callable[[Tensor], Tensor]) -> "Value":
        """Leave the parallel region at this point, to call a Python function that keeps the shape of its argument."""
        y = self.recording.empty(*self.shape)
        self.recording.stages.append(HostCall(function, self, y))
        return y


class GatheredRows:
    """Copies of some of a value's rows, which are made only once it is known in what form they are wanted.

    A token goes to several experts. So its inputs are rounded once, and only the narrow result is copied.
    """

    def __init__(self, source: Value, rows: int, gather: Callable[[Value], Value]) -> None:
        self.source = source
        self.gather = gather
        self.recording = source.recording
        self.shape = (rows, source.shape[1])
        self.dtype = source.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def map_rows(self, convert: Callable[[Value], Value]) -> Value:
        return self.gather(convert(self.source))


Inputs = Value | GatheredRows  # What a GEMM can multiply.


@operation
def _add(row: int, _thread: int, x: Pointer, other: Pointer, y: Pointer, width: int) -> None:
    end = (row + 1) * width
    for i in range(row * width, end, LANES):
        store_first(y, i, load_first(x, i, end - i) + load_first(other, i, end - i), end - i)


def checked(x: Any, *shape: int, dtype: DTypeLike = np.float32) -> Any:
    """Operations check no bounds, so a kernel checks the shape and the type of each value or array that it is given."""
    if x.shape != shape or x.dtype != dtype:
        raise ValueError(f"expected {np.dtype(dtype)} of shape {shape}, got {x.dtype} of shape {x.shape}")
    return x


Argument = int | Constant | Array | Value | Variable


class Scratch(NamedTuple):
    """Memory for an operation's own use. A thread's part starts at `floats + thread * size`."""

    floats: Pointer
    size: int


@dataclass
class Stage:
    """Operations that run with no barrier between them. Each task calls them all in turn."""

    tasks: int | Variable
    split: str | None
    operations: list[tuple[Any, Sequence[Argument]]]

    @property
    def values(self) -> list[Value]:
        return [one for _, arguments in self.operations for one in arguments if isinstance(one, Value)]


@dataclass
class HostCall:
    function: Callable[[Tensor], Tensor]
    x: Value
    y: Value

    @property
    def values(self) -> list[Value]:
        return [self.x, self.y]


@dataclass
class Recording:
    threads: int
    uses_amx: bool = False
    stages: list[Stage | HostCall] = field(default_factory=list)
    checks: set[Callable[[], None]] = field(default_factory=set)  # An operation cannot raise, so these do it after.

    def empty(self, *shape: int, dtype: DTypeLike = np.float32) -> Value:
        return Value(self, shape, dtype)

    def scratch(self, size: int) -> Scratch:
        return Scratch(self.empty(self.threads, size), size)

    def add(
        self,
        function: Any,
        tasks: int | Variable,
        arguments: Sequence[Argument | tuple[Argument, ...]],
        split: str | None = None,
        reads_other_rows: bool = False,
    ) -> None:
        """Record `function(task, thread, *arguments)` for each task. It gets each array or value as a pointer.

        Arguments that belong together may be a named tuple, if the function's parameter is annotated with its class.

        `split` names the way in which the tasks divide the values. If two operations in a row divide them alike, each
        task of the second reads only what the same task of the first wrote. So they are fused into one stage. An
        operation that `reads_other_rows` divides only its output in that way, and starts a stage.
        """
        flat: list[Argument] = []
        for argument in arguments:
            if isinstance(argument, tuple):
                flat += argument
            else:
                flat.append(argument)
        assert len(flat) <= MAX_ARGUMENTS
        last = self.stages[-1] if self.stages else None
        if split and not reads_other_rows and isinstance(last, Stage) and (last.split, last.tasks) == (split, tasks):
            last.operations.append((function, flat))
        else:
            self.stages.append(Stage(tasks, split, [(function, flat)]))
