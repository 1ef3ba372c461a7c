"""Building one rank's decoder from a checkpoint: which shard of which tensor goes where."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from vsgl.checkpoint.gguf_model import YES_NO_HEAD
from vsgl.checkpoint.model_config import ModelConfig
from vsgl.checkpoint.model_task import SCORE_HEAD
from vsgl.kernels.interface import Heads, Kernels, Matrix, through_torch
from vsgl.kernels.quantized_weight import Part, Weight, join
from vsgl.protocol.errors import ModelLoadError
from vsgl.qwen3.delta_net_weights import DeltaNetWeights
from vsgl.qwen3.device_moe import DeviceExpertCounters, DeviceMoe
from vsgl.qwen3.families import FAMILIES, layer_spec
from vsgl.qwen3.model import MLP, Attention, Decoder, DecoderLayer, GatedDeltaNet, Module, RMSNorm, WithSharedExpert
from vsgl.qwen3.moe import DISPATCHES, ExpertCounters, Experts, Router
from vsgl.qwen3.rope import RotaryEmbedding
from vsgl.qwen3.sharding import ProcessGroup, RowParallel, VocabParallel, partition, partition_heads
from vsgl.qwen3.weights import Weights
from vsgl.runtime import log
from vsgl.runtime.config import EngineConfig
from vsgl.runtime.progress import with_progress

COMPARED_ROWS = 4096
LISTED_NAMES = 3  # A message names this many tensors, and counts the rest.


class Loader:
    def __init__(
        self, shape: ModelConfig, weights: Weights, kernels: Kernels, group: ProcessGroup, config: EngineConfig
    ) -> None:
        self.shape = shape
        self.family = FAMILIES[shape.model_type]
        self.weights = weights
        self.kernels = kernels
        self.group = group
        self.config = config
        self.query_heads, self.kv_heads = partition_heads(
            shape.num_attention_heads, shape.num_key_value_heads, group.rank, group.size
        )
        self.heads = Heads(len(self.query_heads), len(self.kv_heads), shape.head_dim)
        # All-to-all dispatch and a capacity factor both need the routes on the host.
        needs_host = config.ep_dispatch != "all-reduce" or config.expert_capacity_factor
        self.expert_counters: ExpertCounters | DeviceExpertCounters = ExpertCounters(shape.num_experts)
        if shape.num_experts and kernels.route and not needs_host:
            self.expert_counters = DeviceExpertCounters(shape.num_experts, kernels.device)

    def decoder(self, progress: bool = False) -> Decoder:
        """Each host's first rank logs how far it has come. With `progress` it draws a bar instead."""
        shape = self.shape
        numbers: Iterable[int] = range(shape.num_hidden_layers)
        if self.group.rank == self.config.local_ranks[0]:
            doing = "loading the weights"
            if self.config.quantization:
                is_quantized = self.weights.checkpoint.is_quantized
                doing += f" and quantising {'any floats' if is_quantized else 'them'} to {self.config.quantization}"
            log.info("%s", doing)
            numbers = with_progress(shape.num_hidden_layers, doing, "layers", bar=progress)
        embedding, lm_head = self.embedding_and_head()
        layers = [self.layer(number) for number in numbers]
        divisors = self.vector("rope_freqs", shape.rotary_dim // 2) if "rope_freqs.weight" in self.weights else 1
        rope = RotaryEmbedding(shape.rope, shape.rotary_dim, divisors)
        norm = self.norm("model.norm")
        self.check_leftovers()
        if self.group.rank == self.config.local_ranks[0]:  # The files are in the page cache by now, so this is quick.
            self.weights.check_whole()
        # This comes after the last read, so that it also notices a file that was written while it loaded.
        self.weights.checkpoint.check_unchanged()
        return Decoder(self.kernels, self.heads, rope, embedding, layers, norm, lm_head, self.expert_counters)

    def check_leftovers(self) -> None:
        """Account for the tensors that belong to none of the layers that were loaded."""
        count = self.shape.num_hidden_layers
        mtp_layers = range(count, count + self.shape.num_nextn_predict_layers)
        self.weights.skip(*(f"model.layers.{number}." for number in mtp_layers))
        if unread := self.weights.unread("model.layers."):
            raise ModelLoadError(
                f"{self.weights.checkpoint.config_name} gives {count} layers, but the checkpoint also has "
                f"{_listed(unread)}; correct the number, or remove those tensors"
            )
        if unread := self.weights.unread(""):
            raise ModelLoadError(
                f"the checkpoint has {_listed(unread)}, for which vsgl's {self.shape.model_type} decoder has no place; "
                "use another model, or remove those tensors if its answers do not depend on them"
            )

    def embedding_and_head(self) -> tuple[Matrix, Matrix]:
        """A tied pair may be saved under either name, or both. If the two differ, both are used, as in transformers."""
        names = ["model.embed_tokens", "lm_head"]
        if self.weights.head == "yes_no":
            self.weights.skip("lm_head.")
            return self.vocabulary(names[0]), self.kernels.matrix(self.yes_and_no(), exact=True)
        if self.weights.head == "none":  # No request for logits is accepted, so the embedding stands in for the head.
            embedding = self.vocabulary(names[0])
            return embedding, embedding
        if self.shape.tie_word_embeddings:
            saved = [name for name in names if f"{name}.weight" in self.weights] or names[:1]
            if len(saved) == 1 or self.are_equal(*saved):
                shared = self.vocabulary(saved[0])
                return shared, shared
            if self.group.rank == 0:
                log.warning("config.json ties the head to the embedding, but the saved head differs, and is used")
        return self.vocabulary(names[0]), self.vocabulary(names[1])

    def yes_and_no(self) -> Tensor:
        """A classifier's score is the sigmoid of its one logit, which is the softmax of that logit against zero."""
        if SCORE_HEAD not in self.weights:
            return self.weights.read(YES_NO_HEAD, [2, self.shape.hidden_size])
        score = self.weights.read(SCORE_HEAD, [1, self.shape.hidden_size])
        return torch.cat([score, torch.zeros_like(score)])

    def are_equal(self, first: str, second: str) -> bool:
        """Compare two [vocabulary, hidden] weights a few rows at a time, so that neither is ever whole in memory."""
        size = self.shape.vocab_size
        shape = [size, self.shape.hidden_size]
        for start in range(0, size, COMPARED_ROWS):
            rows = range(start, min(size, start + COMPARED_ROWS))
            ours, theirs = (self.weights.read(f"{name}.weight", shape, rows) for name in (first, second))
            if not torch.equal(ours, theirs):
                return False
        return True

    def vocabulary(self, name: str) -> Matrix:
        size = self.shape.vocab_size
        shards = [partition(size, rank, self.group.size) for rank in range(self.group.size)]
        matrix = self.kernels.matrix(self.output_shard(name, size, shards[self.group.rank]))
        return VocabParallel(matrix, shards, self.group) if self.group.size > 1 else matrix

    def layer(self, number: int) -> DecoderLayer:
        name = f"model.layers.{number}"
        spec = layer_spec(self.shape, number)
        mlps: dict[str, Callable[[str], Module]] = {
            "dense": self.mlp,
            "experts": self.moe,
            "experts_and_shared": self.moe_and_shared,
        }
        layer = DecoderLayer(
            self.norm(f"{name}.input_layernorm"),
            self.attention(name, spec.index) if spec.mixer == "attention" else self.delta_net(name, spec.index),
            self.norm(f"{name}.post_attention_layernorm"),
            mlps[spec.mlp](f"{name}.mlp"),
        )
        if unread := self.weights.unread(f"{name}."):
            raise ModelLoadError(
                f"the checkpoint has {_listed(unread)}, for which vsgl's {self.shape.model_type} decoder has no place, "
                f"so its answers would be wrong; check model_type in {self.weights.checkpoint.config_name}"
            )
        return layer

    def attention(self, layer: str, index: int) -> Attention:
        name = f"{layer}.self_attn"
        shape = self.shape
        dim = shape.head_dim
        q_width = shape.num_attention_heads * dim
        kv_width = shape.num_key_value_heads * dim
        q_shard = range(self.query_heads.start * dim, self.query_heads.stop * dim)
        kv_shard = range(self.kv_heads.start * dim, self.kv_heads.stop * dim)
        shards = {"q_proj": (q_width, q_shard), "k_proj": (kv_width, kv_shard), "v_proj": (kv_width, kv_shard)}
        gate_proj = qkv_bias = qk_norms = None
        if self.family.gated_attention:
            halves = [range(start, start + dim) for start in range(2 * q_shard.start, 2 * q_shard.stop, dim)]
            parts = [self.output_shard(f"{name}.q_proj", 2 * q_width, half) for half in halves]
            queries = parts[::2]
            gate_proj = self.kernels.matrix(join(*parts[1::2]))
        else:
            queries = [self.output_shard(f"{name}.q_proj", q_width, q_shard)]
        k, v = (self.output_shard(f"{name}.{one}", kv_width, kv_shard) for one in ("k_proj", "v_proj"))
        qkv_proj = self.kernels.matrix(join(*queries, k, v))
        o_proj = self.row_parallel(self.input_shard(f"{name}.o_proj", q_width, q_shard))
        if self.family.qkv_bias:
            biases = [self.weights.read(f"{name}.{one}.bias", [size], own) for one, (size, own) in shards.items()]
            qkv_bias = self.kernels.native(torch.cat(biases).float())
        if self.family.qk_norm:
            norms = [self.norm_weight(f"{name}.q_norm", dim), self.norm_weight(f"{name}.k_norm", dim)]
            qk_norms = self.kernels.native(torch.stack(norms))
        eps = shape.rms_norm_eps
        return Attention(self.kernels, index, self.heads, qkv_proj, qkv_bias, qk_norms, eps, gate_proj, o_proj)

    def delta_net(self, layer: str, index: int) -> GatedDeltaNet:
        name = f"{layer}.linear_attn"
        assert self.shape.hybrid
        kernels = self.kernels
        own = DeltaNetWeights(self.shape.hybrid, self.weights, self.group)
        qkv, z = own.qkv_and_z(name)
        return GatedDeltaNet(
            kernels,
            index,
            own.heads,
            qkv_proj=kernels.matrix(qkv),
            conv=kernels.native(own.conv(name)),
            ba_proj=kernels.matrix(own.ba(name), exact=True),
            decay=kernels.native(own.decay(name)),
            z_proj=kernels.matrix(z),
            norm=kernels.native(self.vector(f"{name}.norm", own.heads.value_dim)),  # This norm is not zero-centred.
            eps=self.shape.rms_norm_eps,
            out_proj=self.row_parallel(own.out(name)),
        )

    def mlp(self, name: str) -> MLP:
        width = self.shape.intermediate_size
        shard = partition(width, self.group.rank, self.group.size)
        down_proj = self.row_parallel(self.input_shard(f"{name}.down_proj", width, shard))
        return MLP(self.kernels, self.kernels.matrix(self.gate_up(name, width, shard)), down_proj)

    def moe_and_shared(self, name: str) -> WithSharedExpert:
        gate = self.weights.read(f"{name}.shared_expert_gate.weight", [1, self.shape.hidden_size])
        shared_expert = self.mlp(f"{name}.shared_expert")
        return WithSharedExpert(self.kernels, self.moe(name), shared_expert, self.kernels.matrix(gate, exact=True))

    def moe(self, name: str) -> Module:
        shape = self.shape
        experts = self.experts(f"{name}.experts")
        gate = self.weights.read(f"{name}.gate.weight", [shape.num_experts, shape.hidden_size])
        # The router is never quantised. It is small, and an error in it would send a token to other experts.
        router = Router(
            self.kernels.matrix(gate, exact=True),
            shape.num_experts_per_tok,
            shape.norm_topk_prob,
            self.config.expert_capacity_factor,
        )
        if isinstance(self.expert_counters, DeviceExpertCounters):
            return DeviceMoe(router, experts, self.group, self.expert_counters)
        return through_torch(DISPATCHES[self.config.ep_dispatch](router, experts, self.group, self.expert_counters))

    def experts(self, name: str) -> Experts:
        """This rank's EP group has every `ep`-th expert, and this rank has a shard of each one's width."""
        width = self.shape.moe_intermediate_size
        hidden = self.shape.hidden_size
        ep_group_size = self.group.size // self.config.ep
        ep_group, rank_in_group = divmod(self.group.rank, ep_group_size)
        ids = range(ep_group, self.shape.num_experts, self.config.ep)
        shard = partition(width, rank_in_group, ep_group_size)
        if f"{name}.gate_up_proj" in self.weights:
            gate_ups, downs = self.fused_experts(name, ids, shard)
        else:
            # Another EP group's experts are read, and accounted for, by that group's ranks.
            self.weights.skip(*(f"{name}.{expert}." for expert in range(self.shape.num_experts) if expert not in ids))
            gate_ups = (self.gate_up(f"{name}.{expert}", width, shard) for expert in ids)
            downs = (self.input_shard(f"{name}.{expert}.down_proj", width, shard) for expert in ids)
        gate_up_proj = self.kernels.matrices(gate_ups, (len(ids), 2 * len(shard), hidden))
        down_proj = self.kernels.matrices(downs, (len(ids), hidden, len(shard)))
        return Experts(self.kernels, ids, gate_up_proj, down_proj)

    def fused_experts(self, name: str, ids: range, shard: range) -> tuple[Iterator[Weight], Iterator[Weight]]:
        """Read the layout in which two tensors hold all of a layer's experts."""
        count = self.shape.num_experts
        width = self.shape.moe_intermediate_size
        hidden = self.shape.hidden_size
        up_shard = range(width + shard.start, width + shard.stop)
        if not ids:  # There are more EP groups than experts. Other ranks read these tensors, and account for them.
            self.weights.skip(f"{name}.gate_up_proj", f"{name}.down_proj")

        def gate_up(expert: int) -> Weight:
            read = partial(self.weights.matrix, f"{name}.gate_up_proj", [count, 2 * width, hidden], expert)
            return join(read(shard, range(hidden)), read(up_shard, range(hidden)))

        def down(expert: int) -> Weight:
            return self.weights.matrix(f"{name}.down_proj", [count, hidden, width], expert, range(hidden), shard)

        return map(gate_up, ids), map(down, ids)

    def row_parallel(self, weight: Weight) -> Module:
        matrix = self.kernels.matrix(weight)
        return RowParallel(matrix, self.group) if self.group.size > 1 else matrix

    def gate_up(self, name: str, width: int, shard: range) -> Weight:
        gate = self.output_shard(f"{name}.gate_proj", width, shard)
        up = self.output_shard(f"{name}.up_proj", width, shard)
        return join(gate, up)

    def output_shard(self, name: str, width: int, shard: range) -> Part:
        """Some outputs of a [width, hidden] weight: this rank's part of a column-parallel layer."""
        hidden = self.shape.hidden_size
        return self.weights.matrix(f"{name}.weight", [width, hidden], shard, range(hidden))

    def input_shard(self, name: str, width: int, shard: range) -> Part:
        """Some inputs of a [hidden, width] weight: this rank's part of a row-parallel layer."""
        hidden = self.shape.hidden_size
        return self.weights.matrix(f"{name}.weight", [hidden, width], range(hidden), shard)

    def norm(self, name: str) -> RMSNorm:
        weight = self.kernels.native(self.norm_weight(name, self.shape.hidden_size))
        return RMSNorm(self.kernels, weight, self.shape.rms_norm_eps)

    def norm_weight(self, name: str, size: int) -> Tensor:
        """A zero-centred norm multiplies by one plus its weight. A GGUF file stores that sum, so nothing is added."""
        return self.vector(name, size) + int(self.family.zero_centered_norms and not self.weights.checkpoint.is_gguf)

    def vector(self, name: str, size: int) -> Tensor:
        return self.weights.read(f"{name}.weight", [size]).to(torch.float32, copy=True)


def _listed(names: list[str]) -> str:
    rest = f" and {len(names) - LISTED_NAMES:,} more" if len(names) > LISTED_NAMES else ""
    return ", ".join(names[:LISTED_NAMES]) + rest
