"""What a model costs in memory and arithmetic, worked out from its config, and what to do if it does not fit."""

import re
from dataclasses import dataclass

from vsgl.checkpoint.model_config import ModelConfig
from vsgl.protocol.errors import ModelLoadError
from vsgl.runtime.config import EngineConfig

QUANTIZED_BYTES = {"int8": 8.5 / 8, "int4": 5 / 8}  # These count the scales, and the matrices that int4 gives 5 bits.
SMALLER_SETTINGS = [("dtype", "bfloat16"), ("quantization", "int8"), ("quantization", "int4")]
# These recipes consist mostly of types that are held as int8. Each pattern for a file's name comes with about how many
# bits a weight takes in the file, and in memory. The larger Q3_K recipes have many Q4_K and Q5_K tensors too.
WIDENED_RECIPES = {
    "Q3_K_(M|L|XL)": (4.0, 7.0),
    "I?Q3": (3.5, 8.5),
    "[IT]?Q2": (2.9, 8.5),
    "[IT]?Q1": (1.9, 8.5),
    "(MX|NV)FP4": (4.4, 8.5),
}
NARROWEST_LOSSLESS_BITS = 4.25  # This is IQ4_XS.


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
        if 8 * self.file_bytes < 0.95 * NARROWEST_LOSSLESS_BITS * self.parameters:  # The name does not give the recipe.
            return self.parameters, self.parameters * QUANTIZED_BYTES["int8"]
        return self.parameters, self.file_bytes


def count_layer_weights(shape: ModelConfig, experts: int) -> int:
    """Count the weights of all decoder layers, with so many experts in each MoE. The norms are too small to matter."""
    attention = 2 * (shape.num_attention_heads + shape.num_key_value_heads) * shape.head_dim
    mlp = 3 * shape.intermediate_size
    moe = 3 * experts * shape.moe_intermediate_size + shape.num_experts  # The router has one row for each expert.
    delta_net = 0
    if hybrid := shape.hybrid:
        attention += shape.num_attention_heads * shape.head_dim  # The gate.
        moe += mlp  # The shared expert.
        delta_net = 2 * hybrid.linear_num_key_heads * hybrid.linear_key_head_dim
        delta_net += hybrid.linear_num_value_heads * (3 * hybrid.linear_value_head_dim + 2)
    rows = 0
    for layer in range(shape.num_hidden_layers):
        rows += (delta_net if shape.is_recurrent(layer) else attention) + (moe if shape.is_sparse(layer) else mlp)
    return rows * shape.hidden_size


def count_parameters(shape: ModelConfig) -> int:
    vocabulary = shape.vocab_size * (1 if shape.tie_word_embeddings else 2)
    return count_layer_weights(shape, shape.num_experts) + vocabulary * shape.hidden_size


def attention_doubles_at(shape: ModelConfig) -> float:
    """The position at which attention costs a token as many multiplications as all its GEMMs do."""
    layers = sum(not shape.is_recurrent(layer) for layer in range(shape.num_hidden_layers))
    per_position = 2 * layers * shape.num_attention_heads * shape.head_dim
    return count_layer_weights(shape, shape.num_experts_per_tok) / per_position


def bytes_per_weight(shape: ModelConfig, config: EngineConfig, on_gpu: bool) -> float:
    """This follows the types that `make_kernels` chooses."""
    # A config that does not give its type is taken to have 16 bits, so that no model is refused on a guess.
    stored = 4 if shape.dtype == "float32" and "dtype" in shape.model_fields_set else 2
    is_cpu_backend = not on_gpu and config.backend in ("auto", "cpu")
    if is_cpu_backend and shape.packing:
        return (shape.packing.bits + 0.5) / 8
    if is_cpu_backend and config.quantization:
        return QUANTIZED_BYTES[config.quantization]
    if config.dtype in ("bfloat16", "float16"):
        return 2
    if config.dtype == "float32":
        return stored if is_cpu_backend and not shape.weight_block_size else 4
    return stored if is_cpu_backend or on_gpu else 4


def check_file_fits(model: GgufSize, config: EngineConfig, room: int, on_gpu: bool) -> None:
    """Refuse a GGUF model if this host's share of its weights, as they will be held, is more than `room` bytes."""
    parameters, size = model.held
    advice = "choose a smaller model, or a smaller type down to IQ4_XS, since those below it are held as int8"
    if on_gpu or config.backend not in ("auto", "cpu"):
        has_16_bits = config.dtype in ("bfloat16", "float16") or (on_gpu and config.dtype == "auto")
        size = parameters * (2 if has_16_bits else 4) or size
        advice = "only --backend cpu keeps its weights quantised, so use that or a smaller model"
    elif config.quantization and size >= 2 * parameters:  # Only a file of floats is rounded.
        size = parameters * QUANTIZED_BYTES[config.quantization]
    if size / config.nnodes > room:
        raise ModelLoadError(
            f"{config.model} needs {size / config.nnodes / 1e9:,.1f} GB on this host, but {room / 1e9:,.1f} GB is "
            f"free; {advice}"
        )


def check_fit(shape: ModelConfig, config: EngineConfig, room: int, on_gpu: bool) -> None:
    """Refuse a model if this host's share of its weights is more than `room` bytes."""
    parameters = count_parameters(shape)

    def size(settings: EngineConfig) -> float:
        return parameters * bytes_per_weight(shape, settings, on_gpu) / config.nnodes

    needed = size(config)
    if needed <= room:
        return
    options = []
    for name, value in SMALLER_SETTINGS:
        if (smaller := size(config.model_copy(update={name: value}))) <= room:
            options.append(f"--{name} {value} ({smaller / 1e9:,.1f} GB)")
    options.append(f"a model of under {parameters * room / needed / 1e9:,.1f} billion parameters")
    memory = "its GPUs have" if on_gpu else "its free memory is"
    raise ModelLoadError(
        f"the {parameters / 1e9:,.1f} billion parameters of {config.model} need {needed / 1e9:,.1f} GB on this host, "
        f"but {memory} {room / 1e9:,.1f} GB; what would fit is {' or '.join(options)}"
    )
