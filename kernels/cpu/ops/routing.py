"""Routing tokens to experts inside the step plan: top-k, a counting sort by expert, and the copies there and back.

A route is one token's choice of one expert, and its number is token * top_k + choice. The sort gives each route a row,
so that an expert's rows lie together for the grouped GEMM.
"""

from typing import NamedTuple

import numpy as np

from vsgl.kernels.cpu.jit import Array, Pointer, operation
from vsgl.kernels.cpu.plan.recording import BY_ROW, GatheredRows, Value, checked
from vsgl.kernels.cpu.vector.simd import LANES, first_lanes, fma, lane, load_first, reduce_sum, splat, store_first
from vsgl.kernels.cpu.vector.simd_math import exp
from vsgl.kernels.routing import Routing


class Choices(NamedTuple):
    """Each route's expert and weight. Both are [tokens, top k]."""

    experts: Pointer
    weights: Pointer
    top_k: int


class Sorting(NamedTuple):
    """The state of the counting sort, and its results."""

    local_ids: Pointer  # Each expert's number on this rank. Other ranks' experts all have the number `held`.
    held: int
    next_rows: Pointer
    counts: Pointer
    row_of_route: Pointer  # It is negative for a route to another rank.
    route_of_row: Pointer


class SortedRoutes:
    def __init__(self, logits: Value, routing: Routing) -> None:
        recording = logits.recording
        self.tokens, experts = logits.shape
        self.routes = self.tokens * routing.top_k
        chosen = recording.empty(self.routes, dtype=np.int64)
        self.choices = Choices(chosen, recording.empty(self.routes), routing.top_k)
        recording.add(_choose_experts, self.tokens, (logits, experts, int(routing.normalize), self.choices), BY_ROW)

        held = len(routing.held)
        local_ids = np.full(experts, held)
        local_ids[routing.held] = range(held)
        self.counts = recording.empty(held, dtype=np.int64)
        self.sorting = Sorting(
            local_ids,
            held,
            next_rows=recording.empty(held + 1, dtype=np.int64),
            counts=self.counts,
            row_of_route=recording.empty(self.routes, dtype=np.int64),
            route_of_row=recording.empty(self.routes, dtype=np.int64),
        )
        load = checked(routing.counters.load.numpy(), experts, dtype=np.int64)
        recording.add(_sort_routes, 1, (chosen, self.routes, self.sorting, load))

    def dispatch(self, x: Value) -> GatheredRows:
        return GatheredRows(checked(x, self.tokens, x.shape[1]), self.routes, self._gather)

    def _gather(self, x: Value) -> Value:
        y = x.recording.empty(self.routes, x.shape[1], dtype=x.dtype)
        arguments = (x, self.sorting.route_of_row, self.choices.top_k, y, x.shape[1])
        x.recording.add(_dispatch, self.routes, arguments, BY_ROW, reads_other_rows=True)
        return y

    def combine(self, outputs: Value) -> Value:
        width = outputs.shape[1]
        y = outputs.recording.empty(self.tokens, width)
        arguments = (checked(outputs, self.routes, width), self.sorting.row_of_route, self.choices, y, width)
        outputs.recording.add(_combine, self.tokens, arguments, BY_ROW, reads_other_rows=True)
        return y


def add_expert_biases(x: Value, counts: Value | Array, biases: Value | Array) -> Value:
    return _record_by_expert(x, counts, checked(biases, len(counts), x.shape[1]), multiplies=False)


def scale_experts(x: Value, counts: Value | Array, scales: Value | Array) -> Value:
    return _record_by_expert(x, counts, checked(scales, len(counts)), multiplies=True)


def _record_by_expert(x: Value, counts: Value | Array, table: Value | Array, multiplies: bool) -> Value:
    rows, width = x.shape
    experts = len(checked(counts, len(counts), dtype=np.int64))
    x.recording.add(_by_expert, rows, (checked(x, rows, width), width, counts, experts, table, int(multiplies)), BY_ROW)
    return x


@operation
def _by_expert(
    row: int, _thread: int, x: Pointer, width: int, counts: Pointer, experts: int, table: Pointer, multiplies: int
) -> None:
    """Multiply a row by its expert's factor, or add its bias. The rows after the last expert's are left alone."""
    own = x + row * width
    end = 0
    for expert in range(experts):
        end += counts[expert]
        if row < end:
            for i in range(0, width, LANES):
                values = load_first(own, i, width - i)
                if multiplies:
                    values = values * splat(table[expert])
                else:
                    values = values + load_first(table, expert * width + i, width - i)
                store_first(own, i, values, width - i)
            return


@operation
def _choose_experts(
    token: int, _thread: int, all_logits: Pointer, experts: int, normalize: int, choices: Choices
) -> None:
    top_k = choices.top_k
    logits = all_logits + token * experts
    chosen = choices.experts + token * top_k
    weights = choices.weights + token * top_k
    # This is an insertion sort that keeps only the best. It gives distinct experts even if the logits are NaN.
    for expert in range(experts):
        place = min(expert, top_k)
        while place and logits[expert] > logits[chosen[place - 1]]:
            if place < top_k:
                chosen[place] = chosen[place - 1]
            place -= 1
        if place < top_k:
            chosen[place] = expert

    peak = splat(logits[chosen[0]])
    totals = splat(0.0)
    for i in range(0, experts, LANES):
        totals = totals + first_lanes(exp(load_first(logits, i, experts - i) - peak), experts - i, splat(0.0))
    total = reduce_sum(totals)
    chosen_total = total * np.float32(0)  # It starts as NaN if any logit is one, so that the token's request fails.
    for choice in range(top_k):
        weights[choice] = lane(exp(splat(logits[chosen[choice]]) - peak), 0)
        chosen_total += weights[choice]
    for choice in range(top_k):
        weights[choice] /= chosen_total if normalize else total


@operation
def _sort_routes(_task: int, _thread: int, chosen: Pointer, routes: int, sorting: Sorting, load: Pointer) -> None:
    for expert in range(sorting.held):
        sorting.counts[expert] = 0
    for route in range(routes):
        load[chosen[route]] += 1
        if sorting.local_ids[chosen[route]] < sorting.held:
            sorting.counts[sorting.local_ids[chosen[route]]] += 1
    sorting.next_rows[0] = 0
    for expert in range(sorting.held):
        sorting.next_rows[expert + 1] = sorting.next_rows[expert] + sorting.counts[expert]
    for route in range(routes):
        expert = sorting.local_ids[chosen[route]]
        row = sorting.next_rows[expert]
        sorting.next_rows[expert] += 1
        sorting.route_of_row[row] = route
        sorting.row_of_route[route] = row if expert < sorting.held else -1


@operation
def _dispatch(row: int, _thread: int, x: Pointer, route_of_row: Pointer, top_k: int, y: Pointer, width: int) -> None:
    token = route_of_row[row] // top_k
    source = x + token * width
    target = y + row * width
    for i in range(width):
        target[i] = source[i]


@operation
def _combine(
    token: int, _thread: int, x: Pointer, row_of_route: Pointer, choices: Choices, y: Pointer, width: int
) -> None:
    for i in range(0, width, LANES):
        total = splat(0.0)
        for route in range(token * choices.top_k, (token + 1) * choices.top_k):
            if row_of_route[route] >= 0:
                output = load_first(x, row_of_route[route] * width + i, width - i)
                total = fma(splat(choices.weights[route]), output, total)
        store_first(y, token * width + i, total, width - i)
