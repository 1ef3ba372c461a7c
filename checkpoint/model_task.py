"""What a model is for: generating, embedding or reranking.

Any decoder gives a vector and a score, but only one that was trained for it gives more than noise. So a model is served
for what its files declare, unless `--task` says otherwise. One that was trained to pool in a way that vsgl lacks is
refused.
"""

from dataclasses import dataclass

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.config.pooling import LAST_TOKEN
from vsgl.checkpoint.formats.gguf_tensors import YES_NO_HEAD
from vsgl.checkpoint.formats.safetensors_folder import BARE_NORM
from vsgl.protocol.errors import ModelLoadError
from vsgl.protocol.status import HeadKind, ModelTask

SCORE_HEAD = "score.weight"  # transformers' name for the head of a sequence classifier.
LABELS = ("yes", "no")
WORD_START = "\u2581"  # SentencePiece puts this before a word.


@dataclass(frozen=True)
class Purpose:
    task: ModelTask
    head: HeadKind  # The head that requests may use.


def choose_task(checkpoint: Checkpoint, asked: ModelTask | None) -> Purpose:
    """`asked` is the value of `--task`. Raises if the model cannot do the task as it was trained to."""
    head = stored_head(checkpoint)
    declared = _declared_task(checkpoint, head)
    task = asked or declared
    check_pooling(checkpoint, task)
    if task == "embed":
        # An embedder may still have a head, or one that is tied. Its training has left that good for nothing.
        return Purpose(task, "none" if declared == "embed" else head)
    if head == "none" or (head == "yes_no" and task == "generate"):
        raise _refusal(checkpoint, f"it has no LM head, so it cannot {task}; choose another model or --task")
    if task == "rerank" and head == "vocabulary":
        words = {text.removeprefix(WORD_START) for text in checkpoint.vocabulary.values()}
        if not words.issuperset(LABELS):
            raise _refusal(checkpoint, 'rerank needs a token for "yes" and one for "no"; use Qwen3-Reranker')
    return Purpose(task, head)


def stored_head(checkpoint: Checkpoint) -> HeadKind:
    """Only an embedder may have no head. Any other checkpoint that lacks one is damaged, and fails to load."""
    tensors = checkpoint.tensors
    if score := tensors.get(SCORE_HEAD):
        if score.shape[:1] != [1] or "score.bias" in tensors:
            raise _refusal(
                checkpoint,
                f"it is a classifier whose {SCORE_HEAD} has the shape {score.shape}, and vsgl runs only those with one "
                "label and no bias; use a reranker such as Qwen3-Reranker",
            )
        return "yes_no"
    if YES_NO_HEAD in tensors:
        return "yes_no"
    has_head = checkpoint.spec.tie_word_embeddings or any(name.startswith("lm_head.") for name in tensors)
    return "none" if not has_head and checkpoint.format.may_lack_head else "vocabulary"


def check_pooling(checkpoint: Checkpoint, task: ModelTask | None) -> None:
    """Refuse a model whose vectors or scores would not be those of its makers. This reads no weights."""
    pooling = checkpoint.pooling
    task = task or pooling.task
    if task not in ("embed", "rerank"):
        return
    advice = f"use a model such as {'Qwen3-Embedding' if task == 'embed' else 'Qwen3-Reranker'}"
    if task == "embed" and pooling.mode != LAST_TOKEN:
        raise _refusal(
            checkpoint, f"it was trained with {pooling.mode} pooling, but vsgl pools the last token; {advice}"
        )
    if pooling.other_modules:
        raise _refusal(checkpoint, f"its modules.json has {pooling.other_modules[0]}, which vsgl lacks; {advice}")
    if task == "rerank" and pooling.label_ids:
        labels = tuple(checkpoint.vocabulary.get(token, "").removeprefix(WORD_START) for token in pooling.label_ids)
        if labels != LABELS:
            raise _refusal(checkpoint, f"it scores with the tokens {labels}, but vsgl with {LABELS}; {advice}")
    # Such code is how gte-Qwen2 and LLM2Vec attend in both directions, and no key of their configs says so.
    if any(name.startswith("AutoModel") for name in checkpoint.raw_config.get("auto_map") or {}):
        raise _refusal(
            checkpoint,
            f"the auto_map in its config.json names code of its own, which vsgl does not run; {advice}, or remove "
            "that key if the code computes what transformers' own does",
        )


def _declared_task(checkpoint: Checkpoint, head: HeadKind) -> ModelTask:
    if head == "yes_no":
        return "rerank"
    return checkpoint.pooling.task or ("embed" if BARE_NORM in checkpoint.tensors else "generate")


def _refusal(checkpoint: Checkpoint, reason: str) -> ModelLoadError:
    return ModelLoadError(f"cannot serve {checkpoint.origin}: {reason}")
