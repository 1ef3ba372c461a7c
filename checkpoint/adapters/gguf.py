"""llama.cpp's format for an adapter: one GGUF file, whose matrices are named and rearranged as a model's are."""

import re
from functools import partial
from pathlib import Path

from pydantic import BaseModel, Field, FiniteFloat

from vsgl.checkpoint.adapters.stored import MERGE, StoredAdapter, StoredPair, find_pairs
from vsgl.checkpoint.families import find_architecture
from vsgl.checkpoint.families.family import GgufArchitecture
from vsgl.checkpoint.formats.format import TensorLocation
from vsgl.checkpoint.formats.gguf_header import read_header
from vsgl.checkpoint.formats.gguf_tensors import rounded_types
from vsgl.checkpoint.formats.small_files import blaming

TENSOR_NAME = re.compile(r"(.+)\.weight\.lora_([ab])")
KNOWN_KEYS = ("adapter.type", "adapter.lora.alpha", "adapter.lora.task_name")
HUB_URL = re.compile(r"https?://(?:huggingface|hf)\.co/([^/]+/[^/]+)/?")


class AdapterKeys(BaseModel):
    alpha: FiniteFloat = Field(default=0, validation_alias="adapter.lora.alpha")
    base_url: str = Field(default="", validation_alias="general.base_model.0.repo_url")


def read_gguf_adapter(path: Path) -> StoredAdapter:
    with blaming(path):
        header = read_header(path)
        metadata = header.metadata
        if (metadata.get("general.type"), metadata.get("adapter.type")) != ("adapter", "lora"):
            raise ValueError("that is no LoRA adapter; llama.cpp's convert_lora_to_gguf.py writes one")
        for key, value in metadata.items():
            if key.startswith("adapter.") and key not in KNOWN_KEYS and value:
                raise ValueError(f"it has {key:.80}, which vsgl does not implement; {MERGE}")
        keys = AdapterKeys.model_validate(metadata)
        architecture = find_architecture(metadata["general.architecture"])
        rounded_types(header)  # This refuses a type that cannot be dequantised.
        found = find_pairs(header.tensors, TENSOR_NAME, partial(_name_in_spec, architecture))
        # As in llama.cpp, an alpha of zero means that the matrices are not scaled.
        pairs = {name: StoredPair(a, b, keys.alpha / a.shape[0] or 1.0) for _, name, a, b in found}
    base = HUB_URL.fullmatch(keys.base_url)
    return StoredAdapter(path, (path,), pairs, base[1] if base else None, conventions=architecture.conventions)


def _name_in_spec(architecture: GgufArchitecture, module: str, tensor: TensorLocation) -> str:
    layout = architecture.layout
    if not (block := re.fullmatch(r"blk\.(\d+)\.(.*)", module)):
        return layout.outer_names.get(module, module)
    number, stem = block.groups()
    own = architecture.own_tensor(f"{stem}.weight", tensor)
    return f"{layout.layers}.{number}.{own[0].removesuffix('.weight') if own else layout.layer_names.get(stem, stem)}"
