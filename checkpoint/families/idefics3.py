"""SmolVLM and Idefics3: a Llama behind SigLIP's vision tower. An image is cut into square tiles of a fixed size."""

from dataclasses import replace

from pydantic import PositiveInt

from vsgl.checkpoint.config.decoder import read_decoder
from vsgl.checkpoint.config.encoder import EncoderConfig, with_vision
from vsgl.checkpoint.config.keys import check_switches
from vsgl.checkpoint.config.rope import without_nulls
from vsgl.checkpoint.families.family import Family, GgufProjector
from vsgl.checkpoint.formats.gguf_header import GgufHeader
from vsgl.checkpoint.spec import ModelSpec, VisionSpec
from vsgl.protocol.validation import JsonObject

# The defaults in this file are transformers'.
TEXT_DEFAULTS = {"num_attention_heads": 32, "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 11008}
# Published configs have these keys, which no code reads.
UNUSED_KEYS = ("rope_interleaved", "pixel_shuffle_factor")
TOWER_DEFAULTS = {
    "num_hidden_layers": 12,
    "hidden_size": 1152,
    "num_attention_heads": 16,
    "intermediate_size": 3072,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
TENSOR_NAMES = {
    "model.": "model.text_model.",
    "vision.layers": "model.vision_model.encoder.layers",
    "vision.patches": "model.vision_model.embeddings.patch_embedding",
    "vision.positions": "model.vision_model.embeddings.position_embedding",
    "vision.norm": "model.vision_model.post_layernorm",
    "vision.projector.down": "model.connector.modality_projection.proj",
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.output": "self_attn.out_proj",
    "attention.norm": "layer_norm1",
    "ffn.up": "mlp.fc1",
    "ffn.down": "mlp.fc2",
    "ffn.norm": "layer_norm2",
}


class TowerConfig(EncoderConfig):
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 32
    scale_factor: PositiveInt = 2
    image_token_id: PositiveInt = 128257


def read_config(raw: JsonObject) -> ModelSpec:
    text = {key: value for key, value in without_nulls(raw["text_config"]).items() if key not in UNUSED_KEYS}
    check_switches(text, {"model_type": "llama"})
    outer = {key: raw[key] for key in ("model_type", "dtype", "torch_dtype", "quantization_config") if raw.get(key)}
    config = read_decoder(TEXT_DEFAULTS | text | outer | {"tie_word_embeddings": bool(raw.get("tie_word_embeddings"))})
    return with_vision(config.spec(config.layers(config.attention())), raw, read_vision)


def read_vision(raw: JsonObject) -> VisionSpec:
    outer = {key: raw.get(key) for key in ("scale_factor", "image_token_id")}
    given = without_nulls(raw["vision_config"] | outer)
    check_switches(given, {"num_channels": 3})
    tower = TowerConfig.model_validate(TOWER_DEFAULTS | given)
    if tower.image_size % (tower.patch_size * tower.scale_factor):
        raise ValueError("image_size is no multiple of patch_size times scale_factor")
    processor = {
        "image_processor_type": "Idefics3ImageProcessor",
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "size": {"longest_edge": 4 * tower.image_size},
        "max_image_size": {"longest_edge": tower.image_size},
    }
    return VisionSpec(
        stack=tower.stack(norm_first=True),
        patch_size=tower.patch_size,
        merge_size=tower.scale_factor,
        position_side=tower.image_size // tower.patch_size,
        image_token_id=tower.image_token_id,
        processor=processor,
    )


def _gguf_vision(header: GgufHeader, config: JsonObject) -> VisionSpec:
    tower = config | {
        "image_size": header.required("vision.image_size"),
        "layer_norm_eps": header.optional("vision.attention.layer_norm_epsilon"),
        "scale_factor": header.required("vision.projector.scale_factor"),
    }
    vision = read_vision(tower | {"vision_config": tower})
    longest_edge = header.optional("vision.preproc_image_size") or vision.processor["size"]["longest_edge"]
    return replace(vision, processor=vision.processor | {"size": {"longest_edge": longest_edge}})


FAMILY = Family(
    model_types=("idefics3", "smolvlm"),
    read_config=read_config,
    # In GGUF the language model is a plain Llama.
    projector=GgufProjector("idefics3", ("llama",), "<image>", _gguf_vision, {"mm.model.fc": "projector.down"}),
    tensor_names=lambda _: TENSOR_NAMES,
)
