"""Building the decoder layer by layer, as each `LayerSpec` says, and refusing any tensor that is left over."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.spec import DeltaNetSpec
from vsgl.kernels.interface import Kernels
from vsgl.protocol.errors import ModelLoadError
from vsgl.qwen3.loader.attention import cache_spec
from vsgl.qwen3.loader.layer import load_layer
from vsgl.qwen3.loader.lora import Adapter, LoraLoader
from vsgl.qwen3.loader.mlp import MoeLoader
from vsgl.qwen3.loader.mtp import load_mtp_head
from vsgl.qwen3.loader.per_layer import load_per_layer_embedding, load_per_layer_input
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
        per_layer = load_per_layer_embedding(self.shards) if spec.per_layer_width else None
        rope = self._rope()
        norm = self.shards.norm("model.norm")
        mtp = load_mtp_head(self.shards, self.config) if with_mtp else None
        self._check_leftovers()
        self.lora.check_all_placed()
        if self.is_first_on_host:  # The files are in the page cache by now, so this is quick.
            self.weights.check_whole()
        # This comes after the last read, so that it also notices a file that was written while it loaded.
        self.checkpoint.check_unchanged()
        windowed = spec.kv_mixers(windowed=True)
        return Decoder(
            self.kernels,
            cache_spec(self.shards, windowed=False, more_layers=bool(mtp)),
            rope,
            embedding,
            layers,
            norm,
            lm_head,
            self.moe.router.counters,
            self.lora.choice,
            mtp,
            window_spec=cache_spec(self.shards, windowed=True) if windowed else None,
            window_rope=self._window_rope(rope) if windowed else None,
            per_layer=per_layer,
            sharing_layers=len(spec.layers) - len(spec.prompt_layers),
            embedding_scale=spec.embedding_scale,
            logit_cap=spec.logit_cap,
        )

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
        layer = load_layer(self.shards, self.moe, self.spec.layers[number], name, self._place(number))
        if self.spec.per_layer_width:
            layer = replace(layer, per_layer=load_per_layer_input(self.shards, name, number))
        if unread := self.weights.unread(f"{name}."):
            raise ModelLoadError(
                f"the checkpoint has {listed(unread)}, for which vsgl's {self.spec.model_type} decoder has no place, "
                f"so its answers would be wrong; check model_type in {self.checkpoint.format.config_name}"
            )
        return layer

    def _place(self, number: int) -> int:
        """A layer's place in the state pool or in the KV cache, which has the layers with a window last."""
        mixers = [layer.mixer for layer in self.spec.layers[: number + 1]]
        own = mixers[-1]
        if isinstance(own, DeltaNetSpec):
            return mixers.count(own) - 1
        first = len(self.spec.kv_mixers(windowed=False)) if own.window else 0
        return first + mixers.count(replace(own, shares_kv=False)) - 1

    def _window_rope(self, usual: RotaryEmbedding) -> RotaryEmbedding:
        own = self.spec.window_rope
        return RotaryEmbedding(own, self.spec.kv_mixers(windowed=True)[0].head_dim) if own else usual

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
