"""PEFT's format: a folder with `adapter_config.json` and `adapter_model.safetensors`.

PEFT has many variants of LoRA, and gains more. So a key that is not known here is refused if it is switched on.
"""

import math
import re
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel, FiniteFloat, NonNegativeInt, PositiveInt

from vsgl.checkpoint.adapters.stored import MERGE, StoredAdapter, StoredPair, find_pairs
from vsgl.checkpoint.formats.gguf_header import FLOAT_TYPES
from vsgl.checkpoint.formats.safetensors_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_safetensors_header
from vsgl.checkpoint.formats.small_files import blaming, read_json
from vsgl.protocol.errors import ModelLoadError
from vsgl.protocol.validation import JsonObject

TENSOR_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
# What comes before the decoder's layers depends on the class that was trained.
LAYERS_PREFIX = re.compile(r"^((model|language_model|text_model)\.)*(?=layers\.)")
HARMLESS_KEYS = (
    *("peft_version", "task_type", "auto_mapping", "inference_mode", "runtime_config", "lora_dropout"),
    *("unsloth_training_method", "unsloth_load_in_4bit"),
    # These choose the modules, and the tensors tell which were chosen.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    # Each of these counts only beside another setting that is checked, or for a kind of layer that no model here has.
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    *("megatron_core", "qalora_group_size", "fan_in_fan_out"),
)
# These keys may have only these values. Other initialisations, such as PiSSA's, change the base model's weights too.
ALLOWED_VALUES = {
    "peft_type": ("lora",),
    "bias": ("none",),
    "init_lora_weights": ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora"),
}
FEATURES = {
    "use_dora": "DoRA",
    "modules_to_save": "whole saved modules, such as a head or an embedding",
    "trainable_token_indices": "trained tokens",
    "alora_invocation_tokens": "aLoRA",
    "init_lora_weights": "an initialisation that changes the base model's weights",
    "peft_type": "any method but LoRA",
}


class LoraConfig(BaseModel):
    """The defaults are PEFT's."""

    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    use_rslora: bool = False
    rank_pattern: dict[str, NonNegativeInt] = {}
    alpha_pattern: dict[str, FiniteFloat] = {}
    base_model_name_or_path: str | None = None
    revision: str | None = None

    def scale(self, module: str, stored_rank: int) -> float:
        rank = _first_match(self.rank_pattern, module, self.r)
        if rank != stored_rank:
            raise ValueError(f"it gives {module!r:.120} the rank {rank}, but its tensors have the rank {stored_rank}")
        alpha = _first_match(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def read_peft_config(folder: Path) -> LoraConfig:
    path = folder / ADAPTER_CONFIG
    raw = {key: value for key, value in read_json(path, path, optional=False).items() if value is not None}
    with blaming(path):
        _check_settings({"peft_type": raw["peft_type"]} | raw)  # Another method's name explains all its other keys.
        return LoraConfig.model_validate(raw)


def read_peft_adapter(folder: Path) -> StoredAdapter:
    config = read_peft_config(folder)
    weights = folder / ADAPTER_WEIGHTS
    if not weights.exists():
        raise ModelLoadError(lacks_weights(str(folder)))
    tensors = read_safetensors_header(weights, weights)
    with blaming(weights):
        found = list(find_pairs(tensors, TENSOR_NAME, lambda module, _: LAYERS_PREFIX.sub("model.", module)))
        if others := {tensor.dtype for tensor in tensors.values()} - FLOAT_TYPES.keys():
            raise ValueError(f"it has tensors of the type {min(others)}; vsgl reads {', '.join(FLOAT_TYPES)}")
    with blaming(folder / ADAPTER_CONFIG):
        pairs = {name: StoredPair(a, b, config.scale(module, a.shape[0])) for module, name, a, b in found}
    files = (weights, folder / ADAPTER_CONFIG)
    return StoredAdapter(folder, files, pairs, config.base_model_name_or_path, config.revision)


def lacks_weights(adapter: str) -> str:
    return (
        f"{adapter} has no {ADAPTER_WEIGHTS}, and vsgl reads no adapter_model.bin, since a pickle can run code; "
        "save the adapter again with PEFT's save_pretrained"
    )


def _check_settings(raw: JsonObject) -> None:
    for key, value in raw.items():
        if key in ALLOWED_VALUES:
            is_fine = str(value).lower() in ALLOWED_VALUES[key]
        else:
            is_fine = not value or key in HARMLESS_KEYS or key in LoraConfig.model_fields
        if not is_fine:
            feature = FEATURES.get(key, "that")
            raise ValueError(f"{key:.80} is {value!r:.80}, but vsgl does not implement {feature}; {MERGE}")


def _first_match(patterns: Mapping[str, float], module: str, default: float) -> float:
    """As in PEFT, a key is a regular expression for whole parts at the end of the module's name."""
    try:
        return next((value for key, value in patterns.items() if re.match(rf"(.*\.)?({key})$", module)), default)
    except re.error as error:
        raise ValueError(f"a key of rank_pattern or alpha_pattern is no regular expression: {error}") from None
