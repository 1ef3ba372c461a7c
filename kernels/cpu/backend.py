"""The kernel interface on the `cpu` backend: how each weight is stored, and which operation each kernel records."""

import sys
from collections.abc import Iterable, Iterator
from functools import partial, reduce
from typing import Any, cast

import numba
import torch
from torch import Tensor

from vsgl.kernels.cpu.cache import prune_other_versions
from vsgl.kernels.cpu.jit import Array
from vsgl.kernels.cpu.loading_threads import Job, LoadingThreads
from vsgl.kernels.cpu.memory import WeightMemory
from vsgl.kernels.cpu.ops import activations, pointwise
from vsgl.kernels.cpu.ops.float_panels import FloatPanels
from vsgl.kernels.cpu.ops.kv_cache import PagedCache
from vsgl.kernels.cpu.ops.linear import PackedMatrices, PackedMatrix
from vsgl.kernels.cpu.ops.quantized_panels import QuantizedPanels
from vsgl.kernels.cpu.ops.recurrence import StripedStatePool
from vsgl.kernels.cpu.ops.routing import SortedRoutes, add_expert_biases, scale_experts
from vsgl.kernels.cpu.plan.step_plan import Planner
from vsgl.kernels.cpu.vector.simd import array_type
from vsgl.kernels.cpu.vector.simd_int import fills_bytes
from vsgl.kernels.interface import AttentionSpec, DeltaHeads, Heads, Values
from vsgl.kernels.precision import Precision
from vsgl.kernels.quantized_weight import Part, Weight, runs_of, shape_of
from vsgl.kernels.routing import ExpertCounters, Routing
from vsgl.protocol.errors import ModelLoadError


