"""Qwen3.5, 3.6 and 3.8, the hybrids: most layers have Gated DeltaNet in place of attention.

Their attention has a gate, RoPE turns only a part of each head, the norms are zero-centred, and a shared expert stands
beside the others. A vision tower comes with them. The defaults here are those of transformers.
"""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from vsgl.checkpoint.config.decoder import MAX_LAYERS, read_decoder
from vsgl.checkpoint.config.encoder import EncoderConfig, with_vision
from vsgl.checkpoint.config.keys import check_switches
from vsgl.checkpoint.config.rope import without_nulls
from vsgl.checkpoint.config.sampling import published
from vsgl.checkpoint.families.family import Family, GgufArchitecture, GgufProjector, prefix_of
from vsgl.checkpoint.formats.format import Conventions, TensorLocation
from vsgl.checkpoint.formats.gguf_header import GgufHeader, trained_dtype
from vsgl.checkpoint.spec import DeltaNetSpec, LayerSpec, MlpSpec, ModelSpec, VisionSpec
from vsgl.protocol.validation import JsonObject

OWN_ROPE_KEYS = ("partial_rotary_factor", "mrope_section", "mrope_interleaved")
TOWER_DEFAULTS = {"hidden_size": 1152, "intermediate_size": 4304, "hidden_act": "gelu_pytorch_tanh"}
TOWER_SWITCHES = {"in_channels": 3, "deepstack_visual_indexes": []}
TOWER_LAYER_NAMES = {
    "attention.qkv": "attn.qkv",
    "attention.output": "attn.proj",
    "attention.norm": "norm1",
    "ffn.up": "mlp.linear_fc1",
    "ffn.down": "mlp.linear_fc2",
    "ffn.norm": "norm2",
}
# These are the published models' settings. The sizes are the least and the most pixels in an image.
IMAGE_PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "size": {"shortest_edge": 2**16, "longest_edge": 2**24},
}

GGUF_KEYS = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
# These are read too, but not through a table.
OTHER_GGUF_KEYS = ("ssm.inner_size", "rope.dimension_count", "attention.recurrent_layers", "full_attention_interval")
GGUF_TENSORS = {
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "attn_qkv_gate": "linear_attn.in_proj_qkv_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta_alpha": "linear_attn.in_proj_b_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
# llama.cpp gives the first two names. The others are in Ollama's files, which keep most of transformers' names.
GGUF_TOWER_TENSORS = {
    "mm.0": "projector.up",
    "mm.2": "projector.down",
    "v.patch_embed": "patches",
    "v.pos_embed": "positions",
    "v.merger.norm": "norm",
    "v.merger.linear_fc1": "projector.up",
    "v.merger.linear_fc2": "projector.down",
}
GGUF_SECTION_KEYS = ("rope.dimension_sections", "rope.mrope_section", "mrope_sections")


class HybridConfig(BaseModel):
    """What the config has beyond Qwen3's."""

    model_config = ConfigDict(frozen=True)

    layer_types: tuple[Literal["linear_attention", "full_attention"], ...] = ()
    full_attention_interval: PositiveInt = 4  # This is used if there are no `layer_types`.
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: int = Field(default=32, gt=0, le=4096)
    linear_key_head_dim: int = Field(default=128, gt=0, multiple_of=16)
    linear_value_head_dim: int = Field(default=128, gt=0, multiple_of=16)
    linear_conv_kernel_dim: Literal[4] = 4
    output_gate_type: Literal["swish", "silu"] = "silu"  # These are two names for one function.
    shared_expert_intermediate_size: PositiveInt = 512
    partial_rotary_factor: float = Field(default=0.25, gt=0, le=1)
    mrope_section: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] = (11, 11, 10)

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_key_heads does not divide linear_num_value_heads")
        return self

    def recurrent_layers(self, count: int) -> list[bool]:
        """For each of so many layers, whether it has Gated DeltaNet."""
        recurrent = [kind == "linear_attention" for kind in self.layer_types]
        if not recurrent:
            recurrent = [(number + 1) % self.full_attention_interval != 0 for number in range(count)]
        if len(recurrent) != count:
            raise ValueError(f"layer_types has {len(recurrent)} entries, but num_hidden_layers is {count}")
        if all(recurrent):
            raise ValueError("a model with no full_attention layer is not supported")
        return recurrent


