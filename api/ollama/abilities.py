"""What a model can do, as its files show. No engine is needed, but these read files, so call them on a thread."""

from functools import lru_cache
from pathlib import Path

from vsgl.api.models import Offer
from vsgl.checkpoint.card import ModelCard
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.formats.pin import Pin
from vsgl.checkpoint.formats.small_files import TOKENIZER_CONFIG, blaming
from vsgl.checkpoint.infill import infill_tokens
from vsgl.checkpoint.model_task import choose_task
from vsgl.checkpoint.template_file import read_template
from vsgl.protocol.status import ModelTask
from vsgl.runtime.heap import release_freed_memory

THINKING_SIGNS = ("<think>", "</think>", "enable_thinking", "<|channel|>analysis")


def has_template(offer: Offer) -> bool:
    return bool(offer.config.chat_template or _own_template(*_version(offer.card())))


def capabilities(offer: Offer) -> list[str]:
    """Clients send tools only if they are listed. Any template can have them, since vsgl has its own tool prompt."""
    card = offer.card()
    generates, infills = _uses(*_version(card), offer.config.task)
    template = _template(offer, card) if generates else ""
    able = {
        "completion": generates,
        "vision": generates and card.vision,
        "tools": template,
        "thinking": any(sign in template for sign in THINKING_SIGNS),
        "insert": infills,
        "embedding": card.task == "embed",
    }
    return [name for name, is_able in able.items() if is_able]


def _template(offer: Offer, card: ModelCard) -> str:
    """A pinned folder has the flag's template in place of its own. The flag's file may have gone since then."""
    flag = offer.config.chat_template
    return read_template(flag) if flag and not Pin.find(card.path) else _own_template(*_version(card))


def _version(card: ModelCard) -> tuple[Path, float]:
    """Reading a vocabulary takes a second, so what it shows is kept until the model's files change."""
    return card.path, card.modified


@lru_cache(maxsize=256)
def _own_template(path: Path, modified: float) -> str:
    """A model may have a list of named templates. The text then has them all."""
    if (file := path / "chat_template.jinja").is_file():
        with blaming(file):
            return file.read_text("utf-8")
    return str(Checkpoint(path).format.read_json(TOKENIZER_CONFIG, optional=True).get("chat_template") or "")


@lru_cache(maxsize=256)
def _uses(path: Path, modified: float, task: ModelTask | None) -> tuple[bool, bool]:
    """Whether it generates, and whether it also fills in the middle."""
    checkpoint = Checkpoint(path)
    purpose = choose_task(checkpoint, task)
    generates = purpose.head == "vocabulary" and purpose.task != "rerank"
    infills = generates and infill_tokens(checkpoint) is not None
    del checkpoint
    release_freed_memory()
    return generates, infills
