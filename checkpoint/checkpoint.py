"""The one reader of a checkpoint's metadata: its config, its generation defaults, and where its tensors are.

It imports no torch, so every process can use it. Each part is read when it is first asked for.

A GGUF file has no small files beside it. They are made from its header, and then read like those of a folder.
"""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open

from vsgl.checkpoint import gguf_model, pooling_config
from vsgl.checkpoint.gguf_file import GgufHeader, read_header, shard_names
from vsgl.checkpoint.model_config import ModelConfig, parse_config
from vsgl.checkpoint.pooling_config import MODULE_CONFIGS, MODULES, USUAL_POOLING, PoolingConfig
from vsgl.checkpoint.quantization_config import SIDE_FILES, check_side_file
from vsgl.checkpoint.sampling_defaults import Default, model_defaults
from vsgl.protocol.errors import ModelLoadError
from vsgl.protocol.params import SamplingParams
from vsgl.protocol.validation import JsonObject, explain

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
WEIGHTS_INDEX = "model.safetensors.index.json"
PIN = "vsgl-pin.json"
# These patterns match every file that is read, other than the weights.
SMALL_FILES = (
    CONFIG,
    GENERATION_CONFIG,
    WEIGHTS_INDEX,
    MODULES,
    MODULE_CONFIGS,
    *SIDE_FILES,
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "*.jinja",
    "additional_chat_templates/*.jinja",
)


@dataclass(frozen=True)
class TensorLocation:
    path: Path
    start: int  # The offsets of its bytes in the file.
    stop: int
    dtype: str
    shape: list[int]


@dataclass(frozen=True)
class HeldFile:
    """A file that the launcher holds open. Its children have the same descriptor."""

    descriptor: int
    size: int
    modified_ns: int

    @classmethod
    def of(cls, descriptor: int) -> Self:
        found = os.fstat(descriptor)
        return cls(descriptor, found.st_size, found.st_mtime_ns)


class Pin(BaseModel):
    """This stands in for the weights in the launcher's copy of a model's folder. `launcher/pinning.py` writes it."""

    origin: Path
    is_gguf: bool
    weights: dict[str, HeldFile]


