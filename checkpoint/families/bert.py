"""BERT, and RoBERTa and XLM-RoBERTa, which count their positions from past the padding token's id.

These are MiniLM, e5, bge and their rerankers.
"""

from collections.abc import Collection

from vsgl.checkpoint.config.encoder import TextEncoderConfig, text_encoder_spec
from vsgl.checkpoint.config.keys import check_switches
from vsgl.checkpoint.config.rope import without_nulls
from vsgl.checkpoint.families.family import Family, GgufArchitecture, prefix_of
from vsgl.checkpoint.formats.gguf_layouts import encoder_layout
from vsgl.checkpoint.spec import ModelSpec, TextEncoderSpec
from vsgl.protocol.validation import JsonObject

SWITCHES = {"position_embedding_type": "absolute", "is_decoder": False, "add_cross_attention": False}
LAYER_NAMES = {
    "attention.query": "attention.self.query",
    "attention.key": "attention.self.key",
    "attention.value": "attention.self.value",
    "attention.output": "attention.output.dense",
    "attention.norm": "attention.output.LayerNorm",
    "ffn.up": "intermediate.dense",
    "ffn.down": "output.dense",
    "ffn.norm": "output.LayerNorm",
}


def read_config(raw: JsonObject) -> ModelSpec:
    raw = {"hidden_act": "gelu"} | without_nulls(raw)
    check_switches(raw, SWITCHES)
    config = TextEncoderConfig.model_validate(raw)
    first_position = 0 if raw["model_type"] == "bert" else raw.get("pad_token_id", 1) + 1
    stack = config.stack(norm_first=False)
    encoder = TextEncoderSpec(stack, config.type_vocab_size, config.max_position_embeddings, first_position)
    return text_encoder_spec(raw, config, encoder)


def tensor_names(stored: Collection[str]) -> dict[str, str]:
    """A model with a head has the encoder's tensors under a name such as `bert.`. RoBERTa's head has its own pooler."""
    body = prefix_of("embeddings.word_embeddings.weight", stored)
    is_roberta_head = "classifier.out_proj.weight" in stored
    return LAYER_NAMES | {
        "encoder.layers": f"{body}encoder.layer",
        "encoder.words": f"{body}embeddings.word_embeddings",
        "encoder.positions": f"{body}embeddings.position_embeddings",
        "encoder.token_types": f"{body}embeddings.token_type_embeddings",
        "encoder.norm": f"{body}embeddings.LayerNorm",
        "encoder.pooler": "classifier.dense" if is_roberta_head else f"{body}pooler.dense",
        "encoder.classifier": "classifier.out_proj" if is_roberta_head else "classifier",
    }


FAMILY = Family(
    model_types=("bert", "roberta", "xlm-roberta"),
    read_config=read_config,
    # The converter drops the positions that RoBERTa never uses, which makes a BERT of it.
    gguf=(GgufArchitecture("bert", model_type="bert", layout=encoder_layout(position_embd="encoder.positions")),),
    tensor_names=tensor_names,
)
