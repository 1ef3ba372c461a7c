"""From a client's request to token ids, complete sampling settings and a task, or to the reason why it cannot run."""

import math
import secrets
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.protocol.calls import Chat, Generate, Infill, Tokenize, Tokenized
from vsgl.protocol.codec import PackedIds
from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.images import Image
from vsgl.protocol.messages import Generation, Grammar, ModelInfo, Sampling, TaskSpec, ThinkingBudget
from vsgl.protocol.params import NO_LIMIT, SamplingDefaults, SamplingParams
from vsgl.runtime.config import EngineConfig
from vsgl.tokenizer_proc.chat.functions import callable_functions
from vsgl.tokenizer_proc.chat.image_parts import Sight
from vsgl.tokenizer_proc.images.reader import ImageReader, write_pictures
from vsgl.tokenizer_proc.inputs.diffusion import check_params_suit_model, denoising_task, fit_canvas
from vsgl.tokenizer_proc.inputs.grammar import write_grammar
from vsgl.tokenizer_proc.inputs.infill import InfillEncoder
from vsgl.tokenizer_proc.inputs.limits import (
    check_ids,
    check_params,
    check_prompt_logprobs,
    check_text_length,
    room_after,
)
from vsgl.tokenizer_proc.inputs.pooling import PoolingEncoder
from vsgl.tokenizer_proc.special_tokens import unescape
from vsgl.tokenizer_proc.tokenizer import Tokenizer

COUNTED_PAST_CONTEXT = 2**16  # A prompt that is too long is counted only this far, for the error's sake.
MAX_TOKENIZED = 2**19  # The most tokens that a `Tokenize` call handles, unless the context is longer still.
# These fields pass from `SamplingParams` to `Sampling` under the same names.
COPIED_FIELDS = {*SamplingDefaults.model_fields, "min_tokens", "seed", "logit_bias"}
MMPROJ_REMEDY = ", or if the model has a vision tower, start the server with its file as --mmproj"


@dataclass(frozen=True)
class EncodedPrompt:
    """A prompt of any kind, in the one form that the rest of a request needs."""

    ids: list[int]
    text: str | None = None  # If it is None, the ids are decoded once they have been checked.
    stop_ids: frozenset[int] = frozenset()  # For this prompt, these count as EOS too.
    shared_until: int | None = None  # The next prompt is likely the same up to this token. By default that is an EOS.
    truncated: bool = False
    images: tuple[Image, ...] = ()


@dataclass(frozen=True)
class TokenizedRequest:
    text: str  # The prompt, after the chat template.
    last_turn: str  # Its end, from its last special token on. That says whether a thought is open.
    ids: PackedIds
    sampling: Sampling
    task: TaskSpec
    hidden_ids: frozenset[int] = frozenset()  # Like special tokens, these add nothing to the answer's text.
    truncated: bool = False
    default_stops: tuple[str, ...] = ()  # These are for a request that has no stop strings of its own.
    images: tuple[Image, ...] = ()


