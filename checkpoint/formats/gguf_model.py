"""llama.cpp's format: one GGUF file, or several that are numbered, whose header has all that describes the model.

The small files that a folder would have are made from the header, and are then read like those of a folder.
"""

import json
from functools import cached_property
from pathlib import Path

from vsgl.checkpoint.config.pooling import PoolingConfig, parse_pooling_type
from vsgl.checkpoint.families import parse_config
from vsgl.checkpoint.families.family import GgufArchitecture
from vsgl.checkpoint.formats import gguf_config
from vsgl.checkpoint.formats.format import Conventions, FormatName, TensorLocation, merge_shards
from vsgl.checkpoint.formats.gguf_file_names import shard_names
from vsgl.checkpoint.formats.gguf_header import FLOAT_TYPES, GgufHeader, read_header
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


class GgufModel:
    """A `Format`, whose members are described there."""

    name: FormatName = "gguf"
    config_name = "the GGUF header"
    generation_config_name = config_name
    may_lack_head = True  # `gguf_config.py` ties a missing head to the embedding, unless the file is an embedder's.

    def __init__(self, path: Path, pin: Pin | None = None) -> None:
        """`path` is any one of the model's files. With a pin, it is the folder that has the small files."""
        self._path = path
        self._pin = pin
        self.origin = pin.origin if pin else path
        self.shards = list(pin.weights) if pin else shard_names(path.name)

    def origin_of(self, name: str) -> Path:
        return self.origin.with_name(name if name in self.shards else self.shards[0])

    def read_json(self, name: str, optional: bool = False) -> JsonObject:
        if self._pin:
            return read_json(self._path / name, self.origin_of(name), optional)
        return dict(json.loads(self._small_file(name)))

    def write_small_files(self, target: Path) -> None:
        for name in (CONFIG, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG):
            (target / name).write_text(self._small_file(name), "utf-8")

    @cached_property
    def spec(self) -> ModelSpec:
        with blaming(self.origin_of(CONFIG)):
            return parse_config(self.read_json(CONFIG))

    @cached_property
    def pooling(self) -> PoolingConfig:
        with blaming(self.origin_of(CONFIG)):
            return parse_pooling_type(gguf_config.pooling_type(self._header))

    @cached_property
    def tensors(self) -> dict[str, TensorLocation]:
        return merge_shards(((shard, self._tensors_in(shard)) for shard in self.shards), {}, self.origin)

    def stored_name(self, name: str) -> str:
        """A file's tensors are not one for one those of the spec, so `tensors` has already split and renamed them."""
        return name

    @property
    def conventions(self) -> Conventions:
        return self._architecture.conventions

    @cached_property
    def is_quantized(self) -> bool:
        return any(tensor.dtype not in FLOAT_TYPES for tensor in self.tensors.values())

    @property
    def warnings(self) -> list[str]:
        with blaming(self.origin_of(CONFIG)):
            names = rounded_types(self._header)
        return [f"vsgl has no kernel for {', '.join(names)}, so it holds those tensors as int8"] if names else []

    @cached_property
    def _shard_headers(self) -> dict[str, GgufHeader]:
        headers = {}
        for shard in self.shards:
            with blaming(self.origin_of(shard)):
                headers[shard] = read_header(self._pin.weights[shard].path if self._pin else self.origin_of(shard))
        return headers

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

    def _tensors_in(self, shard: str) -> dict[str, TensorLocation]:
        with blaming(self.origin_of(shard)):
            return dict(named_tensors(self._shard_headers[shard], self._architecture, self.spec))

    def _small_file(self, name: str) -> str:
        """The text that one of the small files would have."""
        from vsgl.checkpoint.formats import gguf_tokenizer  # Most processes have no need of the library that it uses.

        with blaming(self.origin_of(name)):
            metadata = self._header.metadata
            if name == TOKENIZER:
                is_embedder = self.pooling.modes == LAST_TOKEN
                suffix = self._architecture.embedder_suffix if is_embedder else None
                return gguf_tokenizer.tokenizer_json(metadata, suffix)
            if name == TOKENIZER_CONFIG:
                return json.dumps(gguf_tokenizer.tokenizer_config(metadata))
            if name == GENERATION_CONFIG:
                return json.dumps(gguf_config.generation_config(metadata))
            return json.dumps(gguf_config.model_config(self._header, self._architecture))
