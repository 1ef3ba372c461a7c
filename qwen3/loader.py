"""Building one rank's decoder from a checkpoint: which slice of which tensor goes where."""

import torch
from torch import Tensor
from tqdm import tqdm

from vsgl.protocol.config import EngineConfig
from vsgl.qwen3.config import ModelConfig
from vsgl.qwen3.device_moe import DeviceMoe, DeviceTally
from vsgl.qwen3.kernels import Heads, Kernels, Matrix, through_torch
from vsgl.qwen3.model import Attention, Decoder, Function, Layer, Mlp, Norm
from vsgl.qwen3.moe import DISPATCHES, Experts, Router, Tally
from vsgl.qwen3.rope import Rotation
from vsgl.qwen3.sharding import Group, RowParallel, VocabParallel, head_share, share
from vsgl.qwen3.weights import Weights


class Loader:
    def __init__(
        self, config: ModelConfig, weights: Weights, kernels: Kernels, group: Group, settings: EngineConfig
    ) -> None:
        self.config, self.weights, self.kernels, self.group, self.settings = config, weights, kernels, group, settings
        self.query_heads, self.kv_heads = head_share(
            config.num_attention_heads, config.num_key_value_heads, group.rank, group.size
        )
        self.heads = Heads(len(self.query_heads), len(self.kv_heads), config.head_dim)
        self.tally = Tally(config.num_experts)
        plain = settings.ep_dispatch == "all-reduce" and not settings.expert_capacity_factor
        on_device = config.num_experts and plain and kernels.routes_on_device
        self.device_tally = DeviceTally(config.num_experts, kernels.device) if on_device else None

    def decoder(self, progress: bool = False) -> Decoder:
        config = self.config
        embedding = self.vocabulary("model.embed_tokens")
        head = embedding if config.tie_word_embeddings else self.vocabulary("lm_head")
        numbers = tqdm(range(config.num_hidden_layers), "Loading", unit="layer", leave=False, disable=not progress)
        layers = [self.layer(number) for number in numbers]
        rotation, norm = Rotation(config.rope, config.head_dim), self.norm("model.norm")
        return Decoder(
            self.kernels, self.heads, rotation, embedding, layers, norm, head, self.device_tally or self.tally
        )

    def vocabulary(self, name: str) -> Matrix:
        rows, group = self.config.vocab_size, self.group
        shares = [share(rows, rank, group.size) for rank in range(group.size)]
        matrix = self.kernels.matrix(self.outputs(name, rows, shares[group.rank]))
        return VocabParallel(matrix, shares, group) if group.size > 1 else matrix

    def layer(self, number: int) -> Layer:
        name = f"model.layers.{number}"
        return Layer(
            self.norm(f"{name}.input_layernorm"),
            self.attention(f"{name}.self_attn", number),
            self.norm(f"{name}.post_attention_layernorm"),
            self.moe(f"{name}.mlp") if self.config.is_sparse(number) else self.mlp(f"{name}.mlp"),
        )

    def attention(self, name: str, number: int) -> Attention:
        config, dim = self.config, self.config.head_dim
        q, kv = (
            (count * dim, range(own.start * dim, own.stop * dim))
            for count, own in (
                (config.num_attention_heads, self.query_heads),
                (config.num_key_value_heads, self.kv_heads),
            )
        )
        qkv = torch.cat([self.outputs(f"{name}.{x}_proj", *part) for x, part in (("q", q), ("k", kv), ("v", kv))])
        out = self.summed(self.inputs(f"{name}.o_proj", *q))
        norms = None
        if config.family.qk_norm:
            norms = self.kernels.native(torch.stack([self.vector(f"{name}.{x}_norm", dim) for x in "qk"]))
        return Attention(self.kernels, number, self.heads, self.kernels.matrix(qkv), norms, config.rms_norm_eps, out)

    def mlp(self, name: str) -> Mlp:
        width = self.config.intermediate_size
        own = share(width, self.group.rank, self.group.size)
        down = self.summed(self.inputs(f"{name}.down_proj", width, own))
        return Mlp(self.kernels, self.kernels.matrix(self.gate_up(name, width, own)), down)

    def moe(self, name: str) -> Function:
        config, settings = self.config, self.settings
        count, width, hidden = config.num_experts, config.moe_intermediate_size, config.hidden_size
        team_size = self.group.size // settings.ep
        team, member = divmod(self.group.rank, team_size)
        ids, own = range(team, count, settings.ep), share(width, member, team_size)
        if f"{name}.experts.gate_up_proj" in self.weights.stored:  # All the experts in two tensors.
            read, halves = self.weights.read, (own, range(width + own.start, width + own.stop))
            gate_ups = (
                torch.cat(
                    [read(f"{name}.experts.gate_up_proj", [count, 2 * width, hidden], e, half) for half in halves]
                )
                for e in ids
            )
            downs = (read(f"{name}.experts.down_proj", [count, hidden, width], e, range(hidden), own) for e in ids)
        else:
            gate_ups = (self.gate_up(f"{name}.experts.{e}", width, own) for e in ids)
            downs = (self.inputs(f"{name}.experts.{e}.down_proj", width, own) for e in ids)
        gate = self.outputs(f"{name}.gate", count, range(count))
        experts = Experts(
            self.kernels,
            ids,
            self.kernels.matrices(gate_ups, (len(ids), 2 * len(own), hidden)),
            self.kernels.matrices(downs, (len(ids), hidden, len(own))),
        )
        top_k, capacity = config.num_experts_per_tok, settings.expert_capacity_factor
        # The router is small, and an error in it would send a token to other experts.
        router = Router(self.kernels.matrix(gate, exact=True), top_k, config.norm_topk_prob, capacity, self.tally)
        if self.device_tally:
            return DeviceMoe(router, experts, self.group, self.device_tally)
        return through_torch(DISPATCHES[settings.ep_dispatch](router, experts, self.group))

    def summed(self, weight: Tensor) -> Function:
        matrix = self.kernels.matrix(weight)
        return through_torch(RowParallel(matrix, self.group)) if self.group.size > 1 else matrix

    def gate_up(self, name: str, width: int, own: range) -> Tensor:
        return torch.cat([self.outputs(f"{name}.{x}_proj", width, own) for x in ("gate", "up")])

    def outputs(self, name: str, width: int, own: range) -> Tensor:
        """Some outputs of a layer that reads the hidden state."""
        return self.weights.read(f"{name}.weight", [width, self.config.hidden_size], own)

    def inputs(self, name: str, width: int, own: range) -> Tensor:
        """Some inputs of a layer that writes the hidden state."""
        hidden = self.config.hidden_size
        return self.weights.read(f"{name}.weight", [hidden, width], range(hidden), own)

    def norm(self, name: str) -> Norm:
        return Norm(
            self.kernels, self.kernels.native(self.vector(name, self.config.hidden_size)), self.config.rms_norm_eps
        )

    def vector(self, name: str, size: int) -> Tensor:
        return self.weights.read(f"{name}.weight", [size]).to(torch.float32, copy=True)
