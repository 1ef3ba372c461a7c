"""A GGUF file's tensors under the names that they have in the spec.

The names here are those that architectures share. A family's `GgufArchitecture` gives its own.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from vsgl.checkpoint.families.family import GgufArchitecture
from vsgl.checkpoint.formats.format import TensorLocation
from vsgl.checkpoint.formats.gguf_header import NATIVE_TYPES, GgufHeader
from vsgl.checkpoint.spec import ModelSpec, SelfAttentionSpec

NamedTensors = Iterator[tuple[str, TensorLocation]]

YES_NO_HEAD = "cls.output.weight"  # A reranker's file keeps only the head's rows for "yes" and "no", under this name.
OUTER_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
}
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


def named_tensors(header: GgufHeader, architecture: GgufArchitecture, spec: ModelSpec) -> NamedTensors:
    """Each expert's weights are given apart, and so are Q, K and V. An unknown tensor keeps its name."""
    for name, tensor in header.tensors.items():
        block = re.fullmatch(r"blk\.(\d+)\.(.*)", name)
        if not block:
            yield _renamed(name, OUTER_NAMES), tensor
            continue
        number, own = block.groups()
        layer = f"model.layers.{number}"
        if own in EXPERT_STACKS:
            yield from _split_experts(f"{layer}.mlp.experts", EXPERT_STACKS[own], tensor)
        elif own in FUSED_QKV and (attention := _attention_in(spec, int(number))):
            yield from _split_qkv(f"{layer}.self_attn", FUSED_QKV[own], tensor, attention)
        else:
            own, tensor = architecture.own_tensor(own, tensor) or (_renamed(own, LAYER_NAMES), tensor)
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
    stem, dot, suffix = name.partition(".")
    return stems.get(stem, stem) + dot + suffix


def _attention_in(spec: ModelSpec, layer: int) -> SelfAttentionSpec | None:
    """A file may have more blocks than the model has layers."""
    mixer = spec.layers[layer].mixer if layer < len(spec.layers) else None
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
