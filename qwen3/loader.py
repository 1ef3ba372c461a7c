"""Building a decoder from a checkpoint: which tensor goes where."""

from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import tqdm

from vsgl.qwen3.config import ModelConfig
from vsgl.qwen3.kernels import Heads, Kernels
from vsgl.qwen3.model import Attention, Decoder, Layer, Mlp, Norm
from vsgl.qwen3.rope import Rotation
from vsgl.qwen3.weights import Weights


@dataclass(frozen=True)
class Loader:
    config: ModelConfig
    weights: Weights
    kernels: Kernels

    @property
    def heads(self) -> Heads:
        return Heads(self.config.num_attention_heads, self.config.num_key_value_heads, self.config.head_dim)

    def decoder(self, progress: bool = False) -> Decoder:
        config = self.config
        shape = (config.vocab_size, config.hidden_size)
        embedding = head = self.kernels.matrix(self.weights.read("model.embed_tokens.weight", *shape))
        if not config.tie_word_embeddings:
            head = self.kernels.matrix(self.weights.read("lm_head.weight", *shape))
        numbers = tqdm(range(config.num_hidden_layers), "Loading", unit="layer", leave=False, disable=not progress)
        layers = [self.layer(number) for number in numbers]
        rotation = Rotation(config.rope, config.head_dim)
        return Decoder(self.kernels, self.heads, rotation, embedding, layers, self.norm("model.norm"), head)

    def layer(self, number: int) -> Layer:
        name = f"model.layers.{number}"
        return Layer(
            self.norm(f"{name}.input_layernorm"),
            self.attention(f"{name}.self_attn", number),
            self.norm(f"{name}.post_attention_layernorm"),
            self.mlp(f"{name}.mlp"),
        )

    def attention(self, name: str, number: int) -> Attention:
        heads, hidden = self.heads, self.config.hidden_size
        counts = {"q": heads.query, "k": heads.kv, "v": heads.kv}
        qkv = [self.weights.read(f"{name}.{x}_proj.weight", count * heads.dim, hidden) for x, count in counts.items()]
        out = self.weights.read(f"{name}.o_proj.weight", hidden, heads.query * heads.dim)
        norms = None
        if self.config.family.qk_norm:
            norms = torch.stack([self.vector(f"{name}.{x}_norm", heads.dim) for x in "qk"])
        matrix, eps = self.kernels.matrix, self.config.rms_norm_eps
        return Attention(self.kernels, number, heads, matrix(torch.cat(qkv)), norms, eps, matrix(out))

    def mlp(self, name: str) -> Mlp:
        hidden, width = self.config.hidden_size, self.config.intermediate_size
        gate_up = [self.weights.read(f"{name}.{x}_proj.weight", width, hidden) for x in ("gate", "up")]
        down = self.weights.read(f"{name}.down_proj.weight", hidden, width)
        return Mlp(self.kernels, self.kernels.matrix(torch.cat(gate_up)), self.kernels.matrix(down))

    def norm(self, name: str) -> Norm:
        return Norm(self.kernels, self.vector(name, self.config.hidden_size), self.config.rms_norm_eps)

    def vector(self, name: str, size: int) -> Tensor:
        return self.weights.read(f"{name}.weight", size).to(self.kernels.device, torch.float32, copy=True)
