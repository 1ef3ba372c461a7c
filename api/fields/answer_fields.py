"""Right, or refused: the one list of the request fields that change an answer on other servers.

Those servers are OpenAI's, Anthropic's, vLLM, SGLang, llama.cpp and Ollama.
A route says which fields it honours. Any other field of this list is then a 400 that names it, unless its value asks
for nothing. A field that is not listed changes no answer, as `user` and `store` do not, and is passed over.
"""

from collections.abc import Container, Iterator
from typing import Any

from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.params import SamplingParams
from vsgl.protocol.validation import JsonObject, abbreviate

# A name with a dot is that of a field inside an object. Ollama's `options` may hold any of them.
OTHER_NAMES = {
    "max_tokens": ("max_output_tokens", "max_new_tokens", "n_predict", "num_predict"),
    "min_tokens": ("min_new_tokens",),
    "n": ("n_cmpl",),
    "repetition_penalty": ("repeat_penalty",),
    "seed": ("sampling_seed",),
    "stop": ("stop_sequences",),
    "cache_salt": ("extra_key",),
    "thinking_budget": (
        "thinking.budget_tokens",
        "reasoning.max_tokens",
        "thinking_token_budget",
        "thinking_budget_tokens",
        "reasoning_budget_tokens",
        "reasoning_budget",
        "custom_params.thinking_budget",
        "chat_template_kwargs.thinking_budget",
    ),
}


def _neutral(values: tuple[Any, ...], *names: str) -> dict[str, tuple[Any, ...]]:
    return dict.fromkeys(names, values)


# Each field has the values that ask for nothing, besides null and the empty ones.
EVERYWHERE = _neutral((), "lora_path", "lora_request", "adapter_id", "truncate_prompt_tokens", "prompt_embeds")
GENERATION = {
    **EVERYWHERE,
    # What the prompt is made of.
    **_neutral((), "suffix", "input_prefix", "input_suffix", "input_extra", "prefill", "context", "session_params"),
    **_neutral((), "system", "instructions", "documents", "images", "audio", "chat_template", "template"),
    **_neutral((), "tools", "functions", "web_search_options", "mcp_servers", "container", "thread"),
    **_neutral((), "previous_response_id", "conversation"),
    **_neutral((False,), "raw", "continue_final_message"),
    "add_generation_prompt": (True,),
    "function_call": ("none", "auto"),
    "tool_choice": ("none", "auto"),
    "truncation": ("disabled", "auto"),  # It matters only for a prompt that is too long, which is refused.
    "verbosity": ("medium",),
    "modalities": (["text"],),
    # How tokens are chosen.
    **_neutral((), "allowed_token_ids", "bad_words", "banned_strings", "stop_regex", "repetition_detection"),
    **_neutral((), "logits_processors", "custom_logit_processor", "vllm_xargs", "reasoning_budget_message"),
    **_neutral((False,), "use_beam_search", "grammar_lazy"),
    **_neutral((1,), "n", "length_penalty", "typical_p", "typ_p", "tfs_z"),
    **_neutral((0,), "mirostat", "dry_multiplier", "xtc_probability", "top_a", "dynatemp_range", "n_indent"),
    **_neutral((0, -1), "top_n_sigma", "adaptive_target", "t_max_predict_ms"),
    "min_keep": (0, 1),
    **_neutral((), "structural_tag", "structured_outputs.structural_tag"),
    **_neutral((), "guided_whitespace_pattern", "structured_outputs.whitespace_pattern"),
    **_neutral((False,), "structured_outputs.disable_any_whitespace"),
    **_neutral((False,), "structured_outputs.disable_additional_properties"),
    # What comes back.
    **_neutral((False,), "echo", "include_stop_str_in_output", "no_stop_trim", "return_hidden_states", "background"),
    **_neutral((True,), "skip_special_tokens", "separate_reasoning", "parse_tool_calls"),
    **_neutral((0,), "logprobs", "top_logprobs", "n_probs"),
    "prompt_logprobs": (),
    "reasoning_format": ("auto", "deepseek"),
}
POOLING = {
    **EVERYWHERE,
    **_neutral((), "messages", "instruction", "prompt_name", "rank_fields", "chat_template"),
    **_neutral((0,), "max_tokens_per_doc", "max_tokens_per_query"),
    **_neutral((True,), "normalize", "use_activation", "add_special_tokens"),
    "raw_scores": (False,),
    "embd_normalize": (2,),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
}
SAMPLER_ORDER = ["top_k", "top_p", "min_p", "temperature"]  # This is llama.cpp's default, which its front ends send.


def refuse_unhonoured(fields: JsonObject, known: dict[str, tuple[Any, ...]], honoured: Container[str]) -> None:
    for name, neutral in known.items():
        for given, value in values_of(fields, name):
            # A route reads its own fields at the top of the body. Only `one_value` looks in `options` too.
            is_read = name in honoured and (value == fields.get(name) or name in OTHER_NAMES)
            if not is_read and not _is_empty(value) and value not in neutral:
                raise _refusal(given, value)


def refuse_other_sampling(fields: JsonObject, params: SamplingParams) -> None:
    """Whether these change anything depends on more than a list of values."""
    refuse_unhonoured(fields, {"best_of": (1, params.n)}, honoured=())
    for name, value in values_of(fields, "samplers"):
        listed = value if isinstance(value, list) else str(value).split(";")
        if not _is_empty(value) and [one for one in listed if one in SAMPLER_ORDER] != SAMPLER_ORDER:
            raise _refusal(name, value)


def one_value(fields: JsonObject, name: str) -> Any:
    """A field's value under any of its names, or None. Front ends send several, which must then agree."""
    given = [pair for other in (name, *OTHER_NAMES.get(name, ())) for pair in values_of(fields, other)]
    given = [(path, value) for path, value in given if not _is_empty(value)]
    # A front end that sends a setting under one name often sends the other names with their defaults.
    default = 1 if name == "repetition_penalty" else -1
    meant = [(path, value) for path, value in given if value != default] or given[:1]
    for path, value in meant[1:]:
        if value != meant[0][1]:
            raise InvalidRequestError(f"{meant[0][0]} and {path} are the same setting, but differ; send one of them")
    return meant[0][1] if meant else None


def values_of(fields: JsonObject, name: str) -> Iterator[tuple[str, Any]]:
    """Each place where a request has this field, with its value there. Null is as if absent."""
    for path in (name, f"options.{name}"):
        value: Any = fields
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            yield path, value


def _is_empty(value: Any) -> bool:
    return value in ("", [], {})


def _refusal(name: str, value: Any) -> InvalidRequestError:
    return InvalidRequestError(
        f"{name} is {abbreviate(value)}, which would change the answer, and vsgl cannot honour it here; leave it out"
    )
