"""Reading an adapter's matrices, and putting their rows and columns in the order that the base checkpoint has.

The adapter and the base may each be in either format. A matrix of an unexpected shape is left as it is, for the loader
to refuse.
"""

from itertools import chain

import numpy as np
import torch
from torch import Tensor

from vsgl.checkpoint.adapters.stored import StoredAdapter
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.formats.format import TensorLocation
from vsgl.checkpoint.spec import DeltaNetSpec
from vsgl.protocol.errors import ModelLoadError
from vsgl.qwen3.loader.delta_net import grouped_rows
from vsgl.qwen3.loader.lora import Adapter
from vsgl.qwen3.sources.stored import FLOATS

Pairs = dict[str, tuple[Tensor, Tensor]]


def read_adapter(name: str, stored: StoredAdapter, base: Checkpoint) -> Adapter:
    pairs = {module: (_read(pair.a), _read(pair.b) * pair.scale) for module, pair in stored.pairs.items()}
    for module, (a, b) in pairs.items():
        if not (a.isfinite().all() and b.isfinite().all()):
            raise ModelLoadError(f"the adapter {name} has weights that are not finite in {module}; its training failed")
    if stored.conventions.interleaved_qk:  # A base's rows are put back as they are read.
        pairs = _without_interleaving(pairs, base.spec.attention_mixers[0].head_dim)
    for delta_net in base.spec.recurrent_mixers[:1]:
        pairs = _taken_apart(pairs, delta_net)
        if (to_tiled := base.format.conventions.tiled_value_heads) != stored.conventions.tiled_value_heads:
            pairs = _with_value_heads_reordered(pairs, delta_net, to_tiled)
    return Adapter(name, stored.digest, pairs)


def _read(tensor: TensorLocation) -> Tensor:
    data = np.fromfile(tensor.path, np.uint8, count=tensor.stop - tensor.start, offset=tensor.start)
    if tensor.dtype in FLOATS:
        return torch.from_numpy(data).view(FLOATS[tensor.dtype]).view(tensor.shape).float()
    from gguf import GGMLQuantizationType, dequantize  # It is slow to import.

    return torch.from_numpy(dequantize(data, GGMLQuantizationType[tensor.dtype])).view(tensor.shape)


def _without_interleaving(pairs: Pairs, head_dim: int) -> Pairs:
    result = dict(pairs)
    for module, (a, b) in pairs.items():
        if module.endswith((".q_proj", ".k_proj")) and len(b) % head_dim == 0:
            result[module] = a, b.view(-1, head_dim // 2, 2, len(a)).transpose(1, 2).reshape(b.shape)
    return result


def _taken_apart(pairs: Pairs, spec: DeltaNetSpec) -> Pairs:
    """Gated DeltaNet's fused projections become two each, which share their A."""
    q, k, v, z = (list(chain(*rows)) for rows in grouped_rows(spec, spec.key_dim, spec.value_dim))
    _, _, beta, alpha = (list(chain(*rows)) for rows in grouped_rows(spec, 0, 1))
    # Each part's rows of B. Qwen3-Next groups them by key head, and newer GGUF files have one part after the other.
    channels = len(q + k + v)
    fused = {
        "in_proj_qkvz": {"in_proj_qkv": q + k + v, "in_proj_z": z},
        "in_proj_ba": {"in_proj_b": beta, "in_proj_a": alpha},
        "in_proj_qkv_z": {"in_proj_qkv": [*range(channels)], "in_proj_z": [*range(channels, channels + len(z))]},
        "in_proj_b_a": {"in_proj_b": [*range(len(beta))], "in_proj_a": [*range(len(beta), 2 * len(beta))]},
    }
    result = dict(pairs)
    for module, (a, b) in pairs.items():
        layer, _, own = module.rpartition(".")
        parts = {f"{layer}.{part}": rows for part, rows in fused.get(own, {}).items()}
        if len(b) == sum(map(len, parts.values())) and not parts.keys() & result.keys():
            del result[module]
            result |= {part: (a, b[rows]) for part, rows in parts.items()}
    return result


def _with_value_heads_reordered(pairs: Pairs, spec: DeltaNetSpec, to_tiled: bool) -> Pairs:
    """Hugging Face lists each key head's value heads together. Tiled heads have one of each key head in turn."""
    tiled = torch.arange(spec.value_heads).view(spec.key_heads, -1).T.flatten()
    heads = tiled if to_tiled else tiled.argsort()
    values = torch.arange(spec.value_width).view(spec.value_heads, -1)[heads].flatten()
    channels = torch.cat([torch.arange(2 * spec.key_width), 2 * spec.key_width + values])
    rows = {"in_proj_qkv": channels, "in_proj_z": values, "in_proj_b": heads, "in_proj_a": heads}
    result = dict(pairs)
    for module, (a, b) in pairs.items():
        own = module.rpartition(".linear_attn.")[2]
        if own in rows and len(b) == len(rows[own]):
            result[module] = a, b[rows[own]]
        elif own == "out_proj" and a.shape[1] == len(values):
            result[module] = a[:, values], b
    return result
