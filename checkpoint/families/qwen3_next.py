"""Qwen3-Next and Qwen3-Coder-Next. They have Qwen3.5's arithmetic, with a flat config and no vision tower.

Gated DeltaNet's projections are fused, and grouped by key head. `qwen3/loader/delta_net.py` takes them apart.
"""

from dataclasses import replace

from vsgl.checkpoint.config.rope import without_nulls
from vsgl.checkpoint.config.sampling import published
from vsgl.checkpoint.families import qwen3_5
from vsgl.checkpoint.families.family import Family
from vsgl.checkpoint.formats.format import Conventions, TensorLocation
from vsgl.checkpoint.spec import ModelSpec
from vsgl.protocol.validation import JsonObject

DEFAULTS: JsonObject = {"norm_topk_prob": True, "num_experts_per_tok": 10, "moe_intermediate_size": 512}
# Only older files have the first. Newer ones have it taken apart, as Qwen3.5's do.
GGUF_TENSORS = {"ssm_in.weight": "linear_attn.in_proj_qkvz.weight", "ssm_ba.weight": "linear_attn.in_proj_ba.weight"}


def read_config(raw: JsonObject) -> ModelSpec:
    return qwen3_5.read_hybrid(DEFAULTS | without_nulls(raw))


def _gguf_tensor(name: str, tensor: TensorLocation) -> tuple[str, TensorLocation] | None:
    return (GGUF_TENSORS[name], tensor) if name in GGUF_TENSORS else qwen3_5.gguf_tensor(name, tensor)


GGUF = replace(
    qwen3_5.DENSE_GGUF,
    name="qwen3next",
    model_type="qwen3_next",
    has_experts=True,
    conventions=Conventions(norms_include_one=True, decay_is_rate=True),
    own_tensor=_gguf_tensor,
)
FAMILY = Family(
    model_types=("qwen3_next",),
    read_config=read_config,
    gguf=(GGUF,),
    sampling=published("Qwen3-Next", temperature=0.6, top_k=20, top_p=0.95),
)