class Checkpoint:
    """Every fault in a file is a `ModelLoadError` that names the file."""

    def __init__(self, folder: Path | str) -> None:
        """`folder` may also be a GGUF file, or any one of a GGUF model's files."""
        self.folder = Path(folder)
        pin = self.folder / PIN
        self._pin = Pin.model_validate_json(pin.read_bytes()) if os.path.exists(pin) else None
        self.origin = self._pin.origin if self._pin else self.folder  # Errors name this path, which the user knows.
        self.is_gguf = self._pin.is_gguf if self._pin else self.folder.is_file()
        self.config_name = "the GGUF header" if self.is_gguf else CONFIG

    def origin_of(self, name: str) -> Path:
        """The user's file that has what this name stands for."""
        if not self.is_gguf:
            return self.origin / name
        return self.origin.with_name(name if name in self.shards else self.shards[0])

    def write_small_files(self, target: Path) -> None:
        """Put all that is read, other than the weights, into a folder."""
        if self.is_gguf:
            for name in (CONFIG, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG):
                (target / name).write_text(self._from_gguf(name), "utf-8")
        for path in (path for pattern in SMALL_FILES for path in self.folder.glob(pattern) if path.is_file()):
            copy = target / path.relative_to(self.folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)

    def origin_of_tensor(self, name: str) -> Path:
        return next(self.origin_of(shard) for shard in self.shards if self._path_of(shard) == self.tensors[name].path)

    def check_unchanged(self) -> None:
        """Raise if something has written into the weights since they were pinned."""
        for shard, file in self._pin.weights.items() if self._pin else ():
            with self._blaming(shard):
                if HeldFile.of(file.descriptor) != file:
                    raise ModelLoadError(
                        f"{self.origin_of(shard)} has been overwritten since the engine started, so the model that it "
                        "was serving cannot be loaded again; start the engine anew to serve the new one"
                    )

    @cached_property
    def raw_config(self) -> JsonObject:
        return self._read_json(CONFIG)

    @cached_property
    def config(self) -> ModelConfig:
        for name in SIDE_FILES:
            if (self.folder / name).exists() and not self.raw_config.get("quantization_config"):
                with self._blaming(name):
                    check_side_file(self._read_json(name))
        with self._blaming(CONFIG):
            return parse_config(self.raw_config)

    @cached_property
    def pooling(self) -> PoolingConfig:
        with self._blaming(MODULES):
            if self.is_gguf:
                return pooling_config.parse_pooling_type(gguf_model.pooling_type(self._gguf_model.metadata))
            if (self.folder / MODULES).exists():
                modules = json.loads((self.folder / MODULES).read_bytes())
            else:
                modules = [USUAL_POOLING] if (self.folder / USUAL_POOLING["path"]).exists() else []
            return pooling_config.parse_modules(modules, self._read_json)

    @cached_property
    def sampling_sources(self) -> dict[str, Default]:
        """What the model's makers recommend, for the fields that a request leaves unset, and where they say so."""
        file_name = self.config_name if self.is_gguf else GENERATION_CONFIG
        return model_defaults(self.generation_config, file_name, self.config.model_type)

    @cached_property
    def sampling_defaults(self) -> SamplingParams:
        fields = {name: default.value for name, default in self.sampling_sources.items()}
        with self._blaming(GENERATION_CONFIG):
            return SamplingParams(**fields)

    @cached_property
    def generation_config(self) -> JsonObject:
        return self._read_json(GENERATION_CONFIG, optional=True)

    @cached_property
    def eos_ids(self) -> set[int]:
        configs = [self.raw_config, self.raw_config.get("text_config") or {}]
        if "eos_token_id" in self.generation_config:
            configs = [self.generation_config]
        given = [config.get("eos_token_id") for config in configs]
        listed = [token for eos in given for token in (eos if isinstance(eos, list) else [eos])]
        return {token for token in listed if isinstance(token, int)}

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        """The ids of tokens such as `<|MASK|>`, for a process that has no need of the whole tokenizer."""
        with self._blaming(TOKENIZER):
            return {token["content"]: token["id"] for token in self._read_json(TOKENIZER)["added_tokens"]}

    @cached_property
    def vocabulary(self) -> dict[int, str]:
        """Each token's text, by its id."""
        with self._blaming(TOKENIZER):
            tokenizer = self._read_json(TOKENIZER)
            listed = tokenizer["model"]["vocab"]  # BPE has a map from text to id, and Unigram a list of (text, score).
            ids = listed if isinstance(listed, dict) else {text: token for token, (text, _) in enumerate(listed)}
            added = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
            return {token: text for text, token in ids.items()} | added

    @cached_property
    def tokenizer_eos_id(self) -> int | None:
        """The added token that the tokenizer's own config names as its EOS."""
        named = self._read_json(TOKENIZER_CONFIG, optional=True).get("eos_token", "")
        return self.added_tokens.get(named.get("content", "") if isinstance(named, dict) else named)

    @cached_property
    def indexed_shards(self) -> list[str]:
        """The names of the weights files that the index lists. A checkpoint in one file has no index."""
        with self._blaming(WEIGHTS_INDEX):
            return sorted(set(self._weight_map.values()))

    @cached_property
    def shards(self) -> list[str]:
        """The names of the weights files, with or without an index."""
        if self._pin:
            return list(self._pin.weights)
        if self.is_gguf:
            return shard_names(self.folder.name)
        return self.indexed_shards or sorted(path.name for path in self.folder.glob("*.safetensors"))

    @cached_property
    def tensors(self) -> dict[str, TensorLocation]:
        if not self.shards:
            raise ModelLoadError(f"{self.origin} has no .safetensors file; vsgl reads those and GGUF")
        tensors: dict[str, TensorLocation] = {}
        found_in: dict[str, str] = {}
        for shard in self.shards:
            for name, location in self._read_header(shard).items():
                if name in tensors and name not in self._weight_map:
                    raise ModelLoadError(
                        f"{name} is in both {found_in[name]} and {shard}; move one out of {self.origin}"
                    )
                if name not in tensors or self._weight_map[name] == shard:
                    tensors[name] = location
                    found_in[name] = shard
        return tensors

    @cached_property
    def is_quantized(self) -> bool:
        """Whether any weights are stored as small integers."""
        if self.is_gguf:
            return any(tensor.dtype not in gguf_model.FLOAT_TYPES for tensor in self.tensors.values())
        return self.config.packing is not None

    @cached_property
    def warnings(self) -> list[str]:
        warnings = list(self.config.warnings)
        if self.is_gguf:
            with self._blaming(CONFIG):
                if names := gguf_model.rounded_types(self._gguf_model):
                    warnings.append(f"vsgl has no kernel for {', '.join(names)}, so it holds those tensors as int8")
        return warnings

    @cached_property
    def _gguf_headers(self) -> dict[str, GgufHeader]:
        headers = {}
        for shard in self.shards:
            with self._blaming(shard):
                headers[shard] = read_header(self._path_of(shard))
        return headers

    @cached_property
    def _gguf_model(self) -> GgufHeader:
        """The first file's metadata, and the tensors of all."""
        headers = list(self._gguf_headers.values())
        metadata = headers[0].metadata
        if (count := metadata.get("split.count") or 1) != len(headers):
            raise ValueError(
                f"the model has {count} files; keep them together, under names that end in -of-{count:05}.gguf"
            )
        return GgufHeader(metadata, {name: tensor for header in headers for name, tensor in header.tensors.items()})

    def _from_gguf(self, name: str) -> str:
        """The text that one of the small files would have."""
        from vsgl.checkpoint import gguf_tokenizer  # Most processes have no need of the library that this imports.

        with self._blaming(name):
            model = self._gguf_model
            if name == TOKENIZER:
                return str(gguf_tokenizer.build_tokenizer(model.metadata).to_str())
            if name == TOKENIZER_CONFIG:
                return json.dumps(gguf_tokenizer.tokenizer_config(model.metadata))
            if name == GENERATION_CONFIG:
                return json.dumps(gguf_model.generation_config(model.metadata))
            return json.dumps(gguf_model.model_config(model))

    @cached_property
    def _weight_map(self) -> dict[str, str]:
        if not (self.folder / WEIGHTS_INDEX).exists():
            return {}
        with self._blaming(WEIGHTS_INDEX):
            return dict(self._read_json(WEIGHTS_INDEX)["weight_map"])

    def _read_json(self, name: str, optional: bool = False) -> JsonObject:
        if self.is_gguf and not self._pin:
            return dict(json.loads(self._from_gguf(name)))
        if optional and not (self.folder / name).exists():
            return {}
        with self._blaming(name):
            return dict(json.loads((self.folder / name).read_bytes()))

    def _path_of(self, shard: str) -> Path:
        return Path(f"/dev/fd/{self._pin.weights[shard].descriptor}") if self._pin else self.origin_of(shard)

    def _read_header(self, shard: str) -> dict[str, TensorLocation]:
        """We map tensors ourselves, since safetensors' reader would keep all that it has read in memory."""
        path = self._path_of(shard)
        if self.is_gguf:
            with self._blaming(shard):
                named = gguf_model.named_tensors(self._gguf_headers[shard], self.config)
                return {name: TensorLocation(path, **vars(tensor)) for name, tensor in named}
        try:
            # Opening the file with safetensors checks its header against its size.
            with safe_open(path, "numpy"), path.open("rb") as file:
                # On macOS every process that opens /dev/fd/N shares one offset, so each read gives its own.
                header_bytes = int.from_bytes(os.pread(file.fileno(), 8, 0), "little")
                header = json.loads(os.pread(file.fileno(), header_bytes, 8))
        except (OSError, SafetensorError) as error:
            raise ModelLoadError(
                f"cannot read {self.origin / shard}, which may be missing or cut off: {error}"
            ) from None
        header.pop("__metadata__", None)
        data_start = 8 + header_bytes
        locations = {}
        for name, entry in header.items():
            start, stop = entry["data_offsets"]
            locations[name] = TensorLocation(
                path, data_start + start, data_start + stop, entry["dtype"], entry["shape"]
            )
        return locations

    @contextmanager
    def _blaming(self, name: str) -> Iterator[None]:
        """Turn whatever goes wrong in the block into an error that names this file."""
        path = self.origin_of(name)
        try:
            yield
        except ValidationError as error:
            raise ModelLoadError(f"{path}: {explain(error)}") from None
        except KeyError as error:
            raise ModelLoadError(f"{path} has no {error}") from None
        except OSError as error:
            raise ModelLoadError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, TypeError, AttributeError) as error:
            raise ModelLoadError(f"{path}: {error}") from None
