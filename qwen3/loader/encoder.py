"""Loading one rank's part of an encoder, as BERT or as a vision tower.

These are the modules' names in the spec. Each has a `.weight`, and most have a `.bias`.

    encoder.{words, token_types, positions, norm}        vision.{patches, positions, norm, projector.up, projector.down}
    encoder.layers.N. and vision.layers.N.:
        attention.{query, key, value} or attention.qkv,  attention.{output, norm},  ffn.{gate, up, down, norm}

llama.cpp's files have one frame in `vision.patches.weight`, and the second in `vision.patches.weight.1`.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.config.rope import RopeConfig
from vsgl.checkpoint.spec import EncoderSpec, TextEncoderSpec, VisionSpec
from vsgl.kernels.interface import Heads, Kernels
from vsgl.protocol.errors import ModelLoadError
from vsgl.qwen3.encoder import EncoderLayer, FeedForward, LayerNorm, Linear, Table, TextEncoder
from vsgl.qwen3.loader.lora import Outputs
from vsgl.qwen3.loader.shards import rows_of
from vsgl.qwen3.model import Module
from vsgl.qwen3.rope import RotaryEmbedding
from vsgl.qwen3.sharding import ProcessGroup, RowParallel, partition
from vsgl.qwen3.vision import VisionTower
from vsgl.qwen3.weights import Weights, listed


@dataclass(frozen=True)
class EncoderLoader:
    stack: EncoderSpec
    weights: Weights
    kernels: Kernels
    group: ProcessGroup

    def layers(self, name: str) -> list[EncoderLayer]:
        layers = [self._layer(f"{name}.{number}") for number in range(self.stack.layers)]
        if unread := self.weights.unread(f"{name}."):
            raise ModelLoadError(
                f"the checkpoint has {listed(unread)}, for which an encoder of {self.stack.layers} such layers has no "
                "place, so its results would be wrong; check its config, or use another model"
            )
        return layers

    def norm(self, name: str) -> LayerNorm:
        size = self.stack.hidden_size
        weight, bias = (self.kernels.native(self.floats(f"{name}.{part}", size)) for part in ("weight", "bias"))
        return LayerNorm(self.kernels, weight, bias, self.stack.layer_norm_eps)

    def floats(self, name: str, *shape: int) -> Tensor:
        return self.weights.read(name, list(shape)).to(torch.float32, copy=True)

    def column_parallel(self, inputs: int, *parts: Outputs, has_bias: bool = True) -> Module:
        """Some outputs of each of these linear layers, as one."""
        read = self.weights.matrix
        matrix = self.kernels.matrix(
            tuple(read(f"{name}.weight", [size, inputs], own, range(inputs)) for name, size, own in parts)
        )
        if not has_bias:
            return matrix
        biases = [self.weights.read(f"{name}.bias", [size], own) for name, size, own in parts]
        return Linear(self.kernels, matrix, self.kernels.native(torch.cat(biases).float()))

    def row_parallel(self, name: str, outputs: int, inputs: int, own: range, has_bias: bool = True) -> Module:
        """The bias is added once, to the ranks' sum."""
        matrix = self.kernels.matrix(self.weights.matrix(f"{name}.weight", [outputs, inputs], range(outputs), own))
        whole = RowParallel(matrix, self.group) if self.group.size > 1 else matrix
        if not has_bias:
            return whole
        return Linear(self.kernels, whole, self.kernels.native(self.floats(f"{name}.bias", outputs)))

    def _layer(self, name: str) -> EncoderLayer:
        stack = self.stack
        hidden = stack.hidden_size
        heads = partition(stack.heads, self.group.rank, self.group.size, unit=1)
        own = rows_of(heads, stack.head_dim)
        qkv = [(f"{name}.attention.{part}", hidden, own) for part in ("query", "key", "value")]
        if f"{name}.attention.qkv.weight" in self.weights:
            thirds = (rows_of(heads, stack.head_dim, third * hidden) for third in range(3))
            qkv = [(f"{name}.attention.qkv", 3 * hidden, rows) for rows in thirds]
        return EncoderLayer(
            self.kernels,
            Heads(len(heads), len(heads), stack.head_dim),
            stack.norm_first,
            attention_norm=self.norm(f"{name}.attention.norm"),
            qkv_proj=self.column_parallel(hidden, *qkv, has_bias=stack.has_biases),
            o_proj=self.row_parallel(f"{name}.attention.output", hidden, hidden, own, stack.has_biases),
            mlp_norm=self.norm(f"{name}.ffn.norm"),
            mlp=self._mlp(f"{name}.ffn"),
        )

    def _mlp(self, name: str) -> FeedForward:
        stack = self.stack
        width = stack.mlp.width
        own = partition(width, self.group.rank, self.group.size)
        parts = [(f"{name}.up", width, own)]
        activation: Module = partial(self.kernels.gelu, tanh=stack.mlp.activation == "tanh_gelu")
        if stack.mlp.activation == "swiglu":
            parts.insert(0, (f"{name}.gate", width, own))
            activation = self.kernels.swiglu
        up_proj = self.column_parallel(stack.hidden_size, *parts, has_bias=stack.has_biases)
        down_proj = self.row_parallel(f"{name}.down", stack.hidden_size, width, own, stack.has_biases)
        return FeedForward(up_proj, activation, down_proj)


