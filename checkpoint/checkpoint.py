"""A model as every process sees it: its spec, its generation defaults, its special tokens, and where its tensors are.

It imports no torch. Each part is read when it is first asked for, from the `Format` in which the model is stored.
"""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from vsgl.checkpoint.config.pooling import PoolingConfig
from vsgl.checkpoint.config.sampling import Default, model_defaults
from vsgl.checkpoint.families import find_family
from vsgl.checkpoint.formats.format import Format, FormatName, TensorLocation
from vsgl.checkpoint.formats.gguf_model import GgufModel
from vsgl.checkpoint.formats.gguf_projector_search import ProjectorChoice
from vsgl.checkpoint.formats.pin import HeldFile, Pin
from vsgl.checkpoint.formats.safetensors_folder import SafetensorsFolder
from vsgl.checkpoint.formats.small_files import (
    CONFIG,
    GENERATION_CONFIG,
    IMAGE_PROCESSOR_CONFIG,
    PROCESSOR_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    blaming,
)
from vsgl.checkpoint.spec import ModelSpec, VisionSpec
from vsgl.protocol.errors import ModelLoadError
from vsgl.protocol.messages import DiffusionInfo
from vsgl.protocol.params import SamplingParams
from vsgl.protocol.validation import JsonObject
from vsgl.runtime.config import NO_PROJECTOR

__all__ = ["TOKENIZER", "Checkpoint"]


