"""A model as `/api/tags`, `/api/show` and `/api/ps` describe it. These may read files, so call them on a thread.

Front ends parse every key without a check, so each has the form that Ollama gives it. None has a path or a prompt.
"""

import time
from contextlib import suppress

from vsgl.api.models import Offer, Running
from vsgl.api.ollama.abilities import capabilities
from vsgl.api.ollama.times import timestamp
from vsgl.checkpoint.card import ModelCard
from vsgl.checkpoint.digests import digest
from vsgl.checkpoint.families import find_family
from vsgl.protocol.errors import EngineUnavailableError
from vsgl.protocol.validation import JsonObject

FOREVER_SECONDS = 9e9  # As at Ollama, a model that never expires does so in nearly 300 years.


def tag(offer: Offer) -> JsonObject:
    """Clients take two names with one digest for one model. Each name has settings of its own, so it counts too."""
    card = offer.card()
    name = _tagged(offer.name)
    return {
        "name": name,
        "model": name,
        "modified_at": timestamp(card.modified),
        "size": card.file_bytes,
        "digest": digest(offer.name, card.file_bytes, card.modified),
        "details": _details(offer, card),
    }


def show(offer: Offer, context_length: int | None) -> JsonObject:
    card = offer.card()
    spec = card.spec
    attention = spec.attention_mixers[0]
    sizes = {
        "context_length": context_length or offer.config.context_length or card.context_length,
        "embedding_length": spec.hidden_size,
        "block_count": len(spec.layers),
        "attention.head_count": attention.query_heads,
        "attention.head_count_kv": attention.kv_heads,
        "vocab_size": spec.vocab_size,
    }
    architecture = _architecture(card)
    general = {"architecture": architecture, "basename": offer.name, "parameter_count": card.parameters}
    info = {f"general.{key}": value for key, value in general.items()}
    info |= {f"{architecture}.{key}": value for key, value in sizes.items()}
    able_to = capabilities(offer)
    return {
        "modelfile": "",
        # Continue reads the context's length, and whether to send a suffix, from these two.
        "parameters": f"num_ctx {sizes['context_length']}",
        "template": "{{ .Prompt }}{{ .Suffix }}" if "insert" in able_to else "",
        "details": _details(offer, card),
        "model_info": info,
        "capabilities": able_to,
        "modified_at": timestamp(card.modified),
    }


def process(running: Running, context_length: int | None) -> JsonObject:
    offer = running.offer
    status = running.launcher.status
    known: JsonObject = {"digest": digest(offer.name), "details": {}}
    with suppress(EngineUnavailableError):  # `vsgl-launch` may still be downloading the files.
        known = tag(offer)
    is_on_gpu = status.model and status.model.device != "cpu"
    return {
        "id": offer.name,
        "name": _tagged(offer.name),
        "model": _tagged(offer.name),
        "size": running.memory_bytes,
        "digest": known["digest"],
        "details": known["details"],
        "expires_at": timestamp(running.stops_at or time.time() + FOREVER_SECONDS),
        "size_vram": running.memory_bytes if is_on_gpu else 0,
        "context_length": context_length,
        "state": status.state,
    }


def _tagged(name: str) -> str:
    """Every name of Ollama's has a tag. Front ends add `latest` to one that has none, and look for that in the list."""
    return name if ":" in name else f"{name}:latest"


def _details(offer: Offer, card: ModelCard) -> JsonObject:
    family = _architecture(card)
    count = card.parameters
    return {
        "parent_model": _tagged(offer.base_name) if offer.lora else "",
        "format": card.format,
        "family": family,
        "families": [family],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
        "quantization_level": card.weight_type,
    }


def _architecture(card: ModelCard) -> str:
    """Ollama's clients know an architecture by the name that GGUF has for it."""
    model_type = card.spec.model_type
    return next((one.name for one in find_family(model_type).gguf if one.model_type == model_type), model_type)
