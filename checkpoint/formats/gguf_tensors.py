"""A GGUF file's tensors under the names that they have in the spec.

The names that architectures share are in `gguf_layouts.py`. A family's `GgufArchitecture` gives its own.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from vsgl.checkpoint.families.family import GgufArchitecture
from vsgl.checkpoint.formats.format import TensorLocation
from vsgl.checkpoint.formats.gguf_header import NATIVE_TYPES, GgufHeader
from vsgl.checkpoint.spec import ModelSpec, SelfAttentionSpec

NamedTensors = Iterator[tuple[str, TensorLocation]]

# These tensors hold a layer's experts one after another. Each maps to the matrices that it has for one expert.
EXPERT_STACKS = {
    "ffn_gate_exps.weight": ["gate_proj"],
    "ffn_up_exps.weight": ["up_proj"],
    "ffn_down_exps.weight": ["down_proj"],
    "ffn_gate_up_exps.weight": ["gate_proj", "up_proj"],
}
MAX_EXPERTS = 4096
# The converter's --fuse-qkv joins attention's three projections. A recurrent layer's own projection has the same name.
FUSED_QKV = {"attn_qkv.weight": "weight", "attn_qkv.bias": "bias"}
# A head for multi-token prediction is stored as one more block, which also has these.
MTP_NAMES = {
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}


def named_tensors(header: GgufHeader, architecture: GgufArchitecture, spec: ModelSpec) -> NamedTensors:
    """Each expert's weights are given apart, and so are a decoder's Q, K and V. An unknown tensor keeps its name."""
    layout = architecture.layout
    for name, tensor in header.tensors.items():
        block = re.fullmatch(r"blk\.(\d+)\.(.*)", name)
        if not block:
            if name in layout.matrices and len(tensor.shape) == 1:
                tensor = replace(tensor, shape=[1, *tensor.shape])
            yield _renamed(name, layout.outer_names), tensor
            continue
        number, own = block.groups()
        is_mtp = bool(spec.mtp and spec.mtp_layers) and int(number) == len(spec.layers)
        layer = "mtp.layers.0" if is_mtp else f"{layout.layers}.{number}"
        renamed = _renamed(own, layout.layer_names)
        if is_mtp and (of_head := _renamed(own, MTP_NAMES)) != own:
            yield of_head, tensor
        elif own in EXPERT_STACKS:
            yield from _split_experts(f"{layer}.mlp.experts", EXPERT_STACKS[own], tensor)
        elif renamed in FUSED_QKV and (attention := _attention_in(spec, int(number))):
            yield from _split_qkv(f"{layer}.self_attn", FUSED_QKV[own], tensor, attention)
        else:
            own, tensor = architecture.own_tensor(own, tensor) or (renamed, tensor)
            yield f"{layer}.{own}", tensor


def rounded_types(header: GgufHeader) -> list[str]:
    """The file's types that vsgl has no format for. Raises ValueError for one that `gguf` cannot dequantise either."""
    native = {name for name, _, _ in NATIVE_TYPES.values()}
    names = sorted({tensor.dtype for tensor in header.tensors.values()} - native)
    for name in names:
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize
        from numpy import uint8, zeros

        kind = GGMLQuantizationType[name]
        try:
            dequantize(zeros(GGML_QUANT_SIZES[kind][1], uint8), kind)
        except NotImplementedError:
            raise ValueError(f"it has tensors of the type {name}, which the gguf package cannot read") from None
    return names


def _renamed(name: str, stems: dict[str, str]) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stems.get(stem, stem) + dot + suffix


def _attention_in(spec: ModelSpec, layer: int) -> SelfAttentionSpec | None:
    """A file may have more blocks than the model has layers."""
    layers = [*spec.layers, *filter(None, [spec.mtp])]
    mixer = layers[layer].mixer if layer < len(layers) else None
    return mixer if isinstance(mixer, SelfAttentionSpec) else None


def _split_qkv(prefix: str, suffix: str, fused: TensorLocation, attention: SelfAttentionSpec) -> NamedTensors:
    widths = {"q_proj": attention.q_proj_width, "k_proj": attention.kv_width, "v_proj": attention.kv_width}
    if fused.shape[0] != (implied := sum(widths.values())):
        raise ValueError(f"the fused QKV of {prefix} has {fused.shape[0]} rows, but the header implies {implied}")
    start = fused.start
    for name, rows in widths.items():
        stop = start + (fused.stop - fused.start) * rows // fused.shape[0]
        yield f"{prefix}.{name}.{suffix}", replace(fused, start=start, stop=stop, shape=[rows, *fused.shape[1:]])
        start = stop


def _split_experts(prefix: str, weights: list[str], stack: TensorLocation) -> NamedTensors:
    if len(stack.shape) != 3 or stack.shape[0] > MAX_EXPERTS or stack.shape[1] % len(weights):
        raise ValueError(f"the tensor of {prefix} has the shape {stack.shape}")
    experts, outputs, inputs = stack.shape
    size = (stack.stop - stack.start) // (experts * len(weights))
    start = stack.start
    for expert in range(experts):
        for weight in weights:
            own = replace(stack, start=start, stop=start + size, shape=[outputs // len(weights), inputs])
            yield f"{prefix}.{expert}.{weight}.weight", own
            start += size
