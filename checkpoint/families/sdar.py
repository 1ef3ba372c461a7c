"""SDAR, a diffusion model. It is Qwen3, trained further to attend in both directions within a block."""

from vsgl.checkpoint.config.decoder import read_decoder, usual_switches_but
from vsgl.checkpoint.families.family import Family
from vsgl.checkpoint.spec import DiffusionSpec, ModelSpec
from vsgl.protocol.validation import JsonObject


def read_config(raw: JsonObject) -> ModelSpec:
    config = read_decoder(raw, usual_switches_but("is_causal"), head_dim=128)
    diffusion = DiffusionSpec(
        full_attention=False,
        block_length=config.block_size or 4,
        mask_token_id=config.mask_token_id,
        mask_token="<|MASK|>",
    )
    return config.spec(config.layers(config.attention(qk_norm=True)), diffusion=diffusion)


FAMILY = Family(model_types=("sdar",), read_config=read_config)
