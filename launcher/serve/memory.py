"""How much memory a model's engine needs, and how much there is for engines.

A KV pool takes memory only as it fills. Free memory therefore says too little about what running engines may still
take, so each is given a fixed size when it starts, and those sizes are what is added up.
"""

from dataclasses import dataclass
from functools import cache

from vsgl.checkpoint.card import ModelCard
from vsgl.checkpoint.footprint import kv_bytes_per_token, state_bytes
from vsgl.launcher.preflight import gpu_sizes, gpus_for
from vsgl.protocol.messages import PAGE_SIZE
from vsgl.runtime.config import EngineConfig
from vsgl.runtime.host import free_memory

ENGINE_BYTES = 0.55e9  # The processes of an engine, and a step's activations.
RANK_BYTES = 0.15e9
WEIGHT_MARGIN = 1.03  # The kernels' layouts pad the matrices, and have wider scales than some files.
ADAPTER_MARGIN = 3  # Adapters are held with zeros beside them.
# With a pool for fewer tokens than the first, a model does not fit. Other engines are stopped to give it one for the
# second, and it takes one for the third, or for two contexts, if there is memory to spare.
FLOOR_TOKENS = 1024
LEAST_TOKENS = {"generate": 32768, "embed": 8192, "rerank": 8192}
MOST_TOKENS = 65536
LEAST_STATE_SLOTS = 4
LEAST_WINDOWS = 4
GPU_SHARE = 0.9

_gpus = cache(gpu_sizes)


@dataclass(frozen=True)
class Need:
    """An engine's memory in bytes: a fixed part, and three sizes for its pools of KV and of recurrent state.

    Every engine's first rank is on the first GPU, so that one fills first, and on GPUs these are its bytes alone.
    """

    fixed: float
    floor: float
    least: float
    most: float
    on_gpu: bool = False


def need_of(config: EngineConfig, card: ModelCard, draft_card: ModelCard | None = None, adapter_bytes: int = 0) -> Need:
    on_gpu = bool(gpus_for(config, _gpus))
    models = [(config, card), *([(config.for_draft_model, draft_card)] if draft_card else [])]
    weights = (card.tower_bytes(config, on_gpu) + ADAPTER_MARGIN * adapter_bytes) / (config.ranks if on_gpu else 1)
    token_bytes = slot_bytes = 0.0
    for settings, one in models:
        devices = settings.ranks if on_gpu else 1
        weights += one.weight_bytes(settings, on_gpu) / devices
        token_bytes += kv_bytes_per_token(one.spec, settings) / devices
        slot_bytes += state_bytes(one.spec) / devices

    devices = config.ranks if on_gpu else 1
    window_bytes = kv_bytes_per_token(card.spec, config, windowed=True) / devices
    window = max(mixer.window or 0 for mixer in card.spec.attention_mixers)
    if draft_card:  # A draft model's windows keep all their pages.
        token_bytes += kv_bytes_per_token(draft_card.spec, config.for_draft_model, windowed=True)

    def pools(tokens: int) -> float:
        """Beside full attention, recurrent state or sliding windows get up to half of the pools' memory."""
        tokens += 2 * PAGE_SIZE  # The worker rounds down to whole pages.
        others = LEAST_STATE_SLOTS * slot_bytes + min(tokens, LEAST_WINDOWS * window) * window_bytes
        both = (tokens * token_bytes, others)
        return 2 * max(both) if all(both) else sum(both)

    context = config.context_length or card.context_length
    least = config.context_length or min(context, LEAST_TOKENS[card.task])
    sizes = [pools(min(least, FLOOR_TOKENS)), pools(least), pools(max(2 * context, MOST_TOKENS))]
    if config.kv_cache_tokens or config.kv_cache_gb:  # The user has chosen the size.
        sizes = [max(pools(config.kv_cache_tokens or 0), (config.kv_cache_gb or 0) * 1e9)] * 3
    floor, least_bytes, most = sizes
    return Need(weights * WEIGHT_MARGIN + ENGINE_BYTES + RANK_BYTES * config.ranks, floor, least_bytes, most, on_gpu)


def free_bytes(on_gpu: bool, low_memory_mb: int) -> float:
    """What engines may take now. On the host it is negative when memory is short. A GPU is taken to be ours alone."""
    return GPU_SHARE * _gpus()[0] if on_gpu else free_memory() - low_memory_mb * 2**20


def why_too_large(name: str, need: Need, room: float) -> str:
    return (
        f"{name} needs at least {(need.fixed + need.floor) / 1e9:,.1f} GB of memory, but {max(room, 0) / 1e9:,.1f} GB "
        "is all that there is for it; close other programs, or choose a smaller model or type"
    )
