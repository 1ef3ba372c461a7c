"""gpt-oss's experts in safetensors, under the names that they have in the spec.

A layer has one tensor for all its experts' gates and ups, whose outputs alternate, and one for their downs. In MXFP4
each has `_blocks` of codes and `_scales`. As floats they are transposed.
"""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np
from torch import Tensor

from vsgl.kernels.bit_fields import split_bytes
from vsgl.kernels.quantized_weight import GROUP_SIZE, Layout, QuantizedWeight, Quants
from vsgl.qwen3.sources.gguf_blocks import MXFP4, halved
from vsgl.qwen3.sources.source import Selection, as_index
from vsgl.qwen3.sources.stored import StoredTensors

NAME = re.compile(r"(.*\.experts)\.(?:(\d+)\.)?(gate|up|down)_proj\.(?:weight|bias)")


@dataclass(frozen=True)
class InterleavedExpert:
    """One expert's matrix, or all the experts' biases for one."""

    stored: StoredTensors
    stack: str  # The stored tensor's name, less any ending.
    experts: int
    expert: int | None
    outputs: slice

    @classmethod
    def find(cls, stored: StoredTensors, name: str, experts: int) -> Self | None:
        if not (found := NAME.fullmatch(name)) or f"{found[1]}.gate_up_proj_bias" not in stored:
            return None
        module, expert, part = found.groups()
        stack = f"{module}.{'down' if part == 'down' else 'gate_up'}_proj"
        outputs = slice(0, None, 1) if part == "down" else slice(int(part == "up"), None, 2)
        return cls(stored, stack, experts, None if expert is None else int(expert), outputs)

    def floats(self, shape: list[int], part: Selection) -> Tensor:
        if self.expert is None:
            biases = self.stored.map(f"{self.stack}_bias", [self.experts, self.outputs.step * shape[1]])
            return biases[:, self.outputs][as_index(part)]
        stack = self.stored.map(self.stack, [self.experts, shape[1], self.outputs.step * shape[0]])
        return stack[self.expert].T[self.outputs][as_index(part)].contiguous()

    def quantized(self, shape: list[int], outputs: range, inputs: range) -> QuantizedWeight | None:
        if self.expert is None or f"{self.stack}_blocks" not in self.stored:
            return None
        groups = [self.experts, self.outputs.step * shape[0], shape[1] // GROUP_SIZE]
        index = (self.expert, self.outputs)
        own = as_index((outputs,))
        codes = self.stored.map(f"{self.stack}_blocks", [*groups, GROUP_SIZE // 2], ("U8",))[index][own].numpy()
        scales = self.stored.map(f"{self.stack}_scales", groups, ("U8",))[index][own].numpy()

        def read(rows: slice) -> Quants:
            exponents = halved(scales[rows])[:, :, None]
            return Quants(split_bytes(codes[rows], 4), exponents, np.empty((*exponents.shape[:2], 0), np.int8))

        layout = Layout(MXFP4, shape[1], scale_type=np.uint8)
        return QuantizedWeight((len(outputs), shape[1]), layout, read).with_inputs(inputs)
