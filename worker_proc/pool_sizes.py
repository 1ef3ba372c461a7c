"""How many KV pages, window pages and state slots a worker has, given the memory that its weights have left."""

import math

import torch

from vsgl.kernels.interface import AttentionSpec
from vsgl.protocol.errors import ModelLoadError
from vsgl.protocol.messages import PAGE_SIZE, WINDOW_CHUNK, pages_in_window
from vsgl.qwen3.model import Decoder
from vsgl.qwen3.sharding import ProcessGroup
from vsgl.runtime.config import EngineConfig
from vsgl.runtime.host import free_memory

# The pools take this share of the memory that is free once the weights are loaded. A GPU's share can be larger,
# since the rest of its memory is needed only for a step's activations and the graphs.
POOL_SHARE = {"cpu": 0.5, "mps": 0.5, "cuda": 0.8}
STATE_SHARE = 0.5  # Beside full attention, recurrent state or windows get at most this part of the pools' memory.
MIN_STATE_SLOTS = 3  # A request may need two of its own, and the snapshot that it starts from.


def count_state_slots(config: EngineConfig, model: Decoder, draft_model: Decoder | None, max_drafts: int) -> int:
    """The slots in a hybrid model's state pool. If the draft model is a hybrid, its own pool has as many."""
    if not (slot_bytes := _slot_bytes(config, model, draft_model)):
        return 0
    device = model.kernels.device
    room = int(_pool_bytes(config, device, _free_bytes(device)) * STATE_SHARE) // slot_bytes
    wanted = 2 * config.max_concurrent + config.state_snapshots + max_drafts
    return max(MIN_STATE_SLOTS, min(room, wanted))


def count_window_pages(config: EngineConfig, model: Decoder, group: ProcessGroup) -> int:
    """There is always room for two windows, which a request may need while it is read from disk."""
    if not (spec := model.window_spec) or not spec.window:
        return 0
    device = model.kernels.device
    share = _pool_bytes(config, device, _free_bytes(device)) * (STATE_SHARE if model.attention_spec.layers else 1)
    room = int(share) // (PAGE_SIZE * _token_bytes(config, spec, group, device))
    reach = pages_in_window(spec.window)
    wanted = (config.max_concurrent + config.state_snapshots) * (reach + 2) + 4 * WINDOW_CHUNK // PAGE_SIZE
    return max(2 * reach + 2, min(room, config.kv_cache_tokens // PAGE_SIZE if config.kv_cache_tokens else wanted))


def count_pages(
    config: EngineConfig,
    model: Decoder,
    group: ProcessGroup,
    context_length: int,
    draft_model: Decoder | None = None,
    state_slots: int = 0,
    window_pages: int = 0,
) -> int:
    device = model.kernels.device
    token_bytes = _token_bytes(config, model.attention_spec, group, device)
    for spec in filter(None, [draft_model.attention_spec, draft_model.window_spec] if draft_model else []):
        token_bytes += spec.heads.kv * spec.head_bytes
    state_bytes = state_slots * _slot_bytes(config, model, draft_model)
    free = _free_bytes(device)
    if model.window_spec:  # A small pool may have more than its share, and is then seldom full.
        window_bytes = window_pages * PAGE_SIZE * _token_bytes(config, model.window_spec, group, device)
        state_bytes += min(window_bytes, int(_pool_bytes(config, device, free) * STATE_SHARE))
    share = _pool_bytes(config, device, free) - state_bytes
    free -= state_bytes
    tokens = config.kv_cache_tokens or max(PAGE_SIZE, share // max(1, token_bytes))  # Every layer may have a window.
    if tokens * token_bytes > free:
        beside = f" beside the {'windows' if window_pages else 'recurrent states'}" if state_bytes else ""
        raise ModelLoadError(
            f"a KV cache of {tokens:,} tokens needs {tokens * token_bytes / 1e9:,.1f} GB, "
            f"but {free / 1e9:,.1f} GB is free{beside}; lower --kv-cache-tokens or use a smaller model"
        )
    if config.kv_cache_tokens:
        return tokens // PAGE_SIZE
    return min(tokens // PAGE_SIZE, config.max_concurrent * math.ceil(context_length / PAGE_SIZE))


def count_encoder_pages(config: EngineConfig, context_length: int) -> int:
    """An encoder keeps one layer's KV, and only while a row runs. So it has room for a full step and an input more."""
    if config.kv_cache_tokens:
        return config.kv_cache_tokens // PAGE_SIZE
    return (config.chunked_prefill_size + context_length) // PAGE_SIZE + 2 * config.max_concurrent


def _pool_bytes(config: EngineConfig, device: torch.device, free: int) -> int:
    """On a GPU, the usual share is also the most, since a step's activations need the rest."""
    usual = free * POOL_SHARE[device.type]
    asked = config.kv_cache_gb * 1e9 if config.kv_cache_gb else usual
    return int(min(asked, usual if device.type == "cuda" else free))


def _token_bytes(config: EngineConfig, spec: AttentionSpec, group: ProcessGroup, device: torch.device) -> int:
    kv_heads = spec.heads.kv
    if device.type == "cpu":  # Unless on a GPU.
        # A host's CPU ranks share its memory, so add up their KV heads.
        heads_by_node = torch.zeros(config.nnodes)
        heads_by_node[config.node_rank] = kv_heads
        kv_heads = int(group.all_reduce(heads_by_node)[config.node_rank])
    return kv_heads * spec.head_bytes


def _slot_bytes(config: EngineConfig, model: Decoder, draft_model: Decoder | None) -> int:
    """The memory that one slot of both models takes. A host's CPU ranks share its memory, so theirs are added up."""
    ranks = len(config.local_ranks) if model.kernels.device.type == "cpu" else 1
    mixers = model.recurrent_mixers * ranks + (draft_model.recurrent_mixers if draft_model else [])
    return sum(mixer.heads.state_floats for mixer in mixers) * torch.float32.itemsize


def _free_bytes(device: torch.device) -> int:
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free_memory()
