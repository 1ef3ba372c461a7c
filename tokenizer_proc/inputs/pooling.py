"""From a call for embeddings or for scores to each input's token ids and their task, or to why it cannot run.

All inputs are checked before any runs, so that a fault in the last one wastes no work.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.model_task import pooling_modes
from vsgl.protocol.calls import Embed, Rerank
from vsgl.protocol.codec import PackedIds
from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.limits import MAX_INTEGERS
from vsgl.protocol.messages import ModelInfo, Pooling
from vsgl.tokenizer_proc.inputs.limits import check_ids, check_task, check_text_length, encode_within, room_after
from vsgl.tokenizer_proc.jobs import stop_if_abandoned
from vsgl.tokenizer_proc.special_tokens import unescape
from vsgl.tokenizer_proc.tokenizer import Tokenizer

COUNTED_PAST_CONTEXT = 2**12  # An input that is too long is counted only this far, for the error's sake.
# Qwen3-Reranker was trained on this prompt. The document comes last, so all of a query's documents share a prefix.
RERANK_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
DEFAULT_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


@dataclass(frozen=True)
class TokenizedInputs:
    prompts: list[PackedIds]
    task: Pooling


class PoolingEncoder:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        is_encoder = bool(checkpoint.spec.encoder)
        normalizes = checkpoint.pooling.normalizes
        self.embedding = Pooling(modes=pooling_modes(checkpoint), normalizes=normalizes, full_attention=is_encoder)

    def encode(self, call: Embed | Rerank, model: ModelInfo) -> TokenizedInputs:
        tokenized = tokenize_inputs(call, self.tokenizer, model)
        if isinstance(call, Rerank):
            return tokenized
        task = replace(self.embedding, dimensions=call.dimensions, shared_tokens=tokenized.task.shared_tokens)
        return TokenizedInputs(tokenized.prompts, task)


def tokenize_inputs(call: Embed | Rerank, tokenizer: Tokenizer, model: ModelInfo) -> TokenizedInputs:
    if model.diffusion:
        raise InvalidRequestError("embeddings and rerank need a causal model, and this is a diffusion model")
    check_task(model, "rerank" if isinstance(call, Rerank) else "embed")
    if isinstance(call, Rerank):
        labels = _labels(tokenizer, model)
        prompts = _tokenize(_rerank_prompts(call, tokenizer), tokenizer.special_tokens.encode, tokenizer, model)
        return TokenizedInputs(prompts, Pooling(labels=labels, shared_tokens=_shared_tokens(prompts)))
    if call.dimensions and call.dimensions > model.embedding_size:
        raise InvalidRequestError(
            f"dimensions is {call.dimensions:,}, but this model's embeddings have {model.embedding_size:,}"
        )
    given = (_truncated(one, tokenizer, model) if call.truncate and one else one for one in call.input)
    inputs = ((f"input {index}", one) for index, one in enumerate(given, call.first_index))
    prompts = _tokenize(inputs, tokenizer.encode, tokenizer, model)
    return TokenizedInputs(prompts, Pooling(call.dimensions, shared_tokens=_shared_tokens(prompts)))


def _truncated(given: str | list[int], tokenizer: Tokenizer, model: ModelInfo) -> list[int]:
    """The start of an input. An embedder is read at the token that its tokenizer puts last, so that one stays."""
    limit = model.longest_request
    opening = tokenizer.opening_ids
    closing = tokenizer.closing_ids
    if isinstance(given, str):
        encode = partial(tokenizer.encode, add_special_tokens=False)
        ids, _ = encode_within(encode, given, max(0, limit - len(opening) - len(closing)))
        return [*opening, *ids, *closing]
    if len(given) > limit and given[len(given) - len(closing) :] == closing:
        return [*given[: limit - len(closing)], *closing]
    return given[:limit]


def _rerank_prompts(call: Rerank, tokenizer: Tokenizer) -> Iterator[tuple[str, str]]:
    """The texts are escaped, or a document could end the user's turn and answer "yes" for itself."""
    escape = tokenizer.special_tokens.escape
    instruction = escape(DEFAULT_INSTRUCTION if call.instruction is None else call.instruction)
    query = escape(call.query)
    for index, document in enumerate(call.documents):
        prompt = RERANK_PROMPT.format(instruction=instruction, query=query, document=escape(document))
        yield f"document {index}, with the query", prompt


def _labels(tokenizer: Tokenizer, model: ModelInfo) -> tuple[int, ...]:
    """Where the model's logits have "yes" and "no"."""
    if model.head == "yes_no":
        return 0, 1
    yes, no = (tokenizer.encode(word, add_special_tokens=False) for word in ("yes", "no"))
    if len(yes) != 1 or len(no) != 1:
        raise InvalidRequestError(
            'rerank needs a model that has one token for "yes" and one for "no", such as Qwen3-Reranker'
        )
    check_ids("the tokenizer", yes + no, model)
    return yes[0], no[0]


def _tokenize(
    named: Iterator[tuple[str, str | list[int]]],
    encode: Callable[[str], list[int]],
    tokenizer: Tokenizer,
    model: ModelInfo,
) -> list[PackedIds]:
    """Each input comes with the name by which an error calls it."""
    prompts = []
    total = 0
    for name, given in named:
        stop_if_abandoned()
        if not given:
            raise InvalidRequestError(f"{name} is empty")
        try:
            if isinstance(given, str):
                check_text_length(unescape(given), model.context_length + COUNTED_PAST_CONTEXT, tokenizer, model)
            ids = encode(given) if isinstance(given, str) else given
            room_after(len(ids), 0, model)
            check_ids("prompt", ids, model)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"{name}: {error}") from None
        total += len(ids)
        if total > MAX_INTEGERS:
            raise InvalidRequestError(
                f"{name}: the request has over {MAX_INTEGERS:,} tokens in all, which is the limit; split it"
            )
        prompts.append(PackedIds("i", ids))
    return prompts


def _shared_tokens(prompts: list[PackedIds]) -> int:
    """What the first and the last in sorted order have in common, all those between them have too."""
    pairs = zip(min(prompts), max(prompts), strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
