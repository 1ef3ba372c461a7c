"""What a model is for: generating, embedding or reranking.

Any model gives a vector and a score, but only one that was trained for it gives more than noise. So a model is served
for what its files declare, unless `--task` says otherwise. One that was trained to pool in a way that vsgl lacks is
refused.
"""

from dataclasses import dataclass

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.config.pooling import ACTIVATIONS
from vsgl.checkpoint.formats.gguf_layouts import YES_NO_HEAD
from vsgl.checkpoint.formats.safetensors_folder import BARE_NORM
from vsgl.protocol.errors import ModelLoadError
from vsgl.protocol.messages import LAST_TOKEN, PoolingMode
from vsgl.protocol.status import HeadKind, ModelTask

SCORE_HEAD = "score.weight"  # transformers' name for the head of a sequence classifier.
CLASSIFIER = "encoder.classifier.weight"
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
    if not (task := asked or declared):
        raise _refusal(
            checkpoint,
            "it is an encoder whose files do not say how it pools; use one from sentence-transformers, or give "
            "--task embed for the mean of its tokens",
        )
    check_pooling(checkpoint, task)
    if task == "embed":
        # An embedder may still have a head, or one that is tied. Its training has left that good for nothing.
        return Purpose(task, "none" if declared == "embed" else head)
    if head == "none" or (head != "vocabulary" and task == "generate"):
        raise _refusal(checkpoint, f"it has no LM head, so it cannot {task}; choose another model or --task")
    if task == "rerank" and head == "vocabulary":
        words = {text.removeprefix(WORD_START) for text in checkpoint.vocabulary.values()}
        if not words.issuperset(LABELS):
            raise _refusal(checkpoint, 'rerank needs a token for "yes" and one for "no"; use Qwen3-Reranker')
    return Purpose(task, head)


def stored_head(checkpoint: Checkpoint) -> HeadKind:
    """Only an embedder may have no head. Any other checkpoint that lacks one is damaged, and fails to load."""
    tensors = checkpoint.tensors
    if checkpoint.spec.encoder:
        return _encoders_head(checkpoint)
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
    if pooling.lacking:
        raise _refusal(checkpoint, f"its files ask for {pooling.lacking[0]}, which vsgl lacks; {advice}")
    if task == "rerank" and pooling.label_ids:
        labels = tuple(checkpoint.vocabulary.get(token, "").removeprefix(WORD_START) for token in pooling.label_ids)
        if labels != LABELS:
            raise _refusal(checkpoint, f"it scores with the tokens {labels}, but vsgl with {LABELS}; {advice}")
    # Such code is how gte-Qwen2 and LLM2Vec attend in both directions, and no key of their configs says so.
    # An encoder's family has checked the keys that such code reads.
    has_own_code = any(name.startswith("AutoModel") for name in checkpoint.raw_config.get("auto_map") or {})
    if has_own_code and not checkpoint.spec.encoder:
        raise _refusal(
            checkpoint,
            f"the auto_map in its config.json names code of its own, which vsgl does not run; {advice}, or remove "
            "that key if the code computes what transformers' own does",
        )


def pooling_modes(checkpoint: Checkpoint) -> tuple[PoolingMode, ...]:
    """How an embedding is pooled. In a decoder only the last token has seen the whole input, so that is the default."""
    return checkpoint.pooling.modes or (("mean",) if checkpoint.spec.encoder else LAST_TOKEN)


def embedding_size(checkpoint: Checkpoint) -> int:
    dense = checkpoint.pooling.dense
    return dense[-1].outputs if dense else len(pooling_modes(checkpoint)) * checkpoint.spec.hidden_size


def usual_context_length(checkpoint: Checkpoint, purpose: Purpose) -> int:
    """An embedder may have been trained on shorter inputs than it has positions for."""
    most = checkpoint.spec.context_length
    was_trained_to_pool = checkpoint.spec.encoder or purpose.task == checkpoint.pooling.task
    return min(most, checkpoint.pooling.max_length or most) if was_trained_to_pool else most


def _encoders_head(checkpoint: Checkpoint) -> HeadKind:
    if not checkpoint.has_tensor(CLASSIFIER):
        return "none"
    shape = checkpoint.tensors[checkpoint.format.stored_name(CLASSIFIER)].shape
    if shape[:1] != [1]:
        raise _refusal(checkpoint, f"it is a classifier whose head has the shape {shape}, and a reranker has one label")
    if (activation := checkpoint.pooling.score_activation) not in ACTIVATIONS:
        raise _refusal(checkpoint, f"its scores go through {activation}, which vsgl lacks; use another reranker")
    return "classifier"


def _declared_task(checkpoint: Checkpoint, head: HeadKind) -> ModelTask | None:
    if head in ("yes_no", "classifier"):
        return "rerank"
    if checkpoint.pooling.task or checkpoint.spec.encoder:
        return checkpoint.pooling.task
    return "embed" if BARE_NORM in checkpoint.tensors else "generate"


def _refusal(checkpoint: Checkpoint, reason: str) -> ModelLoadError:
    return ModelLoadError(f"cannot serve {checkpoint.origin}: {reason}")
