"""The step plan: a recording of the model's kernels, as a table of operations that one compiled call runs.

A `Plan` gives each of a recording's values a place in one arena, and turns its operations into a table for
`work_stealing.py`. The plan serves every later call with the same shapes, and the `Planner` keeps those used last.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vsgl.kernels.cpu.jit import Array, Constant, address_of
from vsgl.kernels.cpu.memory import aligned
from vsgl.kernels.cpu.plan.recording import Argument, HostCall, Recording, Stage, Value, Variable
from vsgl.kernels.cpu.plan.work_stealing import ADDRESS, COLUMNS, run_table
from vsgl.kernels.cpu.vector.target import CACHE_LINE

# A plan is for one number of tokens. It has about 20 operations for each layer, which take about 300 bytes each.
KEPT_OPERATIONS = 100_000


class Plan:
    """A recording that is ready to run.

    Each cell of the table is an offset from a base. Base 0 is zero, for integers and for arrays that never move, such
    as weights. The others are known only when the plan runs: the arena, the inputs, the output, and the variables.
    """

    def __init__(self, recording: Recording, inputs: list[Value], output: Value) -> None:
        self.threads = recording.threads
        self.checks = recording.checks
        self.constants: list[int | Array] = []  # This keeps alive the arrays whose addresses are in the table.
        self.output = output
        self.outside = {value: Variable() for value in [*inputs, output]}
        self.inputs = [self.outside[value] for value in inputs]
        self.arena = Variable()
        self.places, self.arena_bytes = _place_values(recording.stages, self.outside)
        self.bases = {Variable(0): 0}
        # Each region runs in parallel up to the next call to Python. It is given as the bounds of its stages.
        regions = [[0]]
        self.host_calls: list[HostCall | None] = []
        rows: list[list[int]] = []
        for stage in recording.stages:
            if isinstance(stage, HostCall):
                self.host_calls.append(stage)
                regions.append([len(rows)])
                continue
            rows += [self._row(function, stage.tasks, arguments) for function, arguments in stage.operations]
            regions[-1].append(len(rows))
        self.host_calls.append(None)
        self.regions = [np.array(bounds) for bounds in regions]
        self.base_numbers, self.offsets = np.array(rows, np.int64).reshape(-1, 2, COLUMNS).transpose(1, 0, 2).copy()
        # The recording takes several times the memory of the table, and only what Python reads is needed again.
        self.places = {value: self.places.get(value, 0) for call in self.host_calls if call for value in call.values}
        recording.stages.clear()

    def _row(self, function: Any, tasks: int | Variable, arguments: Sequence[Argument]) -> list[int]:
        """An operation's row of the table: the base of each column, and then the offset of each."""
        row = [0] * (2 * COLUMNS)
        contents = [one.content if isinstance(one, Variable) else one for one in arguments]
        kinds = tuple(one if isinstance(one, Constant) else getattr(one, "dtype", None) for one in contents)
        for column, cell in enumerate([address_of(function, kinds), tasks, *arguments], ADDRESS):
            if isinstance(cell, Value):
                row[COLUMNS + column] = self.places.get(cell, 0)
                cell = self.outside.get(cell, self.arena)
            if isinstance(cell, Variable):
                row[column] = self.bases.setdefault(cell, len(self.bases))
            elif not isinstance(cell, Constant):
                row[COLUMNS + column] = _as_integer(cell)
                self.constants.append(cell)
        return row

    def run(self, inputs: list[Array], arena: Array) -> Array:
        output = self.outside[self.output]
        try:
            output.content = aligned(self.output.nbytes, np.empty).view(self.output.dtype).reshape(self.output.shape)
            self.arena.content = arena
            for variable, array in zip(self.inputs, inputs, strict=True):
                variable.content = array
            bases = np.array([_as_integer(variable.content) for variable in self.bases])
            table = bases[self.base_numbers] + self.offsets
            for stage_bounds, call in zip(self.regions, self.host_calls, strict=True):
                run_table(table, stage_bounds, self.threads)
                for check in self.checks:
                    check()
                if call:
                    self._array(call.y)[:] = call.function(torch.from_numpy(self._array(call.x))).numpy()
            return self._array(self.output)
        finally:  # A plan that is kept must not keep a step's memory too.
            for variable in [self.arena, *self.outside.values()]:
                variable.content = 0

    def _array(self, value: Value) -> Array:
        if value in self.outside:
            return np.asarray(self.outside[value].content)
        return np.ndarray(value.shape, value.dtype, self.arena.content, self.places[value])


