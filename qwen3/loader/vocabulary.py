"""Loading the two matrices that have a row for each token: the embedding and the LM head."""

import torch
from torch import Tensor

from vsgl.checkpoint.formats.gguf_layouts import YES_NO_HEAD
from vsgl.checkpoint.model_task import SCORE_HEAD
from vsgl.kernels.interface import Matrix
from vsgl.qwen3.loader.shards import Shards
from vsgl.qwen3.sharding import VocabParallel, partition
from vsgl.runtime import log

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"
COMPARED_ROWS = 4096


def load_embedding_and_head(shards: Shards) -> tuple[Matrix, Matrix]:
    """A tied pair may be saved under either name, or both. If the two differ, both are used, as in transformers."""
    weights = shards.weights
    if weights.head == "yes_no":
        weights.skip(f"{HEAD}.")
        return load_table(shards, EMBEDDING), shards.kernels.matrix(_yes_and_no(shards), exact=True)
    if weights.head == "none":  # No request for logits is accepted, so the embedding stands in for the head.
        embedding = load_table(shards, EMBEDDING)
        return embedding, embedding
    if shards.spec.tie_word_embeddings:
        saved = [name for name in (EMBEDDING, HEAD) if f"{name}.weight" in weights] or [EMBEDDING]
        if len(saved) == 1 or _head_equals_embedding(shards):
            shared = load_table(shards, saved[0])
            return shared, shared
        if shards.group.rank == 0:
            log.warning("config.json ties the head to the embedding, but the saved head differs, and is used")
    return load_table(shards, EMBEDDING), load_table(shards, HEAD)


def load_table(shards: Shards, name: str, width: int | None = None) -> Matrix:
    """A matrix with a row for each token. By default it has the hidden size."""
    width = width or shards.spec.hidden_size
    size = shards.spec.vocab_size
    group = shards.group
    tokens = [partition(size, rank, group.size) for rank in range(group.size)]
    own = shards.weights.matrix(f"{name}.weight", [size, width], tokens[group.rank], range(width))
    matrix = shards.kernels.matrix(own, few_rows=True)
    return VocabParallel(matrix, tokens, group) if group.size > 1 else matrix


def _yes_and_no(shards: Shards) -> Tensor:
    """A classifier's score is the sigmoid of its one logit, which is the softmax of that logit against zero."""
    if SCORE_HEAD not in shards.weights:
        return shards.weights.read(YES_NO_HEAD, [2, shards.spec.hidden_size])
    score = shards.weights.read(SCORE_HEAD, [1, shards.spec.hidden_size])
    return torch.cat([score, torch.zeros_like(score)])


def _head_equals_embedding(shards: Shards) -> bool:
    """Compare the two a few rows at a time, so that neither is ever whole in memory."""
    size = shards.spec.vocab_size
    shape = [size, shards.spec.hidden_size]
    for start in range(0, size, COMPARED_ROWS):
        rows = range(start, min(size, start + COMPARED_ROWS))
        embedding, head = (shards.weights.read(f"{name}.weight", shape, rows) for name in (EMBEDDING, HEAD))
        if not torch.equal(embedding, head):
            return False
    return True
