"""The prompt that asks a model for the middle of a file, in the order in which the model was trained on it.

    <repository>name <file>name text ... <file>name    <prefix>text <suffix>text <middle>

Each text is tokenized by itself, by a tokenizer that lacks these tokens. So code that spells one of them stays text.
The other files come first, since they change least often, and so stay in the prefix cache while the user types.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from vsgl.checkpoint.infill import InfillTokens, find_infill_tokens
from vsgl.protocol.calls import Infill, SourceFile
from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.messages import ModelInfo
from vsgl.protocol.params import NO_LIMIT
from vsgl.tokenizer_proc.inputs.limits import check_text_length, encode_within
from vsgl.tokenizer_proc.jobs import stop_if_abandoned
from vsgl.tokenizer_proc.tokenizer import PlainTokenizer, Tokenizer

# An editor names neither its repository nor the file that is being edited. llama.cpp has the same stand-ins.
REPOSITORY_NAME = "myproject"
FILE_NAME = "filename"
# If a prompt has to be cut, the answer and the suffix can each claim this much of the room.
ANSWER_SHARE = 1 / 4
SUFFIX_SHARE = 1 / 4
MARKERS = 3


@dataclass(frozen=True)
class InfillPrompt:
    ids: list[int]
    tokens: InfillTokens
    truncated: bool


class InfillEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.tokens = find_infill_tokens(tokenizer.added_ids)
        self.plain = PlainTokenizer(tokenizer, without=self.tokens.stops if self.tokens else ())

    def encode(self, infill: Infill, model: ModelInfo, counted_tokens: int, max_tokens: int | None) -> InfillPrompt:
        """A prompt that may not be cut is refused once it has `counted_tokens`. `max_tokens` is the answer's."""
        tokens = self._tokens_of(model)
        if infill.truncate:
            for_answer = int(model.longest_request * ANSWER_SHARE)
            room = model.longest_request - min(for_answer, for_answer if max_tokens is None else max_tokens)
        else:
            texts = [infill.prefix, infill.suffix, *(f"{file.name}\n{file.text}" for file in infill.files)]
            check_text_length("".join(texts), counted_tokens, self.tokenizer, model)
            room = NO_LIMIT
        opening = self.tokenizer.opening_ids
        room = max(0, room - len(opening) - MARKERS)
        prefix, suffix, truncated = self._around_gap(infill, room)

        before, after = self._around_files(tokens)
        files = self._last_files(infill.files, tokens, room - sum(map(len, (prefix, suffix, before, after))))
        context = [*before, *(token for file in files for token in file), *after] if files else []
        if tokens.repository:
            opening = [*opening, *context]
        else:  # Such a model has only ever seen one file, so the others become the start of that one.
            prefix = [*context, *prefix]

        if tokens.middle is None:
            ids = [*opening, tokens.suffix, *suffix, tokens.prefix, *prefix]
        else:
            ids = [*opening, tokens.prefix, *prefix, tokens.suffix, *suffix, tokens.middle]
        return InfillPrompt(ids, tokens, truncated or len(files) < len(infill.files))

    def _tokens_of(self, model: ModelInfo) -> InfillTokens:
        if model.diffusion:
            raise InvalidRequestError("a suffix needs an autoregressive model, and this is a diffusion model")
        if not self.tokens or max(self.tokens.stops) >= model.vocab_size:
            raise InvalidRequestError(
                "this model has no fill-in-the-middle tokens, so it cannot be given a suffix; "
                "serve one that has them, such as Qwen2.5-Coder"
            )
        return self.tokens

    def _around_gap(self, infill: Infill, room: int) -> tuple[list[int], list[int], bool]:
        """The prefix, the suffix, and whether they were cut. What lies nearest to the gap is kept."""
        prefix, prefix_is_cut = encode_within(self.plain.encode, infill.prefix, room, keep_end=True)
        for_suffix = max(room - len(prefix), int(room * SUFFIX_SHARE))
        suffix, suffix_is_cut = encode_within(self.plain.encode_continuation, infill.suffix, for_suffix)
        excess = max(0, len(prefix) + len(suffix) - room)
        return prefix[excess:], suffix, prefix_is_cut or suffix_is_cut or excess > 0

    def _around_files(self, tokens: InfillTokens) -> tuple[list[int], list[int]]:
        if not tokens.repository:
            return [], []
        repository, file = tokens.repository
        return [repository, *self.plain.encode(f"{REPOSITORY_NAME}\n")], [file, *self.plain.encode(f"{FILE_NAME}\n")]

    def _last_files(self, files: Sequence[SourceFile], tokens: InfillTokens, room: int) -> list[list[int]]:
        """As many whole files as fit. An editor lists the newest last."""
        kept = []
        marker = tokens.repository[1:] if tokens.repository else ()
        for file in reversed(files):
            stop_if_abandoned()
            text = f"{file.name}\n{file.text}" if marker else f"{file.text}\n\n"
            ids, is_cut = encode_within(self.plain.encode, text, max(0, room - len(marker)))
            if is_cut:
                break
            kept.append([*marker, *ids])
            room -= len(kept[-1])
        return kept[::-1]
