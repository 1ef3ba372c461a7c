"""Hugging Face's format: a folder with `config.json`, the tokenizer's files, and one or more `.safetensors` files."""

import json
import os
import re
import shutil
from collections.abc import Collection
from functools import cached_property
from pathlib import Path

from safetensors import SafetensorError, safe_open

from vsgl.checkpoint.config.pooling import MODULES, POOLING_FILES, USUAL_MODULES, PoolingConfig, parse_modules
from vsgl.checkpoint.config.quantization import SIDE_FILES, check_side_file
from vsgl.checkpoint.families import find_family, parse_config
from vsgl.checkpoint.formats.format import Conventions, FormatName, TensorLocation, merge_shards
from vsgl.checkpoint.formats.pin import Pin
from vsgl.checkpoint.formats.small_files import (
    CONFIG,
    GENERATION_CONFIG,
    IMAGE_PROCESSOR_CONFIG,
    PROCESSOR_CONFIG,
    blaming,
    read_json,
)
from vsgl.checkpoint.spec import ModelSpec
from vsgl.protocol.errors import ModelLoadError
from vsgl.protocol.validation import JsonObject

WEIGHTS_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# These patterns match every file that is read, other than the weights.
SMALL_FILES = (
    CONFIG,
    GENERATION_CONFIG,
    WEIGHTS_INDEX,
    *POOLING_FILES,
    IMAGE_PROCESSOR_CONFIG,
    PROCESSOR_CONFIG,
    *SIDE_FILES,
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
    "*.jinja",
    "additional_chat_templates/*.jinja",
)
BARE_NORM = "norm.weight"  # An embedder is often saved as the decoder alone, so its names do not start with "model.".
# Beside a vision tower, the decoder's names start with this. Some tools that save fine-tuned models repeat it.
MULTIMODAL_PREFIX = re.compile(r"model\.(language_model\.)+(?=layers\.)")


class SafetensorsFolder:
    """A `Format`, whose members are described there."""

    name: FormatName = "safetensors"
    config_name = CONFIG
    generation_config_name = GENERATION_CONFIG
    conventions = Conventions()

    def __init__(self, folder: Path, pin: Pin | None = None) -> None:
        self._folder = folder
        self._pin = pin
        self.origin = pin.origin if pin else folder

    def origin_of(self, name: str) -> Path:
        return self.origin / name

    def read_json(self, name: str, optional: bool = False) -> JsonObject:
        return read_json(self._folder / name, self.origin / name, optional)

    def write_small_files(self, target: Path) -> None:
        for path in (path for pattern in SMALL_FILES for path in self._folder.glob(pattern) if path.is_file()):
            copy = target / path.relative_to(self._folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)

    @cached_property
    def spec(self) -> ModelSpec:
        if has_only_adapter([path.name for path in self._folder.glob("*")]):
            raise ModelLoadError(
                f"{self.origin} is a LoRA adapter, not a whole model; give it to vsgl-launch or --lora"
            )
        raw = self.read_json(CONFIG)
        for name in SIDE_FILES:
            if (self._folder / name).exists() and not raw.get("quantization_config"):
                with blaming(self.origin / name):
                    check_side_file(self.read_json(name))
        with blaming(self.origin / CONFIG):
            return parse_config(raw)

    @cached_property
    def pooling(self) -> PoolingConfig:
        with blaming(self.origin / MODULES):
            if (self._folder / MODULES).exists():
                modules = json.loads((self._folder / MODULES).read_bytes())
            else:
                modules = USUAL_MODULES if (self._folder / USUAL_MODULES[0]["path"]).exists() else []
            return parse_modules(modules, self.read_json)

    @cached_property
    def indexed_shards(self) -> list[str]:
        """The names of the weights files that the index lists. A checkpoint in one file has no index."""
        with blaming(self.origin / WEIGHTS_INDEX):
            return sorted(set(self._index.values()))

    @cached_property
    def shards(self) -> list[str]:
        if self._pin:
            return list(self._pin.weights)
        return self.indexed_shards or sorted(path.name for path in self._folder.glob("*.safetensors"))

    @cached_property
    def tensors(self) -> dict[str, TensorLocation]:
        if not self.shards:
            raise ModelLoadError(f"{self.origin} has no .safetensors file; vsgl reads those and GGUF")
        return merge_shards(((shard, self._read_header(shard)) for shard in self.shards), self._index, self.origin)

    def stored_name(self, name: str) -> str:
        for ours, theirs in self._renames.items():
            name = name.replace(ours, theirs)
        return name

    @property
    def is_quantized(self) -> bool:
        return self.spec.storage.packing is not None

    @property
    def may_lack_head(self) -> bool:
        return BARE_NORM in self.tensors

    @property
    def warnings(self) -> list[str]:
        return []

    @cached_property
    def _renames(self) -> dict[str, str]:
        if BARE_NORM in self.tensors:
            return {"model.": ""}
        prefix = next(filter(None, map(MULTIMODAL_PREFIX.match, self.tensors)), None)
        own = find_family(self.spec.model_type).tensor_names(self.tensors)
        return {"model.": prefix[0]} | own if prefix else own

    @cached_property
    def _index(self) -> dict[str, str]:
        """Each tensor's shard."""
        if not (self._folder / WEIGHTS_INDEX).exists():
            return {}
        with blaming(self.origin / WEIGHTS_INDEX):
            return dict(self.read_json(WEIGHTS_INDEX)["weight_map"])

    def _read_header(self, shard: str) -> dict[str, TensorLocation]:
        path = self._pin.weights[shard].path if self._pin else self.origin / shard
        return read_safetensors_header(path, self.origin / shard)


def has_only_adapter(files: Collection[str]) -> bool:
    """Trainers may leave a model's config.json beside an adapter, and an adapter's files beside a merged model."""
    weights = {file for file in files if file.endswith(".safetensors") and "/" not in file}
    return ADAPTER_CONFIG in files and weights <= {ADAPTER_WEIGHTS}


def read_safetensors_header(path: Path, origin: Path) -> dict[str, TensorLocation]:
    """We map tensors ourselves, since safetensors' reader would keep all that it has read in memory."""
    try:
        # Opening the file with safetensors checks its header against its size.
        with safe_open(path, "numpy"), path.open("rb") as file:
            # On macOS every process that opens /dev/fd/N shares one offset, so each read gives its own.
            header_bytes = int.from_bytes(os.pread(file.fileno(), 8, 0), "little")
            header = json.loads(os.pread(file.fileno(), header_bytes, 8))
    except (OSError, SafetensorError) as error:
        raise ModelLoadError(f"cannot read {origin}, which may be missing or cut off: {error}") from None
    header.pop("__metadata__", None)
    data_start = 8 + header_bytes
    locations = {}
    for name, entry in header.items():
        start, stop = entry["data_offsets"]
        locations[name] = TensorLocation(path, data_start + start, data_start + stop, entry["dtype"], entry["shape"])
    return locations