def _as_integer(argument: int | Array) -> int:
    return argument if isinstance(argument, int) else argument.ctypes.data


def _place_values(stages: list[Stage | HostCall], outside: dict[Value, Variable]) -> tuple[dict[Value, int], int]:
    """Give each value an offset in the arena, and return those and the arena's size.

    After the last stage that uses a value, its place goes to the next value of the same size. Every layer makes values
    of the same few sizes, so the arena is about as large as one layer's, and stays in the CPU's caches.
    """
    uses = [dict.fromkeys(value for value in stage.values if value not in outside) for stage in stages]
    last_use = {value: number for number, values in enumerate(uses) for value in values}
    places: dict[Value, int] = {}
    free: defaultdict[int, list[int]] = defaultdict(list)
    size = 0
    for number, values in enumerate(uses):
        for value in values:
            if value in places:
                continue
            if free[value.nbytes]:
                places[value] = free[value.nbytes].pop()
            else:
                places[value] = size
                size += value.nbytes + -value.nbytes % CACHE_LINE
        for value in values:
            if last_use[value] == number:
                free[value.nbytes].append(places[value])
    return places, size


class Planner:
    """Runs functions of values, and keeps the plans that were used last."""

    def __init__(self, threads: int, uses_amx: bool = False) -> None:
        self.threads = threads
        self.uses_amx = uses_amx
        self.plans: OrderedDict[Hashable, Plan] = OrderedDict()
        self.operations = 0  # How many all the plans have together.
        # A large chunk's arena has hundreds of MB, and the system would clear each page of a new one in every step.
        self.spare_arena: Array | None = None

    def run(self, function: Callable[..., Value], *arguments: Any) -> Any:
        """Call a function that is made of kernels. Given values it only records, as part of a larger plan.

        Given tensors or arrays it returns a tensor. The function itself then runs only once for each set of shapes and
        other arguments, so it must depend on nothing else but variables.
        """
        if any(isinstance(argument, Value) for argument in arguments):
            return function(*arguments)
        arrays = {i: np.ascontiguousarray(x) for i, x in enumerate(arguments) if isinstance(x, Tensor | np.ndarray)}
        key = (function, *((arrays[i].shape, arrays[i].dtype) if i in arrays else x for i, x in enumerate(arguments)))
        if key not in self.plans:
            self.plans[key] = self._record(function, arguments, arrays)
            self.operations += len(self.plans[key].offsets)
        plan = self.plans[key]
        self.plans.move_to_end(key)
        while self.operations > KEPT_OPERATIONS:
            _, oldest = self.plans.popitem(last=False)
            self.operations -= len(oldest.offsets)
        arena = self._take_arena(plan.arena_bytes)
        output = plan.run(list(arrays.values()), arena)
        self.spare_arena = arena
        return torch.from_numpy(output)

    def release_scratch(self) -> None:
        self.spare_arena = None

    def _take_arena(self, size: int) -> Array:
        """While a plan has the spare arena there is none, so a plan that it runs through Python gets its own."""
        arena = self.spare_arena if self.spare_arena is not None and len(self.spare_arena) >= size else None
        self.spare_arena = None  # One that is too small is freed before the next is made.
        return aligned(size, np.empty) if arena is None else arena

    def _record(self, function: Callable[..., Value], arguments: Sequence[Any], arrays: dict[int, Array]) -> Plan:
        recording = Recording(self.threads, self.uses_amx)
        inputs = {i: Value(recording, array.shape, array.dtype) for i, array in arrays.items()}
        output = function(*(inputs.get(i, argument) for i, argument in enumerate(arguments)))
        return Plan(recording, list(inputs.values()), output)
