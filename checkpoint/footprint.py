"""What a model costs in memory and arithmetic, worked out from its config, and what to do if it does not fit."""

import re
from dataclasses import dataclass
from typing import assert_never

from vsgl.checkpoint.spec import DeltaNetSpec, EncoderSpec, MlpSpec, ModelSpec, MoeSpec, SelfAttentionSpec, VisionSpec
from vsgl.protocol.errors import ModelLoadError
from vsgl.runtime.config import EngineConfig

QUANTIZED_BYTES = {"int8": 8.5 / 8, "int4": 5 / 8}  # These count the scales, and the matrices that int4 gives 5 bits.
MXFP4_BYTES = 4.25 / 8
SMALLER_SETTINGS = [("dtype", "bfloat16"), ("quantization", "int8"), ("quantization", "int4")]
# A GEMM needs about this many rows to pay for reading and unpacking a weight. Experts make do with fewer, and their
# chunk has a limit, since its activations take memory for each of a token's routes.
EFFICIENT_DENSE_ROWS = 128
EFFICIENT_EXPERT_ROWS = 32
MAX_EFFICIENT_CHUNK = 1024
# These recipes consist mostly of types that take more memory than disk. Each pattern for a file's name comes with about
# how many bits a weight takes in the file, and in memory.
WIDENED_RECIPES = {"IQ3": (3.4, 4.5), "IQ2": (2.5, 3.8), "[IT]Q1": (1.9, 8.5), "TQ2": (2.1, 8.5), "NVFP4": (4.5, 8.5)}
NARROWEST_BITS = 2.6  # No type is held in fewer than Q2_K's.
KV_SCALE_BYTES = 4


@dataclass(frozen=True)
class GgufSize:
    """What the hub says of a GGUF model before it is downloaded."""

    file_bytes: int
    parameters: int  # This is 0 if the hub does not say.
    file_name: str = ""

    @property
    def held(self) -> tuple[float, float]:
        """The number of weights, and the bytes in which the `cpu` backend holds them."""
        for recipe, (file_bits, held_bits) in WIDENED_RECIPES.items():
            if re.search(rf"(^|[-._/]){recipe}[-._]", self.file_name, re.IGNORECASE):
                parameters = self.parameters or 8 * self.file_bytes / file_bits
                return parameters, max(self.file_bytes, parameters * held_bits / 8)
        if 8 * self.file_bytes < 0.95 * NARROWEST_BITS * self.parameters:  # The name does not give the recipe.
            return self.parameters, self.parameters * QUANTIZED_BYTES["int8"]
        return self.parameters, self.file_bytes


def count_layer_weights(spec: ModelSpec, *, for_one_token: bool = False) -> int:
    """Count the weights of all decoder layers, or those that a prompt's token meets. The norms hardly matter."""
    layers = spec.prompt_layers if for_one_token else spec.layers
    rows = sum(_count_rows(part, for_one_token) for layer in layers for part in (layer.mixer, layer.mlp))
    return (rows + 3 * spec.per_layer_width * len(layers)) * spec.hidden_size


def _count_rows(part: SelfAttentionSpec | DeltaNetSpec | MlpSpec | MoeSpec, for_one_token: bool) -> int:
    """Every matrix has the hidden size on one axis. This adds up their other axes."""
    match part:
        case SelfAttentionSpec():
            return part.q_proj_width + (0 if part.shares_kv else 2 * part.kv_width) + part.query_width
        case DeltaNetSpec():  # Q and K; V, Z and the output; and the two gates of each head.
            return 2 * part.key_width + 3 * part.value_width + 2 * part.value_heads
        case MlpSpec():
            return (3 if part.activation.endswith("glu") else 2) * part.width
        case MoeSpec():
            experts = part.experts_per_token if for_one_token else part.experts
            shared = _count_rows(part.shared_expert, for_one_token) if part.shared_expert else 0
            return 3 * experts * part.width + shared + part.experts  # The router has one row for each expert.
        case unknown:
            assert_never(unknown)


def count_parameters(spec: ModelSpec) -> int:
    vocabulary = spec.vocab_size * (1 if spec.tie_word_embeddings else 2)
    per_layer_embeddings = spec.vocab_size * spec.per_layer_width * len(spec.layers)
    return count_layer_weights(spec) + vocabulary * spec.hidden_size + per_layer_embeddings


def attention_doubles_at(spec: ModelSpec) -> float:
    """The position at which attention costs a token as many multiplications as all its GEMMs do.

    A window's cost stops growing, so it is left out. If every layer has one, it counts as spread over the context.
    """
    per_position: float = sum(2 * attention.query_width for attention in spec.kv_mixers(windowed=False))
    for_windows = sum(2 * one.query_width * (one.window or 0) for one in spec.attention_mixers)
    per_position = per_position or for_windows / spec.context_length
    return count_layer_weights(spec, for_one_token=True) / per_position


def image_work(spec: ModelSpec, vision: VisionSpec, tokens: int) -> float:
    """How many tokens of a prompt take as many multiplications as encoding an image of so many tokens does."""
    stack = vision.stack
    patches = tokens * vision.merge_size**2
    per_patch = _count_encoder_weights(stack) + stack.layers * 2 * patches * stack.hidden_size
    return patches * per_patch / count_layer_weights(spec, for_one_token=True)


def count_tower_parameters(spec: ModelSpec, vision: VisionSpec) -> int:
    stack = vision.stack
    width = stack.hidden_size * vision.merge_size**2
    projector = width * (spec.hidden_size + (width if vision.has_mlp_projector else 0))
    embeddings = stack.hidden_size * (3 * vision.patch_size**2 + vision.position_side**2)
    return embeddings + _count_encoder_weights(stack) + projector


