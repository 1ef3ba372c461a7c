"""Building the decoder layer by layer, as each `LayerSpec` says, and refusing any tensor that is left over."""

from collections.abc import Iterable, Sequence

import torch

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.kernels.interface import Kernels
from vsgl.protocol.errors import ModelLoadError
from vsgl.qwen3.loader.attention import own_heads
from vsgl.qwen3.loader.layer import load_layer
from vsgl.qwen3.loader.lora import Adapter, LoraLoader
from vsgl.qwen3.loader.mlp import MoeLoader
from vsgl.qwen3.loader.mtp import load_mtp_head
from vsgl.qwen3.loader.shards import Shards
from vsgl.qwen3.loader.vocabulary import load_embedding_and_head
from vsgl.qwen3.model import Decoder, DecoderLayer
from vsgl.qwen3.rope import RotaryEmbedding
from vsgl.qwen3.sharding import ProcessGroup
from vsgl.qwen3.weights import Weights, listed
from vsgl.runtime import log
from vsgl.runtime.config import EngineConfig
from vsgl.runtime.progress import with_progress


class Loader:
    def __init__(
        self,
        checkpoint: Checkpoint,
        kernels: Kernels,
        group: ProcessGroup,
        config: EngineConfig,
        adapters: Sequence[Adapter] = (),
    ) -> None:
        self.checkpoint = checkpoint
        self.spec = checkpoint.spec
        self.kernels = kernels
        self.config = config
        self.is_first_on_host = group.rank == config.local_ranks[0]
        self.weights = Weights(checkpoint, kernels.precision)
        self.lora = LoraLoader(adapters, kernels, torch.float32 if config.dtype == "float32" else torch.bfloat16)
        self.shards = Shards(self.spec, self.weights, kernels, group, self.lora)
        self.moe = MoeLoader(self.shards, config)

    def decoder(self, progress: bool = False, with_mtp: bool = False) -> Decoder:
        """Each host's first rank logs how far it has come. With `progress` it draws a bar instead."""
        spec = self.spec
        numbers = self._announce(progress) if self.is_first_on_host else range(len(spec.layers))
        embedding, lm_head = load_embedding_and_head(self.shards)
        layers = [self._layer(number) for number in numbers]
        rope = self._rope()
        norm = self.shards.norm("model.norm")
        mtp = load_mtp_head(self.shards, self.config) if with_mtp else None
        self._check_leftovers()
        self.lora.check_all_placed()
        if self.is_first_on_host:  # The files are in the page cache by now, so this is quick.
            self.weights.check_whole()
        # This comes after the last read, so that it also notices a file that was written while it loaded.
        self.checkpoint.check_unchanged()
        heads = own_heads(spec.attention_mixers[0], self.shards.group)
        counters = self.moe.router.counters
        return Decoder(self.kernels, heads, rope, embedding, layers, norm, lm_head, counters, self.lora.choice, mtp)

    def _announce(self, bar: bool) -> Iterable[int]:
        """Say what is about to be done. Returns the layers' numbers, which report the progress as they are taken."""
        doing = "loading the weights"
        if quantization := self.kernels.precision.quantization:
            what = "any floats" if self.checkpoint.format.is_quantized else "them"
            doing += f" and quantising {what} to {quantization}"
        log.info("%s", doing)
        return with_progress(len(self.spec.layers), doing, "layers", bar=bar)

    def _layer(self, number: int) -> DecoderLayer:
        name = f"model.layers.{number}"
        mixer = self.spec.layers[number].mixer
        # Its place in the KV cache or in the state pool is its number among the layers that have that kind of mixer.
        index = sum(type(earlier.mixer) is type(mixer) for earlier in self.spec.layers[:number])
        layer = load_layer(self.shards, self.moe, self.spec.layers[number], name, index)
        if unread := self.weights.unread(f"{name}."):
            raise ModelLoadError(
                f"the checkpoint has {listed(unread)}, for which vsgl's {self.spec.model_type} decoder has no place, "
                f"so its answers would be wrong; check model_type in {self.checkpoint.format.config_name}"
            )
        return layer

    def _rope(self) -> RotaryEmbedding:
        dim = self.spec.rotary_dim
        divisors = self.shards.vector("rope_freqs", dim // 2) if "rope_freqs.weight" in self.weights else 1
        return RotaryEmbedding(self.spec.rope, dim, divisors, self.spec.mrope_section)

    def _check_leftovers(self) -> None:
        """Account for the tensors that belong to none of the layers that were loaded."""
        count = len(self.spec.layers)
        self.weights.skip(*(f"model.layers.{number}." for number in range(count, count + self.spec.mtp_layers)))
        if unread := self.weights.unread("model.layers."):
            raise ModelLoadError(
                f"{self.checkpoint.format.config_name} gives {count} layers, but the checkpoint also has "
                f"{listed(unread)}; correct the number, or remove those tensors"
            )
        if unread := self.weights.unread(""):
            raise ModelLoadError(
                f"the checkpoint has {listed(unread)}, for which vsgl's {self.spec.model_type} decoder has no place; "
                "use another model, or remove those tensors if its answers do not depend on them"
            )
