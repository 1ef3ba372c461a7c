"""One file for each family of models. To add a family, give its file a `FAMILY` and list the file here.

`qwen2.py` is the shortest whole example, and `family.py` says what a family may declare.
"""

from importlib import import_module
from typing import Any

from vsgl.checkpoint.families.family import Family, GgufArchitecture
from vsgl.checkpoint.spec import ModelSpec
from vsgl.protocol.validation import JsonObject

FILES = (
    "qwen3",
    "qwen3_5",
    "qwen3_next",
    "qwen2",
    "llama",
    "mistral",
    "gemma3",
    "gemma4",
    "gpt_oss",
    "idefics3",
    "sdar",
    "llada",
    "bert",
    "nomic_bert",
)

_FAMILIES: list[Family] = [import_module(f"{__name__}.{file}").FAMILY for file in FILES]
_BY_MODEL_TYPE = {model_type: family for family in _FAMILIES for model_type in family.model_types}
_ARCHITECTURES = {architecture.name: architecture for family in _FAMILIES for architecture in family.gguf}
PROJECTORS = [family.projector for family in _FAMILIES if family.projector]


def find_family(model_type: Any) -> Family:
    if model_type not in _BY_MODEL_TYPE:
        raise ValueError(f"model_type {model_type!r} is not supported; vsgl runs {', '.join(_BY_MODEL_TYPE)}")
    return _BY_MODEL_TYPE[model_type]


def find_architecture(name: Any) -> GgufArchitecture:
    if name == "clip":
        raise ValueError("that is a vision projector (mmproj), not a language model; give the model's own file")
    if name not in _ARCHITECTURES:
        raise ValueError(f"the architecture {name!r:.80} is not supported; vsgl runs {', '.join(_ARCHITECTURES)}")
    return _ARCHITECTURES[name]


def parse_config(raw: JsonObject) -> ModelSpec:
    """Raises ValueError for what the decoder cannot run, and KeyError for a key that is missing."""
    return find_family(raw["model_type"]).read_config(raw)