def _count_encoder_weights(stack: EncoderSpec) -> int:
    return stack.layers * stack.hidden_size * (4 * stack.hidden_size + _count_rows(stack.mlp, for_one_token=True))


def efficient_chunk(spec: ModelSpec) -> int:
    """The fewest tokens with which a prefill's GEMMs come near their best speed. An expert gets only some of them."""
    sparse = [layer.mlp for layer in spec.layers if isinstance(layer.mlp, MoeSpec)]
    for_experts = max((EFFICIENT_EXPERT_ROWS * moe.experts // moe.experts_per_token for moe in sparse), default=0)
    return min(max(EFFICIENT_DENSE_ROWS, for_experts), MAX_EFFICIENT_CHUNK)


def bytes_per_weight(spec: ModelSpec, config: EngineConfig, on_gpu: bool) -> float:
    """This follows the types that `choose_precision` chooses, which needs torch."""
    # A config that does not give its type is taken to have 16 bits, so that no model is refused on a guess.
    stored = 4 if spec.storage.dtype == "float32" else 2
    is_cpu_backend = _is_cpu_backend(config, on_gpu)
    if is_cpu_backend and spec.storage.packing and spec.storage.packing.method == "mxfp4":
        sparse = [layer.mlp for layer in spec.layers if isinstance(layer.mlp, MoeSpec)]
        share = sum(_count_rows(moe, for_one_token=False) for moe in sparse) * spec.hidden_size / count_parameters(spec)
        return share * MXFP4_BYTES + (1 - share) * stored
    if is_cpu_backend and spec.storage.packing:
        return (spec.storage.packing.bits + 0.5) / 8
    if is_cpu_backend and config.quantization:
        return QUANTIZED_BYTES[config.quantization]
    if config.dtype in ("bfloat16", "float16"):
        return 2
    if config.dtype == "float32":
        return stored if is_cpu_backend and not spec.storage.fp8_block else 4
    return stored if is_cpu_backend or on_gpu else 4


def kv_bytes_per_token(spec: ModelSpec, config: EngineConfig, windowed: bool = False) -> int:
    """This is never too little: it allows each head's K and V a scale, and each rank a head."""
    itemsize = 1 if config.kv_cache_dtype == "int8" else 4 if config.dtype == "float32" else 2
    mixers = spec.kv_mixers(windowed)[: 1 if spec.encoder else None]  # An encoder's layers take turns.
    mixers = mixers + mixers[:1] if spec.mtp else mixers  # An MTP head has one more layer.
    heads = [(max(mixer.kv_heads, config.ranks), mixer.head_dim) for mixer in mixers]
    return sum(2 * count * (dim * itemsize + KV_SCALE_BYTES) for count, dim in heads)


def state_bytes(spec: ModelSpec) -> int:
    """About how much one slot of recurrent state takes. It is fp32, and has a matrix for each value head."""
    return sum(4 * mixer.value_width * mixer.key_dim for mixer in spec.recurrent_mixers)


def gguf_bytes(model: GgufSize, config: EngineConfig, on_gpu: bool) -> float:
    """The memory that a GGUF model's weights take once they are loaded."""
    parameters, size = model.held
    if not _is_cpu_backend(config, on_gpu):
        has_16_bits = config.dtype in ("bfloat16", "float16") or (on_gpu and config.dtype == "auto")
        return parameters * (2 if has_16_bits else 4) or size
    if config.quantization and size >= 2 * parameters:  # Only a file of floats is rounded.
        return parameters * QUANTIZED_BYTES[config.quantization]
    return size


def _is_cpu_backend(config: EngineConfig, on_gpu: bool) -> bool:
    return not on_gpu and config.backend in ("auto", "cpu")


def check_file_fits(model: GgufSize, config: EngineConfig, room: int, on_gpu: bool, is_total: bool = False) -> None:
    """Refuse a GGUF model if this host's share of its weights, as they will be held, is more than `room` bytes."""
    size = gguf_bytes(model, config, on_gpu)
    advice = "choose a smaller model, or a smaller type down to Q2_K, since those below it take more memory"
    if not _is_cpu_backend(config, on_gpu):
        advice = "only --backend cpu keeps its weights quantised, so use that or a smaller model"
    if size / config.nnodes > room:
        raise ModelLoadError(
            f"{config.model} needs {size / config.nnodes / 1e9:,.1f} GB on this host, but {room / 1e9:,.1f} GB is "
            f"{'all that it has' if is_total else 'free'}; {advice}"
        )


def check_fit(spec: ModelSpec, config: EngineConfig, room: int, on_gpu: bool, is_total: bool = False) -> None:
    """Refuse a model if this host's share of its weights is more than `room` bytes."""
    parameters = count_parameters(spec)

    def size(settings: EngineConfig) -> float:
        return parameters * bytes_per_weight(spec, settings, on_gpu) / config.nnodes

    needed = size(config)
    if needed <= room:
        return
    options = []
    for name, value in SMALLER_SETTINGS:
        if (smaller := size(config.model_copy(update={name: value}))) <= room:
            options.append(f"--{name} {value} ({smaller / 1e9:,.1f} GB)")
    options.append(f"a model of under {parameters * room / needed / 1e9:,.1f} billion parameters")
    memory = "its GPUs have" if on_gpu else "all its memory is" if is_total else "its free memory is"
    raise ModelLoadError(
        f"the {parameters / 1e9:,.1f} billion parameters of {config.model} need {needed / 1e9:,.1f} GB on this host, "
        f"but {memory} {room / 1e9:,.1f} GB; what would fit is {' or '.join(options)}"
    )