class InputProcessor:
    """Validates and tokenizes requests. Its methods change only a cache, so they are safe to call from any thread."""

    def __init__(self, checkpoint: Checkpoint, config: EngineConfig) -> None:
        self.config = config
        vision = checkpoint.vision
        remedy = MMPROJ_REMEDY if checkpoint.format.name == "gguf" else ""
        self.tokenizer = Tokenizer(checkpoint, Sight(vision.image_token_id) if vision else Sight(remedy=remedy))
        self.images = vision and ImageReader(checkpoint.spec, vision, self.tokenizer.template.placeholder, config)
        self.infill = InfillEncoder(self.tokenizer)
        self.pooling = PoolingEncoder(checkpoint, self.tokenizer)
        if config.chat_template:
            self.tokenizer.template.check(f"--chat-template {config.chat_template:.200}")
        self.defaults = [checkpoint.sampling_defaults, config.sampling_defaults or SamplingDefaults()]
        self.suppression = dict.fromkeys(checkpoint.suppressed_ids, -math.inf)
        # No answer's text shows a special token, so a stop string that starts with one could never be found there.
        first_ids = {stop: self.tokenizer.encode(stop, add_special_tokens=False)[:1] for stop in config.stop}
        special = {stop: ids[0] for stop, ids in first_ids.items() if self.tokenizer.special_ids.intersection(ids)}
        self.chat_stop_ids = frozenset({*special.values(), *self.tokenizer.chat_stop_ids})
        self.chat_stops = tuple(stop for stop in config.stop if stop not in special)
        self.eos_ids = {token for token in (*checkpoint.eos_ids, self.tokenizer.eos_id) if token is not None}

    def process(self, call: Generate, model: ModelInfo) -> TokenizedRequest:
        params = call.params
        chat = call.prompt if isinstance(call.prompt, Chat) else None
        check_params_suit_model(params, chat, model.diffusion is not None)
        check_params(params, model)
        # The server's budget is for chats. A plain prompt is the caller's own business.
        budget = self.config.thinking_budget if chat and params.thinking_budget is None else params.thinking_budget
        prompt = self._encode(call.prompt, model, _counted_tokens(model), budget, params)
        ids = prompt.ids
        room = room_after(len(ids), params.max_tokens, model)
        check_ids("prompt", ids, model)
        check_prompt_logprobs(len(ids), params.prompt_logprobs)
        text = self._text_of(prompt)
        # Code may spell the tag of a thought, but it opens none.
        last_turn = "" if isinstance(call.prompt, Infill) else self.tokenizer.last_turn(text, ids)
        packed = PackedIds("i", ids)

        eos_ids = sorted(prompt.stop_ids.union(self._eos_ids(model)))
        lark = None if model.diffusion else write_grammar(params, chat, last_turn, self.tokenizer)
        # Only EOS can follow a complete answer to a grammar, so it cannot be ignored there.
        stop_ids = params.stop_token_ids if params.ignore_eos and not lark else [*eos_ids, *params.stop_token_ids]
        sampling = self._sampling(params, stop_ids, room, model)
        stops = self.chat_stops if chat else ()
        if model.diffusion:
            task = denoising_task(params, model.diffusion, self.config, len(ids))
            max_tokens = fit_canvas(task, params, sampling, len(ids), room)
            sampling = replace(sampling, max_tokens=max_tokens)
            return TokenizedRequest(text, last_turn, packed, sampling, task, default_stops=stops)
        grammar = Grammar(lark, tuple(eos_ids)) if lark else None
        turn_ends = self._turn_ends(prompt, model) if any(spec.kind != "attention" for spec in model.caches) else ()
        thinking = None if budget is None or budget == NO_LIMIT else self._thinking_budget(budget, last_turn, chat)
        generation = Generation(params.logprobs, params.prompt_logprobs, grammar, turn_ends, thinking)
        return TokenizedRequest(
            text, last_turn, packed, sampling, generation, prompt.stop_ids, prompt.truncated, stops, prompt.images
        )

    def tokenize(self, call: Tokenize, model: ModelInfo) -> Tokenized:
        limit = max(MAX_TOKENIZED, _counted_tokens(model))
        if isinstance(call.prompt, list):
            if len(call.prompt) > limit:
                raise InvalidRequestError(f"tokens has {len(call.prompt):,} ids, and the limit is {limit:,}")
            check_ids("tokens", call.prompt, model)
        budget = self.config.thinking_budget
        prompt = self._encode(call.prompt, model, limit, budget, SamplingParams(), call.add_special_tokens)
        return Tokenized(self._text_of(prompt), prompt.ids, model.longest_request)

    def forget_images(self) -> None:
        if self.images:
            self.images.cache.clear()

    def _with_defaults(self, prompt: Chat, thinking_budget: int | None) -> Chat:
        """A chat's own variables come first, then the server's, and then those of its API."""
        kwargs = prompt.fallback_kwargs | (self.config.chat_template_kwargs or {}) | prompt.template_kwargs
        if thinking_budget == 0:  # The model knows its template's way of not thinking better than an empty thought.
            kwargs["enable_thinking"] = False
        messages = prompt.messages
        system = self.config.system_prompt
        if system and messages and not any(one.get("role") in ("system", "developer") for one in messages):
            messages = [{"role": "system", "content": system}, *messages]
        return replace(prompt, messages=messages, template_kwargs=kwargs)

    def _encode(
        self,
        prompt: list[int] | str | Chat | Infill,
        model: ModelInfo,
        counted_tokens: int,
        thinking_budget: int | None,
        params: SamplingParams,
        add_special_tokens: bool = True,
    ) -> EncodedPrompt:
        """A text that has more than `counted_tokens` is refused before all of it is tokenized."""
        if isinstance(prompt, list):
            return EncodedPrompt(prompt)
        if isinstance(prompt, str):
            check_text_length(prompt, counted_tokens, self.tokenizer, model)
            return EncodedPrompt(self.tokenizer.encode(prompt, add_special_tokens) if prompt else [], prompt)
        if isinstance(prompt, Infill):
            gap = self.infill.encode(prompt, model, counted_tokens, params.max_tokens)
            return EncodedPrompt(gap.ids, None, gap.tokens.stops, gap.tokens.prefix, gap.truncated)
        escaped = self.tokenizer.template.render(self._with_defaults(prompt, thinking_budget))
        pictures = self.images.read(prompt, counted_tokens, params.cache_salt or "", params.n) if self.images else []
        escaped, tiles = write_pictures(escaped, pictures)
        text = unescape(escaped)
        check_text_length(text, counted_tokens, self.tokenizer, model)
        ids = self.tokenizer.special_tokens.encode(escaped)
        images = self.images.locate(ids, tiles) if self.images and tiles else ()
        return EncodedPrompt(ids, text, self.chat_stop_ids, images=images)

    def _text_of(self, prompt: EncodedPrompt) -> str:
        return self.tokenizer.decode_long(prompt.ids) if prompt.text is None else prompt.text

    def _turn_ends(self, prompt: EncodedPrompt, model: ModelInfo) -> tuple[int, ...]:
        if prompt.shared_until is not None:
            return _outer_turn_ends(prompt.ids, [prompt.shared_until])
        encode = partial(self.tokenizer.encode, add_special_tokens=False)
        own = self.tokenizer.template.format.outer_turn_ends(prompt.ids, encode)
        return own or _outer_turn_ends(prompt.ids, [*self._eos_ids(model), *self.tokenizer.chat_stop_ids])

    def _thinking_budget(self, tokens: int, prompt: str, chat: Chat | None) -> ThinkingBudget:
        encode = partial(self.tokenizer.encode, add_special_tokens=False)
        may_call = bool(callable_functions(chat)) if chat else True  # A plain prompt may offer tools in its own words.
        return self.tokenizer.template.format.thinking_budget(tokens, prompt, may_call, encode)

    def _eos_ids(self, model: ModelInfo) -> list[int]:
        listed = self.eos_ids.union(model.diffusion.stop_ids if model.diffusion else [])
        return sorted(token for token in listed if 0 <= token < model.vocab_size)

    def _sampling(self, params: SamplingParams, stop_ids: list[int], room: int, model: ModelInfo) -> Sampling:
        """The request's own values come first, then the server's defaults, then the checkpoint's, and then ours."""
        fields: dict[str, Any] = {"max_tokens": room, "seed": secrets.randbits(63)}
        if model.diffusion and model.diffusion.full_attention:  # LLaDA is meant to be greedy.
            fields["temperature"] = 0
        for source in (*self.defaults, params):
            fields |= source.model_dump(include=COPIED_FIELDS, exclude_none=True, exclude_unset=True)
        fields["logit_bias"] = fields.get("logit_bias", {}) | self.suppression
        fields["max_tokens"] = min(fields["max_tokens"], room)
        return Sampling(tokenizer_size=self.tokenizer.size, stop_ids=stop_ids, **fields)


def _counted_tokens(model: ModelInfo) -> int:
    return model.context_length + COUNTED_PAST_CONTEXT


def _outer_turn_ends(ids: list[int], eos_ids: list[int]) -> tuple[int, ...]:
    """Where the first turn and the last one end. The cache keeps a state or a window there, since another chat may
    share the system's turn, and this chat's next prompt may open the answer differently once its thought is dropped.
    """
    ends = [position for position, token in enumerate(ids, 1) if token in eos_ids]
    return tuple(ends[:1] + ends[-1:])
