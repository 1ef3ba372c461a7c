"""The encoder of `/v1/completions`."""

from typing import Any, Literal

from vsgl.api.completions.logprobs import CompletionLogprobs
from vsgl.api.fields.answer_fields import one_value
from vsgl.api.fields.sampling import sampling_params
from vsgl.api.http.bodies import GenerationBody
from vsgl.client.client import Client
from vsgl.protocol.calls import Infill, Tokenize
from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.limits import MAX_PROMPT_LOGPROBS
from vsgl.protocol.outputs import CompletionOutput, Logprob, RequestOutput
from vsgl.protocol.validation import JsonObject, abbreviate

DEFAULT_MAX_TOKENS = 16  # This is OpenAI's default.
MAX_LOGPROBS_PER_TOKEN = 128  # For each token of the prompt, over all choices.


class CompletionBody(GenerationBody):
    prompt: Any
    suffix: str = ""  # If there is one, the answer is what belongs between the prompt and this.
    echo: bool = False
    n: Any = None
    logprobs: Any = None
    prompt_logprobs: Any = None
    add_special_tokens: Literal[True] = True  # A prompt of token ids gets none.


class CompletionEncoder:
    id_prefix = "cmpl"
    object = "text_completion"

    def __init__(self, fields: JsonObject, capacity: int, max_tokens: int) -> None:
        body = CompletionBody(**fields)
        self.body = body
        self.lists_prompt_logprobs = body.prompt_logprobs is not None
        prompt_logprobs = body.logprobs if body.echo and not self.lists_prompt_logprobs else body.prompt_logprobs
        own = {"n": one_value(fields, "n"), "logprobs": body.logprobs, "prompt_logprobs": prompt_logprobs}
        params = sampling_params(fields, body, max_tokens, {}, **own)
        self.params = params
        self.prompts = [_with_suffix(prompt, body) for prompt in _list_prompts(body.prompt, params.n, capacity)]
        copies = 0 if params.prompt_logprobs is None else params.n * (params.prompt_logprobs + 1)
        self.logprobs_per_token = copies
        if copies > MAX_LOGPROBS_PER_TOKEN:
            raise InvalidRequestError(
                f"each choice repeats the prompt's logprobs, which makes {copies} for each of its tokens, "
                f"and the limit is {MAX_LOGPROBS_PER_TOKEN}; lower n or logprobs"
            )
        self.logprobs: dict[int, CompletionLogprobs] = {}  # For each choice that has started.

    async def check_prompt_logprobs(self, client: Client) -> None:
        """The engine limits the logprobs of one prompt. The answer has those of every prompt, once for each choice."""
        if not self.logprobs_per_token or len(self.prompts) * self.params.n == 1:
            return
        total = 0
        for prompt in self.prompts:
            ids = prompt if isinstance(prompt, list) else (await client.call_async(Tokenize(prompt))).token_ids
            total += len(ids) * self.logprobs_per_token
            if total > MAX_PROMPT_LOGPROBS:
                raise InvalidRequestError(
                    f"the answer would repeat more logprobs of prompts than the limit of {MAX_PROMPT_LOGPROBS:,}; "
                    "lower n or logprobs, or send fewer prompts at a time"
                )

    def echoed_values(self, first: RequestOutput) -> int:
        echoes = self.params.n if self.body.echo else 0
        return len(first.prompt_token_ids) * (self.logprobs_per_token + echoes)

    def choices(self, index: int, first: RequestOutput, piece: CompletionOutput) -> list[JsonObject]:
        choice: JsonObject = {"index": index, "text": piece.text, "token_ids": piece.token_ids}
        echoed: list[Logprob] = []
        if index not in self.logprobs:
            given = self.prompts[index // self.params.n]
            self.logprobs[index] = CompletionLogprobs(given.prefix if isinstance(given, Infill) else first.prompt)
            if self.body.echo:
                choice["text"] = first.prompt + piece.text
                echoed = first.prompt_logprobs or []
            if self.lists_prompt_logprobs:
                choice["prompt_logprobs"] = first.prompt_logprobs
        choice["logprobs"] = None if piece.logprobs is None else self.logprobs[index].encode(echoed, piece.logprobs)
        choice["finish_reason"] = piece.finish_reason
        return [choice]


def _with_suffix(prompt: Any, body: CompletionBody) -> Any:
    if not body.suffix:
        return prompt
    if body.echo:
        raise InvalidRequestError("give echo or suffix, not both")
    if not isinstance(prompt, str):
        raise InvalidRequestError("suffix needs a prompt of text, and this one is token ids")
    return Infill(prompt, body.suffix)


def _list_prompts(prompt: Any, n: int, capacity: int) -> list[Any]:
    """Tell one prompt from a list of them. The engine checks the token ids."""
    is_several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts: list[Any] = prompt if is_several else [prompt]
    if len(prompts) * n > capacity:
        raise InvalidRequestError(
            f"{len(prompts):,} prompts with n {n} are more than the {capacity} choices that can be open at once; "
            "send fewer or raise --max-queue-size"
        )
    for one in prompts:
        if not isinstance(one, str | list):
            raise InvalidRequestError(f"a prompt must be text or a list of token ids, got {abbreviate(one)}")
    return prompts
