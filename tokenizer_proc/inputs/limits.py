"""Checking a request against the model: its task, its vocabulary, its context and its KV pool."""

from collections.abc import Callable

from vsgl.protocol.errors import PROMPT_TOO_LONG, InvalidRequestError
from vsgl.protocol.limits import MAX_PROMPT_LOGPROBS
from vsgl.protocol.messages import PAGE_SIZE, ModelInfo
from vsgl.protocol.params import SamplingParams
from vsgl.protocol.status import ModelTask
from vsgl.tokenizer_proc.tokenizer import Tokenizer

# Real text has about four characters a token. A prompt with far more than the context could hold is refused
# without being tokenized.
MAX_CHARACTERS_PER_TOKEN = 32
AMPLE_CHARACTERS_PER_TOKEN = 6  # This is more than usual, so that a text is seldom tokenized a second time.
FEW_CHARACTERS = 2**16  # This many are cheap to tokenize, however few tokens they give.
UNSETTLED_TOKENS = 16  # Where a text is cut, this many tokens may differ from those of the whole text.
ROUTES = {"generate": "/v1/chat/completions", "embed": "/v1/embeddings", "rerank": "/v1/rerank"}


def check_task(model: ModelInfo, task: ModelTask) -> None:
    """A model does the task that it is served for. One with an LM head that it was trained to use also generates."""
    if task != model.task and not (task == "generate" and model.head == "vocabulary"):
        raise InvalidRequestError(
            f"this model cannot {task}, since it is made for {ROUTES[model.task]}; serve one that was trained to "
            f"{task}, with --task {task} if its files do not declare that"
        )


def check_params(params: SamplingParams, model: ModelInfo) -> None:
    check_task(model, "generate")
    check_ids("logit_bias", list(params.logit_bias), model)
    check_ids("stop_token_ids", params.stop_token_ids, model)
    if params.max_tokens is not None and params.min_tokens > params.max_tokens:
        raise InvalidRequestError(f"min_tokens is {params.min_tokens:,}, but max_tokens is {params.max_tokens:,}")


def check_prompt_logprobs(prompt_tokens: int, top: int | None) -> None:
    if top is not None and prompt_tokens * (top + 1) > MAX_PROMPT_LOGPROBS:
        raise InvalidRequestError(
            f"{prompt_tokens:,} prompt tokens with {top + 1} logprobs each are over the limit of "
            f"{MAX_PROMPT_LOGPROBS:,}; ask for fewer alternatives"
        )


def check_ids(field: str, ids: list[int], model: ModelInfo) -> None:
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < model.vocab_size:
            raise InvalidRequestError(f"{field} has token id {token}, but ids run from 0 to {model.vocab_size - 1}")


def check_text_length(text: str, max_tokens: int, tokenizer: Tokenizer, model: ModelInfo) -> None:
    """Refuse a huge text before all of it is tokenized."""
    if len(text) > MAX_CHARACTERS_PER_TOKEN * model.context_length:
        raise InvalidRequestError(
            f"prompt has {len(text):,} characters, far more than fit in the context of "
            f"{model.context_length:,} tokens; shorten it ({PROMPT_TOO_LONG})"
        )
    if tokenizer.has_more_tokens(text, max_tokens):
        raise InvalidRequestError(
            f"prompt has over {max_tokens:,} tokens but the context holds {model.context_length:,}; "
            f"shorten it ({PROMPT_TOO_LONG})"
        )


def encode_within(
    encode: Callable[[str], list[int]], text: str, limit: int, keep_end: bool = False
) -> tuple[list[int], bool]:
    """A text's first or last `limit` tokens, and whether it has more. Only about that much of it is tokenized."""
    enough = limit + UNSETTLED_TOKENS
    characters = AMPLE_CHARACTERS_PER_TOKEN * enough
    most_characters = min(len(text), max(MAX_CHARACTERS_PER_TOKEN * enough, FEW_CHARACTERS))
    while True:
        ids = encode(text[-characters:] if keep_end else text[:characters])
        if len(ids) >= enough or characters >= most_characters:
            kept = ids[max(0, len(ids) - limit) :] if keep_end else ids[:limit]
            return kept, len(ids) > limit or characters < len(text)
        characters *= 2


def room_after(prompt_tokens: int, max_tokens: int | None, model: ModelInfo) -> int:
    """How many tokens can follow a prompt, both in the context and in the KV pool."""
    if not prompt_tokens:
        raise InvalidRequestError("prompt is empty")
    pool_tokens = model.pages * PAGE_SIZE
    least_output = 0 if max_tokens == 0 else 1
    for limit, name, remedy in [
        (model.context_length, "the context", "shorten it"),
        (pool_tokens, "the KV cache", "shorten it or raise --kv-cache-tokens"),
    ]:
        if prompt_tokens + least_output > limit:
            included = ", output included" if least_output else ""
            # The figures come again in the form that Anthropic's API gives them, which its clients parse.
            raise InvalidRequestError(
                f"prompt has {prompt_tokens:,} tokens but {name} holds {limit:,}{included}; {remedy} "
                f"({PROMPT_TOO_LONG}: {prompt_tokens} tokens > {limit - least_output} maximum)"
            )
    return min(model.context_length, pool_tokens) - prompt_tokens
