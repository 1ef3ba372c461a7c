"""llama.cpp's format: one GGUF file, or several that are numbered, whose header has all that describes the model.

The small files that a folder would have are made from the header, and are then read like those of a folder. A vision
tower is in one more file, the projector, which has no say in how the rest of the model is run.
"""

import json
import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from vsgl.checkpoint.config.pooling import PoolingConfig, parse_pooling_type
from vsgl.checkpoint.families import parse_config
from vsgl.checkpoint.families.family import GgufArchitecture
from vsgl.checkpoint.formats import gguf_config
from vsgl.checkpoint.formats.format import Conventions, FormatName, TensorLocation, merge_shards
from vsgl.checkpoint.formats.gguf_file_names import shard_names
from vsgl.checkpoint.formats.gguf_header import FLOAT_TYPES, GgufHeader, read_header
from vsgl.checkpoint.formats.gguf_projector import TOWER_PREFIXES, Tower, read_tower
from vsgl.checkpoint.formats.gguf_projector_search import ProjectorChoice, find_projector
from vsgl.checkpoint.formats.gguf_tensors import named_tensors, rounded_types
from vsgl.checkpoint.formats.pin import Pin
from vsgl.checkpoint.formats.small_files import (
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    blaming,
    read_json,
)
from vsgl.checkpoint.spec import ModelSpec
from vsgl.protocol.messages import LAST_TOKEN
from vsgl.protocol.validation import JsonObject
from vsgl.runtime.config import NO_PROJECTOR

SMALL_FILES = (CONFIG, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG)
AUDIO_PREFIX = "a."  # Ollama keeps an audio tower in the model's file.


class GgufModel:
    """A `Format`, whose members are described there."""

    name: FormatName = "gguf"
    config_name = "the GGUF header"
    generation_config_name = config_name
    may_lack_head = True  # `gguf_config.py` ties a missing head to the embedding, unless the file is an embedder's.

    def __init__(self, path: Path, pin: Pin | None = None, mmproj: str | None = None) -> None:
        """`path` is any one of the model's files. With a pin, it is the folder that has the small files."""
        self._path = path
        self._pin = pin
        self.origin = pin.origin if pin else path
        self._mmproj = mmproj
        self._own_shards = shard_names(self.origin.name)

    @cached_property
    def projector(self) -> ProjectorChoice:
        if self._pin:
            return ProjectorChoice(self._pin.projector)
        if self._mmproj:
            return ProjectorChoice() if self._mmproj == NO_PROJECTOR else ProjectorChoice.of(Path(self._mmproj))
        with blaming(self.origin_of(CONFIG)):
            return find_projector(self.origin_of(CONFIG), self._header)

    @property
    def shards(self) -> list[str]:
        """A projector may lie anywhere, so its name here is its absolute path."""
        path = self.projector.path
        return [*self._own_shards, str(path.absolute())] if path and not self._is_own(path) else self._own_shards

    def origin_of(self, name: str) -> Path:
        return self.origin.parent / (name if name in self._own_shards or os.path.isabs(name) else self._own_shards[0])

    def read_json(self, name: str, optional: bool = False) -> JsonObject:
        if self._pin:
            return read_json(self._path / name, self.origin_of(name), optional)
        return dict(json.loads(self._small_file(name))) if name in SMALL_FILES else {}

    def write_small_files(self, target: Path) -> None:
        for name in SMALL_FILES:
            (target / name).write_text(self._small_file(name), "utf-8")

    @cached_property
    def spec(self) -> ModelSpec:
        with blaming(self.origin_of(CONFIG)):
            spec = parse_config(self.read_json(CONFIG))
        return replace(spec, vision=self._tower.spec) if self._tower else spec

    @cached_property
    def pooling(self) -> PoolingConfig:
        with blaming(self.origin_of(CONFIG)):
            return parse_pooling_type(gguf_config.pooling_type(self._header))

    @cached_property
    def tensors(self) -> dict[str, TensorLocation]:
        return self._own_tensors | (self._tower.tensors if self._tower else {})

    def stored_name(self, name: str) -> str:
        """A file's tensors are not one for one those of the spec, so `tensors` has already split and renamed them."""
        return name

    @property
    def conventions(self) -> Conventions:
        return self._architecture.conventions

    @cached_property
    def is_quantized(self) -> bool:
        return any(tensor.dtype not in FLOAT_TYPES for tensor in self._own_tensors.values())

    @property
    def warnings(self) -> list[str]:
        with blaming(self.origin_of(CONFIG)):
            names = rounded_types(self._header)
        return [f"vsgl has no kernel for {', '.join(names)}, so it holds those tensors as int8"] if names else []

    @cached_property
    def _shard_headers(self) -> dict[str, GgufHeader]:
        return {shard: self._read_header(shard) for shard in self._own_shards}

    @cached_property
    def _header(self) -> GgufHeader:
        """The first file's metadata, and the tensors of all."""
        headers = list(self._shard_headers.values())
        metadata = headers[0].metadata
        if (count := metadata.get("split.count") or 1) != len(headers):
            raise ValueError(
                f"the model has {count} files; keep them together, under names that end in -of-{count:05}.gguf"
            )
        return GgufHeader(metadata, {name: tensor for header in headers for name, tensor in header.tensors.items()})

    @cached_property
    def _architecture(self) -> GgufArchitecture:
        with blaming(self.origin_of(CONFIG)):
            return gguf_config.architecture_of(self._header)

    @cached_property
    def _own_tensors(self) -> dict[str, TensorLocation]:
        return merge_shards(((shard, self._tensors_in(shard)) for shard in self._own_shards), {}, self.origin)

    @cached_property
    def _tower(self) -> Tower | None:
        if not (path := self.projector.path):
            return None
        header = self._header if self._is_own(path) else self._read_header(self.shards[-1])
        with blaming(path):
            return read_tower(header, self._header)

    def _is_own(self, projector: Path) -> bool:
        return projector.absolute() == self.origin_of(CONFIG).absolute()

    def _read_header(self, shard: str) -> GgufHeader:
        with blaming(self.origin_of(shard)):
            return read_header(self._pin.weights[shard].path if self._pin else self.origin_of(shard))

    def _tensors_in(self, shard: str) -> dict[str, TensorLocation]:
        with blaming(self.origin_of(shard)):
            named = named_tensors(self._shard_headers[shard], self._architecture, self.spec)
            return {name: tensor for name, tensor in named if not name.startswith((*TOWER_PREFIXES, AUDIO_PREFIX))}

    def _small_file(self, name: str) -> str:
        """The text that one of the small files would have."""
        from vsgl.checkpoint.formats import gguf_tokenizer  # Most processes have no need of the library that it uses.

        with blaming(self.origin_of(name)):
            metadata = self._header.metadata | self._architecture.tokenizer_keys(self._header)
            if name == TOKENIZER:
                is_embedder = self.pooling.modes == LAST_TOKEN
                suffix = self._architecture.embedder_suffix if is_embedder else None
                return gguf_tokenizer.tokenizer_json(metadata, suffix)
            if name == TOKENIZER_CONFIG:
                return json.dumps(gguf_tokenizer.tokenizer_config(metadata))
            if name == GENERATION_CONFIG:
                return json.dumps(gguf_config.generation_config(metadata))
            return json.dumps(gguf_config.model_config(self._header, self._architecture))
