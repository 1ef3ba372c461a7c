"""What a model computes, in terms that belong to no family and no file format.

A family makes a `ModelSpec` from its config. The loader builds the decoder from it, and `footprint.py` counts its cost.
Tensors go by the names that transformers gives Qwen3's, such as `model.layers.0.self_attn.q_proj.weight`. An
encoder's names start with `encoder.`, and a vision tower's with `vision.`. `qwen3/loader/encoder.py` lists them.
"""

from dataclasses import dataclass
from typing import Literal

from vsgl.checkpoint.config.quantization import Storage
from vsgl.checkpoint.config.rope import RopeConfig
from vsgl.protocol.validation import JsonObject

Activation = Literal["gelu", "tanh_gelu", "swiglu", "geglu", "clamped_swiglu"]  # The last three have a gate.


@dataclass(frozen=True)
class SelfAttentionSpec:
    """Grouped-query attention, which keeps K and V for each token."""

    query_heads: int
    kv_heads: int
    head_dim: int
    qk_norm: bool = False
    qkv_bias: bool = False
    gated: bool = False  # If so, `q_proj` has a gate for attention's output after each head's query.
    window: int | None = None  # A token sees only this many positions, its own included.
    scale: float | None = None  # With `qk_norm`, the scores may have another factor than 1 / sqrt(head dim).
    output_bias: bool = False
    has_sinks: bool = False  # If so, each head has a learned score that takes a share of the softmax.
    v_norm: bool = False  # Whether V is normalised too, with no weight.
    v_from_k: bool = False  # Whether `k_proj` gives V too.
    shares_kv: bool = False  # If so, it reads the K and V of the last layer that has its own, and the same window.

    @property
    def query_width(self) -> int:
        return self.query_heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def q_proj_width(self) -> int:
        return 2 * self.query_width if self.gated else self.query_width


@dataclass(frozen=True)
class DeltaNetSpec:
    """Gated DeltaNet, which keeps one state for a request."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim


@dataclass(frozen=True)
class MlpSpec:
    width: int
    activation: Activation = "swiglu"


@dataclass(frozen=True)
class MoeSpec:
    experts: int
    experts_per_token: int
    width: int  # Each expert's.
    normalizes_weights: bool  # Whether the weights of a token's experts are scaled to add up to one.
    shared_expert: MlpSpec | None = None  # Every token goes through this one too.
    activation: Activation = "swiglu"
    has_biases: bool = False  # The router's and the experts'.
    # In Gemma 4 the router, the experts and the shared one have norms of their own, and each expert has a factor.
    has_own_norms: bool = False


@dataclass(frozen=True)
class LayerSpec:
    mixer: SelfAttentionSpec | DeltaNetSpec  # This is the one part of a layer in which a token meets the others.
    mlp: MlpSpec | MoeSpec
    norms_outputs: bool = False  # Whether the mixer and the MLP each have a norm after them too.
    has_scalar: bool = False  # Whether the layer's result is multiplied by a learned number.


@dataclass(frozen=True)
class DiffusionSpec:
    """A diffusion model fills in a block of masked tokens, in any order."""

    full_attention: bool  # If so, a token sees the whole sequence. Otherwise it sees up to the end of its own block.
    block_length: int
    mask_token_id: int | None
    mask_token: str  # This is looked up in the tokenizer if the config gives no id.
    stop_tokens: tuple[str, ...] = ()  # These end a turn, though no file of the checkpoint says so.


@dataclass(frozen=True)
class EncoderSpec:
    """A stack of layers with LayerNorm, in which each token attends to all the tokens of its input."""

    layers: int
    hidden_size: int
    heads: int
    mlp: MlpSpec
    layer_norm_eps: float
    norm_first: bool  # A vision transformer norms the input of each half of a layer. BERT norms the sum after it.
    has_biases: bool = True

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.heads


@dataclass(frozen=True)
class TextEncoderSpec:
    """A model such as BERT, which embeds a text or scores a pair of them, and writes none."""

    stack: EncoderSpec
    token_types: int
    positions: int  # The rows in its table of learned positions. With none, it has RoPE.
    first_position: int = 0


@dataclass(frozen=True)
class VisionSpec:
    """A vision tower. It encodes an image's patches, and turns each square of them into one token's embedding."""

    stack: EncoderSpec
    patch_size: int
    merge_size: int  # A token's square has this many patches on a side.
    position_side: int  # Its learned positions are a square of this side, which is stretched over the image.
    image_token_id: int
    processor: JsonObject  # The image processor's settings, where `preprocessor_config.json` has none.
    frames: int = 1  # A tower that also takes video sees a still image as this many equal frames.
    rope_theta: float | None = None  # With this, RoPE also turns each patch by its row and its column.
    has_mlp_projector: bool = False  # Otherwise the projector is one matrix.

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.patch_size * self.merge_size


@dataclass(frozen=True)
class ModelSpec:
    model_type: str
    vocab_size: int
    hidden_size: int
    context_length: int
    layers: tuple[LayerSpec, ...]
    num_experts: int  # In each layer that has any.
    rope: RopeConfig
    rotary_dim: int  # How many of a head's elements RoPE turns.
    rms_norm_eps: float
    tie_word_embeddings: bool
    storage: Storage
    mtp_layers: int  # A head for multi-token prediction may be stored as this many layers after the last.
    warnings: tuple[str, ...]  # Every process parses the config, but only the launcher logs these.
    zero_centered_norms: bool = False  # If so, a norm multiplies by one plus its weight.
    diffusion: DiffusionSpec | None = None
    mtp: LayerSpec | None = None  # The layer of its head for multi-token prediction, if the files have that head.
    encoder: TextEncoderSpec | None = None  # If there is one, the model is that, and `layers` only tells its cost.
    vision: VisionSpec | None = None  # The config may describe a tower that the files lack: see `Checkpoint.vision`.
    # M-RoPE deals RoPE's frequencies in turn to a token's time, row and column, until each has had this many.
    mrope_section: tuple[int, int, int] | None = None
    window_rope: RopeConfig | None = None  # The layers with a window have this, if it is not `rope`.
    embedding_scale: float = 1.0
    logit_cap: float | None = None  # The logits are squeezed by tanh, so that they stay within this.
    per_layer_width: int = 0  # A token also has an embedding of this width for each layer.

    @property
    def attention_mixers(self) -> list[SelfAttentionSpec]:
        """There is at least one. Those with a window have the same heads and window, and so have those without."""
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, SelfAttentionSpec)]

    def kv_mixers(self, windowed: bool) -> list[SelfAttentionSpec]:
        """Those that keep K and V of their own, either for a window or for the whole context."""
        return [one for one in self.attention_mixers if bool(one.window) == windowed and not one.shares_kv]

    @property
    def prompt_layers(self) -> tuple[LayerSpec, ...]:
        """The layers up to the last that keeps anything for later tokens. Most of a prompt needs no others."""
        return self.layers[: len(self.layers) - sum(one.shares_kv for one in self.attention_mixers)]

    @property
    def recurrent_mixers(self) -> list[DeltaNetSpec]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, DeltaNetSpec)]