class Checkpoint:
    """Every fault in a file is a `ModelLoadError` that names the file."""

    def __init__(self, folder: Path | str, mmproj: str | None = None) -> None:
        """`folder` may also be a GGUF file, or any one of a GGUF model's files. `mmproj` is the value of that flag."""
        self.folder = Path(folder)
        self._pin = Pin.find(self.folder)
        found: FormatName = "gguf" if self.folder.is_file() else "safetensors"
        self.format: Format
        if (self._pin.format if self._pin else found) == "gguf":
            self.format = GgufModel(self.folder, self._pin, mmproj)
        elif mmproj in (None, NO_PROJECTOR):
            self.format = SafetensorsFolder(self.folder, self._pin)
        else:
            raise ModelLoadError(
                f"--mmproj is for a GGUF model, but {folder} has safetensors, which hold their own vision tower if "
                "they have one; leave it out"
            )
        self.origin = self.format.origin  # Errors name this path, which the user knows.

    @property
    def spec(self) -> ModelSpec:
        return self.format.spec

    @property
    def tensors(self) -> dict[str, TensorLocation]:
        return self.format.tensors

    @property
    def pooling(self) -> PoolingConfig:
        return self.format.pooling

    @cached_property
    def vision(self) -> VisionSpec | None:
        """The vision tower, with its image processor's settings. Some copies of a model keep its config but not it."""
        if not (vision := self.spec.vision) or not self.has_tensor("vision.patches.weight"):
            return None
        nested = self.format.read_json(PROCESSOR_CONFIG, optional=True).get("image_processor")
        given = nested or self.format.read_json(IMAGE_PROCESSOR_CONFIG, optional=True)
        # The family knows the processor's class, of which transformers has had several spellings.
        own = {key: value for key, value in given.items() if value is not None and key != "image_processor_type"}
        return replace(vision, processor=vision.processor | own)

    @property
    def projector(self) -> ProjectorChoice:
        """The file that has a GGUF model's vision tower."""
        return self.format.projector if isinstance(self.format, GgufModel) else ProjectorChoice()

    def has_tensor(self, name: str) -> bool:
        """`name` is the one in the spec."""
        return self.format.stored_name(name) in self.tensors

    @property
    def warnings(self) -> list[str]:
        return [*self.spec.warnings, *self.format.warnings]

    def write_small_files(self, target: Path) -> None:
        """Put all that is read, other than the weights, into a folder."""
        self.format.write_small_files(target)

    def origin_of_tensor(self, name: str) -> Path:
        """The user's file that has the tensor of this stored name."""
        path = self.tensors[name].path
        if not self._pin:
            return path
        return next(self.format.origin_of(shard) for shard, file in self._pin.weights.items() if file.path == path)

    def check_unchanged(self) -> None:
        """Raise if something has written into the weights since they were pinned."""
        for shard, file in self._pin.weights.items() if self._pin else ():
            origin = self.format.origin_of(shard)
            with blaming(origin):
                if HeldFile.of(file.descriptor) != file:
                    raise ModelLoadError(
                        f"{origin} has been overwritten since the engine started, so the model that it was serving "
                        "cannot be loaded again; start the engine anew to serve the new one"
                    )

    @cached_property
    def raw_config(self) -> JsonObject:
        return self.format.read_json(CONFIG)

    @cached_property
    def sampling_sources(self) -> dict[str, Default]:
        """What the model's makers recommend, for the fields that a request leaves unset, and where they say so."""
        generation = self.generation_config
        family = find_family(self.spec.model_type)
        return model_defaults(generation, self.format.generation_config_name, family.sampling)

    @cached_property
    def sampling_defaults(self) -> SamplingParams:
        fields = {name: default.value for name, default in self.sampling_sources.items()}
        with blaming(self.format.origin_of(GENERATION_CONFIG)):
            return SamplingParams(**fields)

    @cached_property
    def generation_config(self) -> JsonObject:
        return self.format.read_json(GENERATION_CONFIG, optional=True)

    @cached_property
    def eos_ids(self) -> set[int]:
        configs = [self.raw_config, self.raw_config.get("text_config") or {}]
        if "eos_token_id" in self.generation_config:
            configs = [self.generation_config]
        given = [config.get("eos_token_id") for config in configs]
        listed = [token for eos in given for token in (eos if isinstance(eos, list) else [eos])]
        return {token for token in listed if isinstance(token, int)}

    @cached_property
    def suppressed_ids(self) -> list[int]:
        """The tokens that the model must never write, such as the ends of an image in Gemma 4."""
        with blaming(self.format.origin_of(GENERATION_CONFIG)):
            listed = self.generation_config.get("suppress_tokens") or []
            return [int(token) for token in listed if 0 <= token < self.spec.vocab_size]

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        """The ids of tokens such as `<|MASK|>`, for a process that has no need of the whole tokenizer."""
        with blaming(self.format.origin_of(TOKENIZER)):
            return {token["content"]: token["id"] for token in self.format.read_json(TOKENIZER)["added_tokens"]}

    @cached_property
    def vocabulary(self) -> dict[int, str]:
        """Each token's text, by its id."""
        with blaming(self.format.origin_of(TOKENIZER)):
            tokenizer = self.format.read_json(TOKENIZER)
            listed = tokenizer["model"]["vocab"]  # BPE has a map from text to id, and Unigram a list of (text, score).
            ids = listed if isinstance(listed, dict) else {text: token for token, (text, _) in enumerate(listed)}
            added = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
            return {token: text for text, token in ids.items()} | added

    @cached_property
    def tokenizer_eos_id(self) -> int | None:
        """The added token that the tokenizer's own config names as its EOS."""
        named = self.format.read_json(TOKENIZER_CONFIG, optional=True).get("eos_token", "")
        return self.added_tokens.get(named.get("content", "") if isinstance(named, dict) else named)

    @cached_property
    def diffusion(self) -> DiffusionInfo | None:
        """This is None for an autoregressive model."""
        if not (diffusion := self.spec.diffusion):
            return None
        added = self.added_tokens
        mask_id = added.get(diffusion.mask_token) if diffusion.mask_token_id is None else diffusion.mask_token_id
        if mask_id is None or mask_id >= self.spec.vocab_size:
            raise ModelLoadError(
                f"{self.origin} needs a mask_token_id below {self.spec.vocab_size} in config.json, "
                f"or a token {diffusion.mask_token}"
            )
        stop_ids = [added[token] for token in diffusion.stop_tokens if token in added]
        return DiffusionInfo(mask_id, diffusion.full_attention, diffusion.block_length, stop_ids)