def load_text_encoder(
    checkpoint: Checkpoint, encoder: TextEncoderSpec, weights: Weights, kernels: Kernels, group: ProcessGroup
) -> TextEncoder:
    """Only the layers must have no tensors to spare. A checkpoint often keeps the heads of its pre-training."""
    spec = checkpoint.spec
    loader = EncoderLoader(encoder.stack, weights, kernels, group)
    hidden = spec.hidden_size
    words = weights.matrix("encoder.words.weight", [spec.vocab_size, hidden], range(spec.vocab_size), range(hidden))
    positions = None
    if encoder.positions:
        table = loader.floats("encoder.positions.weight", encoder.positions, hidden)
        positions = _table(table[encoder.first_position :])
    model = TextEncoder(
        kernels,
        # No product uses this matrix, and a backend's own layout makes looking up its rows slower.
        words=_table(words.clone()) if isinstance(words, Tensor) else kernels.matrix(words, few_rows=True).rows,
        token_types=_table(loader.floats("encoder.token_types.weight", encoder.token_types, hidden)),
        positions=positions,
        rope=None if positions else RotaryEmbedding(spec.rope, spec.rotary_dim),
        norm=loader.norm("encoder.norm"),
        layers=loader.layers("encoder.layers"),
    )
    weights.check_whole()
    checkpoint.check_unchanged()
    return model


def load_tower(checkpoint: Checkpoint, vision: VisionSpec, kernels: Kernels, group: ProcessGroup) -> VisionTower:
    stack = vision.stack
    if group.size > stack.heads:
        raise ModelLoadError(f"--tp is {group.size}, but the vision tower has {stack.heads} heads; use fewer ranks")
    loader = EncoderLoader(stack, Weights(checkpoint, kernels.precision), kernels, group)
    side = vision.position_side
    positions = loader.floats("vision.positions.weight", side * side, stack.hidden_size)
    rope = None
    if vision.rope_theta:
        plain = RopeConfig(rope_type="default", rope_theta=vision.rope_theta, original_max_position_embeddings=side)
        rope = RotaryEmbedding(plain, stack.head_dim // 2)
    tower = VisionTower(
        kernels,
        vision,
        patch_proj=_patch_proj(loader, vision),
        positions=positions.T.unflatten(1, (side, side)),
        rope=rope,
        layers=loader.layers("vision.layers"),
        norm=loader.norm("vision.norm"),
        projector=_projector(loader, vision, checkpoint.spec.hidden_size),
    )
    checkpoint.check_unchanged()
    return tower


def _patch_proj(loader: EncoderLoader, vision: VisionSpec) -> Module:
    """The convolution's windows do not overlap, so it is a matrix. Equal frames let their weights be added up."""
    hidden = vision.stack.hidden_size
    name = "vision.patches.weight"
    window = (vision.patch_size, vision.patch_size)
    if f"{name}.1" in loader.weights:
        weight = torch.stack([loader.floats(frame, hidden, 3, *window) for frame in (name, f"{name}.1")], dim=2)
    else:
        weight = loader.floats(name, hidden, 3, *([vision.frames] if vision.frames > 1 else []), *window)
    matrix = loader.kernels.matrix(weight.view(hidden, 3, vision.frames, -1).sum(2).flatten(1), exact=True)
    return Linear(loader.kernels, matrix, loader.kernels.native(loader.floats("vision.patches.bias", hidden)))


def _projector(loader: EncoderLoader, vision: VisionSpec, outputs: int) -> Module:
    width = vision.stack.hidden_size * vision.merge_size**2
    if not vision.has_mlp_projector:
        return loader.column_parallel(width, ("vision.projector.down", outputs, range(outputs)), has_bias=False)
    own = partition(width, loader.group.rank, loader.group.size)
    up_proj = loader.column_parallel(width, ("vision.projector.up", width, own))
    down_proj = loader.row_parallel("vision.projector.down", outputs, width, own)
    return FeedForward(up_proj, partial(loader.kernels.gelu, tanh=False), down_proj)


def _table(weight: Tensor) -> Table:
    return lambda ids: weight.index_select(0, torch.from_numpy(ids))
