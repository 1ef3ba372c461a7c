"""What the GGUF files of all decoders have in common, and what those of all encoders have.

A family's `GgufArchitecture` chooses one of these layouts, and adds its own keys and tensors to it.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial

from vsgl.checkpoint.formats.gguf_header import GgufHeader
from vsgl.protocol.validation import JsonObject

YES_NO_HEAD = "cls.output.weight"  # A decoder that reranks keeps only the head's rows for "yes" and "no", as this.
TOKEN_TYPE_COUNT = "tokenizer.ggml.token_type_count"  # Every encoder's file has this key, and no decoder's does.


@dataclass(frozen=True)
class GgufLayout:
    required_keys: dict[str, str]  # From a key of the architecture to the one in `config.json`.
    config: Callable[[GgufHeader], JsonObject]  # This gives the rest of the config, or refuses the file.
    layers: str  # The spec's name for `blk`.
    outer_names: dict[str, str]  # From a module's name in the file to its name in the spec.
    layer_names: dict[str, str]  # The same, within a block.
    harmless_keys: tuple[str, ...] = ()
    matrices: tuple[str, ...] = ()  # If one of these has a single row, a file may store it as a vector.

    def with_names(self, layer_names: dict[str, str], outer_names: dict[str, str] | None = None) -> "GgufLayout":
        outer_names = self.outer_names | (outer_names or {})
        return replace(self, layer_names=self.layer_names | layer_names, outer_names=outer_names)


def _decoder_config(header: GgufHeader) -> JsonObject:
    if YES_NO_HEAD in header.tensors and (labels := header.optional("classifier.output_labels")) != ["yes", "no"]:
        raise ValueError(f"that is a classifier with the labels {labels!r:.80}; vsgl knows only yes and no")
    # A missing head means a tied one, except in an embedder's file, which never has a head.
    return {"tie_word_embeddings": "output.weight" not in header.tensors and not header.optional("pooling_type")}


DECODER = GgufLayout(
    required_keys={"attention.layer_norm_rms_epsilon": "rms_norm_eps"},
    config=_decoder_config,
    layers="model.layers",
    outer_names={"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"},
    layer_names={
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
    },
)


def encoder_layout(**own_names: str) -> GgufLayout:
    """`own_names` are the family's further modules outside the layers."""
    outer_names = own_names | {
        "token_embd": "encoder.words",
        "token_types": "encoder.token_types",
        "token_embd_norm": "encoder.norm",
        "cls": "encoder.pooler",
        "cls.output": "encoder.classifier",
    }
    return GgufLayout(
        required_keys={"attention.layer_norm_epsilon": "layer_norm_eps"},
        config=partial(_encoder_config, outer_names),
        layers="encoder.layers",
        outer_names=outer_names,
        layer_names={
            "attn_qkv": "attention.qkv",
            "attn_q": "attention.query",
            "attn_k": "attention.key",
            "attn_v": "attention.value",
            "attn_output": "attention.output",
            "attn_output_norm": "attention.norm",
            "ffn_gate": "ffn.gate",
            "ffn_up": "ffn.up",
            "ffn_down": "ffn.down",
            "layer_output_norm": "ffn.norm",
        },
        # Ollama's converter writes this, but its embeddings route normalises every vector, as llama.cpp's does.
        harmless_keys=("normalize_embeddings",),
        matrices=("token_types.weight", "cls.output.weight"),
    )


def _encoder_config(outer_names: Collection[str], header: GgufHeader) -> JsonObject:
    """The loader passes over spare tensors outside an encoder's layers, but a converter keeps only those that count."""
    for name in header.tensors:
        if not name.startswith("blk.") and name.rpartition(".")[0] not in outer_names:
            raise ValueError(
                f"it has the tensor {name!r:.80}, for which this encoder has no place, so its results would be wrong; "
                "use the model's safetensors"
            )
    if ("cls.weight" in header.tensors) != ("cls.output.weight" in header.tensors):
        raise ValueError(
            "that reranker has only one of the two layers of its head, cls and cls.output, so its scores would be "
            "wrong; llama.cpp's converter drops BERT's pooler, so use the model's safetensors"
        )
    return {"causal": False, "type_vocab_size": header.metadata[TOKEN_TYPE_COUNT]}