class TowerConfig(EncoderConfig):
    num_hidden_layers: int = Field(default=27, gt=0, le=MAX_LAYERS, validation_alias="depth")
    num_attention_heads: PositiveInt = Field(default=16, validation_alias="num_heads")
    layer_norm_eps: PositiveFloat = 1e-6
    patch_size: PositiveInt = 16
    spatial_merge_size: PositiveInt = 2
    temporal_patch_size: PositiveInt = 2
    num_position_embeddings: PositiveInt = 2304
    rope_theta: PositiveFloat = 10000.0
    image_token_id: NonNegativeInt = 248056


def read_config(raw: JsonObject) -> ModelSpec:
    """A published checkpoint has a vision tower too, and the decoder's keys are then in `text_config`."""
    given = without_nulls(raw)
    outer = {key: given[key] for key in ("model_type", "tie_word_embeddings") if key in given}
    text = given | without_nulls(given.get("text_config", {})) | outer | {"norm_topk_prob": True}
    return with_vision(read_hybrid(text), raw, read_vision)


def read_hybrid(raw: JsonObject) -> ModelSpec:
    hybrid, rest = _split_config(raw)
    config = read_decoder(rest, head_dim=256)
    rotary_dim = int(config.head_dim * hybrid.partial_rotary_factor)
    if rotary_dim % 2 or not rotary_dim:
        raise ValueError(f"partial_rotary_factor gives RoPE {rotary_dim} of a head's elements, and not pairs")
    attention = config.attention(qk_norm=True, gated=True)
    delta_net = DeltaNetSpec(
        key_heads=hybrid.linear_num_key_heads,
        value_heads=hybrid.linear_num_value_heads,
        key_dim=hybrid.linear_key_head_dim,
        value_dim=hybrid.linear_value_head_dim,
    )
    shared_expert = MlpSpec(hybrid.shared_expert_intermediate_size)
    layers = [
        LayerSpec(delta_net if is_recurrent else attention, config.mlp(number, shared_expert))
        for number, is_recurrent in enumerate(hybrid.recurrent_layers(config.num_hidden_layers))
    ]
    spec = config.spec(layers, rotary_dim=rotary_dim, zero_centered_norms=True)
    return replace(spec, mtp=LayerSpec(attention, layers[-1].mlp), mrope_section=hybrid.mrope_section)


def read_vision(raw: JsonObject) -> VisionSpec:
    given = without_nulls(raw["vision_config"] | {"image_token_id": raw.get("image_token_id")})
    check_switches(given, TOWER_SWITCHES)
    tower = TowerConfig.model_validate(TOWER_DEFAULTS | given | given.get("rope_parameters", {}))
    return VisionSpec(
        stack=tower.stack(norm_first=True),
        patch_size=tower.patch_size,
        merge_size=tower.spatial_merge_size,
        position_side=math.isqrt(tower.num_position_embeddings),
        image_token_id=tower.image_token_id,
        processor=IMAGE_PROCESSOR | {"patch_size": tower.patch_size, "merge_size": tower.spatial_merge_size},
        frames=tower.temporal_patch_size,
        rope_theta=tower.rope_theta,
        has_mlp_projector=True,
    )


def tensor_names(stored: Collection[str]) -> dict[str, str]:
    tower = prefix_of("patch_embed.proj.weight", stored) or "model.visual."
    return TOWER_LAYER_NAMES | {
        "mtp.": f"{prefix_of('mtp.fc.weight', stored)}mtp.",
        "vision.layers": f"{tower}blocks",
        "vision.patches": f"{tower}patch_embed.proj",
        "vision.positions": f"{tower}pos_embed",
        "vision.norm": f"{tower}merger.norm",
        "vision.projector.up": f"{tower}merger.linear_fc1",
        "vision.projector.down": f"{tower}merger.linear_fc2",
    }


def _split_config(raw: JsonObject) -> tuple[HybridConfig, JsonObject]:
    """Returns the family's own settings, and the rest of the config as a Qwen3 would spell it."""
    rest = dict(raw)
    own = dict(rest)
    for key in ("rope_parameters", "rope_scaling"):
        if key in rest:
            own |= without_nulls({name: rest[key].get(name) for name in OWN_ROPE_KEYS})
            rest[key] = {name: value for name, value in rest[key].items() if name not in OWN_ROPE_KEYS}
    hybrid = HybridConfig.model_validate(own)
    if rest.get("num_experts") and not rest.get("intermediate_size"):  # Every layer then has experts.
        rest |= {"intermediate_size": hybrid.shared_expert_intermediate_size}
    return hybrid, {key: value for key, value in rest.items() if key not in ("layer_types", *OWN_ROPE_KEYS)}


