"""Loading one rank's part of the head for multi-token prediction."""

import torch

from vsgl.checkpoint.spec import LayerSpec
from vsgl.kernels.interface import Matrix
from vsgl.kernels.quantize import quantize
from vsgl.protocol.errors import ModelLoadError
from vsgl.qwen3.loader.layer import load_layer
from vsgl.qwen3.loader.mlp import MoeLoader
from vsgl.qwen3.loader.shards import Shards
from vsgl.qwen3.loader.vocabulary import EMBEDDING, HEAD
from vsgl.qwen3.model import MtpHead
from vsgl.qwen3.sharding import VocabParallel, partition
from vsgl.runtime import log
from vsgl.runtime.config import EngineConfig

# Most of a draft's cost would be the LM head. A BPE vocabulary starts with its commonest tokens, so drafts are chosen
# from this many of them, at this many bits.
SHORT_VOCABULARY = 2**16
SHORT_HEAD_BITS = 4


def load_mtp_head(shards: Shards, config: EngineConfig) -> MtpHead | None:
    """The head only makes drafts, so one that cannot be read costs speed and nothing else."""
    layer = shards.spec.mtp
    if not layer or "mtp.fc.weight" not in shards.weights:
        return None
    head = None
    try:
        head = _load(shards, config, layer)
    except ModelLoadError as error:
        log.warning("making no drafts with the model's MTP head, since %s", error)
    # Each rank reads other experts, so one may fail alone.
    failures = shards.group.all_reduce(torch.tensor([float(head is None)], device=shards.kernels.device))
    return None if failures.item() else head


def _load(shards: Shards, config: EngineConfig, layer: LayerSpec) -> MtpHead:
    hidden = shards.spec.hidden_size
    halves = [shards.inputs("mtp.fc", 2 * hidden, range(first, first + hidden)) for first in (0, hidden)]
    moe = MoeLoader(shards, config)  # This has counters of its own, so that the stats count only the model's routes.
    return MtpHead(
        embedding_norm=shards.norm("mtp.pre_fc_norm_embedding"),
        hidden_norm=shards.norm("mtp.pre_fc_norm_hidden"),
        embedding_proj=shards.kernels.matrix(halves[0]),
        hidden_proj=shards.kernels.matrix(halves[1]),
        layer=load_layer(shards, moe, layer, "mtp.layers.0", index=len(shards.spec.attention_mixers)),
        norm=shards.norm("mtp.norm"),
        short_head=_short_head(shards) if shards.spec.vocab_size >= 2 * SHORT_VOCABULARY else None,
    )


def _short_head(shards: Shards) -> Matrix:
    group = shards.group
    name = f"{HEAD if f'{HEAD}.weight' in shards.weights else EMBEDDING}.weight"
    shape = [shards.spec.vocab_size, shards.spec.hidden_size]
    tokens = [partition(SHORT_VOCABULARY, rank, group.size) for rank in range(group.size)]
    own = tokens[group.rank]
    weight = quantize((len(own), shape[1]), lambda rows: shards.weights.read(name, shape, own[rows]), SHORT_HEAD_BITS)
    matrix = shards.kernels.matrix(weight, few_rows=True)
    return VocabParallel(matrix, tokens, group) if group.size > 1 else matrix
