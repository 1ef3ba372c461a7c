"""A request to a diffusion model: each family's defaults, and refusing what makes no sense or cannot fit."""

import math

from vsgl.protocol.calls import Chat
from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.messages import Denoising, DiffusionInfo, Sampling
from vsgl.protocol.params import NO_LIMIT, SamplingParams
from vsgl.runtime.config import EngineConfig
from vsgl.tokenizer_proc.chat.functions import callable_functions

APD_THRESHOLD = 0.9
# This is LLaDA's usual length of an answer. Every pass runs all of it, so the whole context would be a poor default.
DEFAULT_CANVAS_TOKENS = 128
DIFFUSION_ONLY = ("block_length", "steps_per_block", "confidence_threshold")
# These parameters need tokens to be written from left to right. Each is listed with the value that leaves it off.
AUTOREGRESSIVE_ONLY = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "logprobs": None,
    "prompt_logprobs": None,
    "json_schema": None,
    "regex": None,
    "grammar": None,
}


def check_params_suit_model(params: SamplingParams, chat: Chat | None, is_diffusion: bool) -> None:
    if is_diffusion:
        given = [name for name, off in AUTOREGRESSIVE_ONLY.items() if getattr(params, name) not in (None, off)]
        if chat and chat.must_call:
            given.append("a forced tool_choice")
        if chat and any(function.strict for function in callable_functions(chat).listed.values()):
            given.append("a strict tool")
        if params.thinking_budget not in (None, 0, NO_LIMIT):
            given.append("thinking_budget")
        if params.max_tokens == 0:
            given.append("max_tokens 0")
        model = "a diffusion model, which does not write from left to right"
    else:
        given = [name for name in DIFFUSION_ONLY if getattr(params, name) is not None]
        model = "an autoregressive model; it is for diffusion models"
    if given:
        raise InvalidRequestError(f"{given[0]} has no meaning for {model}")


def denoising_task(params: SamplingParams, model: DiffusionInfo, config: EngineConfig, prompt_tokens: int) -> Denoising:
    block_length = params.block_length or model.block_length
    default_threshold = APD_THRESHOLD if config.enable_apd else math.inf
    return Denoising(
        mask_id=model.mask_id,
        full_attention=model.full_attention,
        origin=prompt_tokens if model.full_attention else 0,
        block_length=block_length,
        steps_per_block=params.steps_per_block or block_length,
        threshold=default_threshold if params.confidence_threshold is None else params.confidence_threshold,
        prefix_cache=config.diffusion_cache == "prefix",
    )


def fit_canvas(task: Denoising, params: SamplingParams, sampling: Sampling, prompt_tokens: int, room: int) -> int:
    """The request's `max_tokens`, given that only whole blocks can run and `room` tokens fit after the prompt."""
    room_in_blocks = task.block_at(prompt_tokens + room).start - prompt_tokens
    asked = None if params.max_tokens == NO_LIMIT else params.max_tokens
    # LLaDA's first tokens depend on the canvas's length, so a length that was asked for cannot be cut short.
    least = asked if task.full_attention and asked else 1
    needed = task.block_at(prompt_tokens + least - 1).stop - prompt_tokens
    if needed > room_in_blocks:
        raise InvalidRequestError(
            f"the canvas needs {prompt_tokens + needed:,} tokens, {prompt_tokens:,} for the prompt and the rest in "
            f"whole blocks, but the context and the KV cache hold {prompt_tokens + room:,}; "
            "lower max_tokens or block_length"
        )
    if task.full_attention and not asked:
        return min(max(DEFAULT_CANVAS_TOKENS, sampling.min_tokens), room_in_blocks)
    return min(sampling.max_tokens, room_in_blocks)
