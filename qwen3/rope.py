"""RoPE: how fast each pair of a head's elements turns with the position, and how that is scaled for long contexts."""

import math

import numpy as np
import torch
from torch import Tensor

from vsgl.checkpoint.config.rope import RopeConfig
from vsgl.kernels.batch import Indices


class RotaryEmbedding:
    def __init__(
        self, rope: RopeConfig, dim: int, divisors: Tensor | float = 1, section: tuple[int, int, int] | None = None
    ) -> None:
        """A GGUF file gives Llama 3's scaling and Gemma 4's as `divisors`, with one for each frequency."""
        frequencies = 1.0 / rope.rope_theta ** (torch.arange(0, dim, 2).float() / dim) / divisors
        frequencies[int(rope.partial_rotary_factor * dim // 2) :] = 0
        share = _stretched_share(rope, frequencies).clamp(0, 1)
        self.frequencies = (frequencies / rope.factor * share + frequencies * (1 - share)).numpy()
        # In M-RoPE a token has a time, a row and a column, and this says which of them turns each pair.
        self.axes = np.zeros(dim // 2, np.int64)
        for axis, count in enumerate(section[1:] if section else (), 1):
            self.axes[axis : 3 * count : 3] = axis
        self.scale = 1.0
        if rope.rope_type == "yarn":
            growth = 0.1 * math.log(max(1, rope.factor))
            self.scale = rope.attention_factor or (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)

    def __call__(self, positions: Indices) -> Tensor:
        """[tokens, dim]: the cosines, then the sines. `positions` is [tokens], or for M-RoPE [tokens, 3]."""
        by_pair = positions[:, self.axes] if positions.ndim == 2 else positions[:, None]
        # The angles are rounded to fp32, as they were in training.
        angles = (by_pair.astype(np.float32) * self.frequencies).astype(np.float64)
        rotation = np.hstack([np.cos(angles), np.sin(angles)]) * self.scale
        return torch.from_numpy(rotation.astype(np.float32))


def _stretched_share(rope: RopeConfig, frequencies: Tensor) -> Tensor:
    """How much of each frequency is divided by `factor`: none at 0 or less, all at 1 or more, and a blend between."""
    length = rope.original_max_position_embeddings
    dim = 2 * len(frequencies)
    if rope.rope_type == "llama3":
        turns = frequencies * length / (2 * math.pi)
        return (rope.high_freq_factor - turns) / (rope.high_freq_factor - rope.low_freq_factor)
    if rope.rope_type == "yarn":
        # Find the indices of the frequencies that make beta_fast and beta_slow turns over the original length.
        low, high = (
            dim * math.log(length / (2 * math.pi * turns)) / (2 * math.log(rope.rope_theta))
            for turns in (rope.beta_fast, rope.beta_slow)
        )
        if rope.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, dim - 1)
        return (torch.arange(len(frequencies)) - low) / max(high - low, 0.001)
    return torch.full_like(frequencies, rope.rope_type != "default")