def _gguf_config(header: GgufHeader, config: JsonObject) -> JsonObject:
    own = {name: header.required(key) for key, name in GGUF_KEYS.items()}
    own["linear_value_head_dim"] = header.required("ssm.inner_size") // max(1, own["linear_num_value_heads"])
    own["partial_rotary_factor"] = header.required("rope.dimension_count") / max(1, config["head_dim"])
    own["full_attention_interval"] = header.optional("full_attention_interval")
    if sections := next(filter(None, map(header.optional, GGUF_SECTION_KEYS)), None):
        own["mrope_section"] = sections[:3]  # llama.cpp has a fourth axis, which these models do not use.
    recurrent = header.optional("attention.recurrent_layers", [])
    kv_heads = header.optional("attention.head_count_kv")
    if isinstance(kv_heads, list) and 0 in kv_heads:  # Ollama's files say it in this way.
        recurrent = [not count for count in kv_heads]
    layer_types = ["linear_attention" if one else "full_attention" for one in recurrent]
    own["layer_types"] = layer_types[: config["num_hidden_layers"]]
    if matrix := header.tensors.get("blk.0.ssm_out.weight"):  # The first layer then has no attention to tell the type.
        own["dtype"] = trained_dtype(matrix)
    return own


def gguf_tensor(name: str, tensor: TensorLocation) -> tuple[str, TensorLocation] | None:
    stem, dot, suffix = name.partition(".")
    if stem == "ssm_dt":  # Some files end this name with ".bias", and some do not.
        return "linear_attn.dt_bias", tensor
    if stem not in GGUF_TENSORS:
        return None
    # Two tensors have an axis of length one, which GGUF leaves out.
    if stem == "ssm_conv1d":
        tensor = replace(tensor, shape=[*tensor.shape[:-1], 1, *tensor.shape[-1:]])
    if stem == "ffn_gate_inp_shexp" and len(tensor.shape) == 1:
        tensor = replace(tensor, shape=[1, *tensor.shape])
    return GGUF_TENSORS[stem] + dot + suffix, tensor


def _gguf_vision(header: GgufHeader, config: JsonObject) -> VisionSpec:
    """The header's epsilon is left out, since the converter writes the decoder's there."""
    tower = config | {
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "spatial_merge_size": header.optional("vision.spatial_merge_size"),
        "rope_theta": header.optional("vision.rope.freq_base"),
    }
    vision = read_vision(tower | {"vision_config": tower})
    size = {
        "shortest_edge": header.optional("vision.image_min_pixels") or header.optional("vision.shortest_edge"),
        "longest_edge": header.optional("vision.image_max_pixels") or header.optional("vision.longest_edge"),
    }
    return replace(vision, processor=vision.processor | {"size": vision.processor["size"] | without_nulls(size)})


PROJECTOR = GgufProjector(
    "qwen3vl_merger",
    architectures=("qwen35", "qwen35moe"),
    image_token="<|image_pad|>",
    read_vision=_gguf_vision,
    outer_names=GGUF_TOWER_TENSORS,
    layer_names={theirs: ours for ours, theirs in TOWER_LAYER_NAMES.items()},
)
DENSE_GGUF = GgufArchitecture(
    "qwen35",
    model_type="qwen3_5",
    conventions=Conventions(norms_include_one=True, decay_is_rate=True, tiled_value_heads=True),
    has_layers_without_heads=True,
    own_config=_gguf_config,
    own_keys=(*GGUF_KEYS, *OTHER_GGUF_KEYS),
    own_tensor=gguf_tensor,
)
FAMILY = Family(
    model_types=("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
    read_config=read_config,
    gguf=(DENSE_GGUF, replace(DENSE_GGUF, name="qwen35moe", model_type="qwen3_5_moe", has_experts=True)),
    projector=PROJECTOR,
    tensor_names=tensor_names,
    sampling=published("Qwen3.5", temperature=1.0, top_k=20, top_p=0.95),
)