class CpuKernels:
    backend = "cpu"
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, threads: int, precision: Precision, uses_amx: bool = False) -> None:
        """Only a process that has passed the check in `amx_check.py` may use AMX."""
        if sys.platform == "darwin":
            # On macOS, two OpenMP runtimes in one process can crash it. torch has loaded one already, so numba must
            # use its own thread pool. The choice counts only until `set_num_threads` first starts the threads.
            numba.config.THREADING_LAYER = "workqueue"
        prune_other_versions()
        self.planner = Planner(min(threads, numba.config.NUMBA_NUM_THREADS), uses_amx)
        self.run = self.planner.run
        self.release_scratch = self.planner.release_scratch
        numba.set_num_threads(self.planner.threads)
        torch.set_num_threads(1)
        self.memory = WeightMemory()
        self.precision = precision
        self.loaders = LoadingThreads(self.planner.threads)

    def native(self, tensor: Tensor) -> Array:
        return tensor.numpy()

    def matrix(self, weight: Weight, exact: bool = False, few_rows: bool = False) -> PackedMatrix:
        return PackedMatrix(self.matrices([weight], (1, *shape_of(weight)), exact, few_rows))

    def matrices(
        self, weights: Iterable[Weight], shape: tuple[int, int, int], exact: bool = False, few_rows: bool = False
    ) -> PackedMatrices:
        stored: list[Any] = []

        def chunk_jobs() -> Iterator[Job]:
            for matrix, weight in enumerate(weights):
                runs = runs_of(weight)
                if not stored:
                    stored.extend(self._new_panels(run, shape[0], exact, few_rows) for run in runs)
                if len(runs) != len(stored) or not all(map(_takes, stored, runs)):
                    raise ModelLoadError(
                        "the experts of one layer are quantised in different ways; use --backend torch"
                    )
                for panels, run in zip(stored, runs, strict=True):
                    yield from _packing_jobs(panels, matrix, run)

        self.loaders.run(chunk_jobs())
        stored = stored or [self._new_panels((torch.empty(shape[1:], dtype=torch.bfloat16),), 0, exact, few_rows)]
        return PackedMatrices(stored, shape, self.planner)

    def _new_panels(
        self, run: tuple[Part, ...], count: int, exact: bool, few_rows: bool
    ) -> FloatPanels | QuantizedPanels:
        inputs = self.precision.inputs
        first = run[0]
        shape = (count, *shape_of(run))
        if isinstance(first, Tensor):
            dtype = self.precision.weights or reduce(torch.promote_types, [cast(Tensor, part).dtype for part in run])
            input_type = inputs.bf16_weights if dtype == torch.bfloat16 and not exact else torch.float32
            return FloatPanels(shape, dtype, self.memory, array_type(input_type))
        input_type = inputs.byte_weights if fills_bytes(first.layout.format) else inputs.narrow_weights
        if inputs.widens_to_bf16 and not few_rows:
            input_type = torch.bfloat16
        return QuantizedPanels(shape, first, self.memory, array_type(input_type))

    def kv_cache(self, spec: AttentionSpec, pages: int) -> PagedCache:
        return PagedCache(spec, pages, self.planner)

    def state_pool(self, layers: int, slots: int, heads: DeltaHeads) -> StripedStatePool:
        return StripedStatePool(layers, slots, heads, self.planner)

    def expert_counters(self, experts: int) -> ExpertCounters:
        return ExpertCounters(experts)

    def route(self, logits: Values, routing: Routing) -> SortedRoutes:
        return SortedRoutes(logits, routing)

    def take_rows(self, x: Values, which: Values) -> Values:
        return self.run(pointwise.take_rows, x, which)

    def add_bias(self, x: Values, bias: Values) -> Values:
        return self.run(pointwise.add_bias, x, bias)

    def multiply(self, x: Values, factors: Values) -> Values:
        return self.run(pointwise.multiply, x, factors)

    def add_expert_biases(self, x: Values, counts: Values, biases: Values) -> Values:
        return self.run(add_expert_biases, x, counts, biases)

    def scale_experts(self, x: Values, counts: Values, scales: Values) -> Values:
        return self.run(scale_experts, x, counts, scales)

    def soft_cap(self, x: Values, cap: float) -> Values:
        return self.run(activations.soft_cap, x, cap)

    def norm(self, x: Values, weight: Values, eps: float) -> Values:
        return self.run(pointwise.norm, x, weight, eps)

    def layer_norm(self, x: Values, weight: Values, bias: Values, eps: float) -> Values:
        return self.run(pointwise.layer_norm, x, weight, bias, eps)

    def norm_and_rope(self, qkv: Values, heads: Heads, rotation: Values, norms: Values | None, eps: float) -> Values:
        return self.run(pointwise.norm_and_rope, qkv, heads, rotation, norms, eps)

    def swiglu(self, x: Values) -> Values:
        return self.run(activations.glu, x, activations.SWIGLU)

    def geglu(self, x: Values) -> Values:
        return self.run(activations.glu, x, activations.GEGLU)

    def clamped_swiglu(self, x: Values) -> Values:
        return self.run(activations.glu, x, activations.CLAMPED_SWIGLU)

    def gelu(self, x: Values, tanh: bool) -> Values:
        return self.run(activations.gelu, x, tanh)

    def sigmoid_gate(self, x: Values, gate: Values) -> Values:
        return self.run(activations.sigmoid_gate, x, gate)

    def gated_norm(self, x: Values, gate: Values, weight: Values, eps: float) -> Values:
        return self.run(pointwise.gated_norm, x, gate, weight, eps)


def _takes(panels: FloatPanels | QuantizedPanels, run: tuple[Part, ...]) -> bool:
    return shape_of(run) == (panels.outputs, panels.inputs) and panels.takes(run[0])


def _packing_jobs(panels: Any, matrix: int, run: tuple[Part, ...]) -> Iterator[Job]:
    """Each part goes straight to its own outputs of the matrix, so fusing weights copies nothing."""
    first_output = 0
    for part in run:
        for rows in panels.chunks(part):
            yield partial(panels.pack, matrix, first_output, part, rows)
        first_output += part.shape[0]
