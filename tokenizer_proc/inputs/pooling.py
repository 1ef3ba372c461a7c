"""From a call for embeddings or for scores to each input's token ids and its task, or to why it cannot run.

All inputs are checked before any runs, so that a fault in the last one wastes no work.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import takewhile
from typing import TypeVar

from tokenizers.normalizers import Lowercase

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.model_task import pooling_modes
from vsgl.protocol.calls import Embed, Rerank
from vsgl.protocol.codec import PackedIds
from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.limits import MAX_INTEGERS
from vsgl.protocol.messages import ModelInfo, Pooling
from vsgl.tokenizer_proc.inputs.limits import check_ids, check_task, room_after
from vsgl.tokenizer_proc.inputs.rerank import Pairs, Questions
from vsgl.tokenizer_proc.inputs.truncation import ADVICE, Truncation, naming
from vsgl.tokenizer_proc.jobs import stop_if_abandoned
from vsgl.tokenizer_proc.tokenizer import PlainTokenizer, Tokenizer

Given = TypeVar("Given")


@dataclass(frozen=True)
class TokenizedInput:
    ids: PackedIds
    task: Pooling


class PoolingEncoder:
    """Its methods change nothing, so they are safe to call from any thread."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.config = checkpoint.pooling
        encoder = checkpoint.spec.encoder
        self.is_encoder = encoder is not None
        self.has_types = encoder is not None and encoder.token_types > 1 and self.config.passes_token_types
        self.modes = pooling_modes(checkpoint)

    def encode(self, call: Embed | Rerank, model: ModelInfo) -> list[TokenizedInput]:
        if model.diffusion:
            raise InvalidRequestError("embeddings and rerank need a causal model, and this is a diffusion model")
        check_task(model, "rerank" if isinstance(call, Rerank) else "embed")
        cut = self._truncation(call, model.longest_request)
        inputs = self._rerank(call, model, cut) if isinstance(call, Rerank) else self._embed(call, model, cut)
        shared = _shared_tokens([one.ids for one in inputs])
        tasks = {task: replace(task, shared_tokens=shared) for task in {one.task for one in inputs}}
        return [TokenizedInput(one.ids, tasks[one.task]) for one in inputs]

    def _embed(self, call: Embed, model: ModelInfo, cut: Truncation) -> list[TokenizedInput]:
        if call.dimensions and call.dimensions > model.embedding_size:
            raise InvalidRequestError(
                f"dimensions is {call.dimensions:,}, but this model's embeddings have {model.embedding_size:,}"
            )
        normalizes = self.config.normalizes if call.normalize is None else call.normalize
        dimensions = call.dimensions or self.config.dimensions
        task = Pooling(dimensions, modes=self.modes, normalizes=normalizes, full_attention=self.is_encoder)
        opening = self.tokenizer.opening_ids
        closing = self.tokenizer.closing_ids

        def encode(given: str | list[int]) -> tuple[list[int], Pooling]:
            if not given:
                return [], task
            if isinstance(given, list):
                return cut.cut_between(opening, given, closing), task
            room = cut.room(len(opening) + len(closing))
            return [*opening, *cut.encode(self._encode_text, self.config.prompt + given, room), *closing], task

        return _tokenize(call.input, "input {}", call.first_index, encode, model)

    def _rerank(self, call: Rerank, model: ModelInfo, cut: Truncation) -> list[TokenizedInput]:
        if self.is_encoder:
            call = replace(call, query=self.config.prompt + call.query)
            encode = Pairs(call, self.tokenizer, self._encode_text, self.has_types, cut).encode
        else:
            if call.instruction is None:
                call = replace(call, instruction=self.config.prompt or None)
            encode = Questions(call, self.tokenizer, self._plain, model, cut).encode
        return _tokenize(call.documents, "document {}, with the query", call.first_index, encode, model)

    def _truncation(self, call: Embed | Rerank, context: int) -> Truncation:
        limit = context if call.truncate else None
        if call.truncate_to and call.truncate_to <= context:
            limit = call.truncate_to
        return Truncation(context, limit, (call.truncation_side or self.config.truncation_side) == "left")

    def _encode_text(self, text: str) -> list[int]:
        """A decoder's input is like a plain prompt, and may hold special tokens. For an encoder they stay text."""
        encode = self._plain.encode if self.is_encoder else partial(self.tokenizer.encode, add_special_tokens=False)
        return encode(Lowercase().normalize_str(text) if self.config.lowercases else text)

    @cached_property
    def _plain(self) -> PlainTokenizer:
        return PlainTokenizer(self.tokenizer, without=())


def _tokenize(
    inputs: Sequence[Given],
    name: str,
    first_index: int,
    encode: Callable[[Given], tuple[list[int], Pooling]],
    model: ModelInfo,
) -> list[TokenizedInput]:
    """An error calls an input by `name`, with its index filled in."""
    tokenized = []
    total = 0
    for index, given in enumerate(inputs, first_index):
        stop_if_abandoned()
        with naming(name.format(index)):
            ids, task = encode(given)
            total += len(ids)
            _check(ids, total, model)
        if not ids:
            raise InvalidRequestError(f"{name.format(index)} is empty")
        tokenized.append(TokenizedInput(PackedIds("i", ids), task))
    return tokenized


def _check(ids: list[int], total: int, model: ModelInfo) -> None:
    try:
        if len(ids) > model.longest_request:
            room_after(len(ids), 0, model)  # This says whether the context or the KV cache is too small.
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{error}, {ADVICE}") from None
    check_ids("prompt", ids, model)
    if total > MAX_INTEGERS:
        raise InvalidRequestError(f"the request has over {MAX_INTEGERS:,} tokens in all, which is the limit; split it")


def _shared_tokens(prompts: list[PackedIds]) -> int:
    """What the first and the last in sorted order have in common, all those between them have too."""
    if len(prompts) == 1:  # The cache would otherwise keep its end as it does a prefix that many inputs have.
        return 0
    pairs = zip(min(prompts), max(prompts), strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
