"""What OpenAI's two completion routes put around their choices, and how that is written, whole or as a stream.

An `Encoder` supplies the shapes that differ between the routes. An answer is written a choice at a time, so that a
large one is never in memory as a whole.
"""

import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Protocol

from vsgl.api.generation import Deltas
from vsgl.api.http.bodies import GenerationBody, json_pieces, sse_event
from vsgl.api.http.errors import openai_error
from vsgl.client.client import Prompt
from vsgl.protocol.codec import decode, encode
from vsgl.protocol.errors import EngineError
from vsgl.protocol.outputs import CompletionOutput, RequestOutput, join_choice
from vsgl.protocol.params import SamplingParams
from vsgl.protocol.validation import JsonObject

LARGE_VALUES = 10_000  # Text with more tokens and logprobs than this is written on another thread.
VALUES_PER_BLOCK = 128  # A block is small, since all of a request's choices fill theirs in the same step.


class Encoder(Protocol):
    id_prefix: str
    object: str
    params: SamplingParams

    @property
    def body(self) -> GenerationBody:
        """The request's fields, apart from `params`."""

    @property
    def prompts(self) -> Sequence[Prompt]:
        """Each prompt becomes one request to the engine."""

    def echoed_values(self, first: RequestOutput) -> int:
        """How many tokens and logprobs of this prompt its choices repeat."""

    def choices(self, index: int, first: RequestOutput, piece: CompletionOutput) -> list[JsonObject]:
        """Encode a whole choice, or a stream's next piece of one. `first` is the delta that carries the prompt."""


class HeldChoice:
    """A choice's pieces that have not been written. Older ones are packed, which takes a tenth of the memory."""

    def __init__(self) -> None:
        self.blocks: list[bytes] = []
        self.recent: list[CompletionOutput] = []

    def add(self, piece: CompletionOutput) -> None:
        values_per_piece = 1 + (len(piece.logprobs[0].top) if piece.logprobs else 0)
        if len(self.recent) * values_per_piece >= VALUES_PER_BLOCK:
            self.blocks.append(encode(join_choice(self.recent)))
            self.recent = []
        self.recent.append(piece)

    def joined(self) -> CompletionOutput:
        return join_choice([decode(block, CompletionOutput) for block in self.blocks] + self.recent)


class Envelope:
    opens_at_once = False

    def __init__(self, encoder: Encoder, model: str) -> None:
        self.encoder = encoder
        self.body = encoder.body
        self.params = encoder.params
        self.prompts = encoder.prompts
        answer_id = f"{encoder.id_prefix}-{uuid.uuid4().hex}"
        self.header = {"id": answer_id, "object": encoder.object, "created": int(time.time()), "model": model}
        self.first_deltas: dict[int, RequestOutput] = {}  # By prompt.
        self.denoise_passes: dict[int, int] = {}
        self.completion_tokens = 0
        self.echoed_values = 0
        # A stream has a chunk for each piece, in order of arrival. A whole answer joins the pieces of each choice.
        self.unsent: list[tuple[int, CompletionOutput]] = []
        self.held: defaultdict[tuple[int, int], HeldChoice] = defaultdict(HeldChoice)  # By prompt and choice.

    @property
    def has_begun(self) -> bool:
        return len(self.first_deltas) == len(self.prompts)

    @property
    def is_large(self) -> bool:
        tokens = 10 * len(self.unsent) if self.body.stream else self.completion_tokens
        return self.echoed_values + tokens * (1 + (self.params.logprobs or 0)) > LARGE_VALUES

    def add(self, deltas: Deltas) -> None:
        for prompt, delta in deltas:
            if prompt not in self.first_deltas:
                self.first_deltas[prompt] = delta
                self.echoed_values += self.encoder.echoed_values(delta)
            self.denoise_passes[prompt] = delta.metrics.denoise_passes
            for piece in delta.outputs:
                self.completion_tokens += len(piece.token_ids)
                if self.body.stream:
                    self.unsent.append((prompt, piece))
                else:
                    self.held[prompt, piece.index].add(piece)

    def whole(self) -> Iterator[str]:
        is_large = self.is_large
        yield "".join(json_pieces(self.header, False)).removesuffix("}") + ', "choices": ['
        for number, key in enumerate(sorted(self.held)):
            (choice,) = self._choices(key[0], self.held.pop(key).joined())
            yield ", " if number else ""
            yield from json_pieces(choice, is_large)
        yield '], "usage": ' + "".join(json_pieces(self._usage(), False)) + "}"

    def chunks(self) -> Iterator[str]:
        is_large = self.is_large
        for prompt, piece in self.unsent:
            for choice in self._choices(prompt, piece):
                yield "data: "
                yield from json_pieces(self.header | {"choices": [choice]}, is_large)
                yield "\n\n"
        self.unsent = []

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def ending(self, error: EngineError | None) -> str:
        last = ""
        if error:
            last = sse_event(openai_error(str(error), error.status))
        elif self.body.stream_options.include_usage:
            last = sse_event(self.header | {"choices": [], "usage": self._usage()})
        return f"{last}data: [DONE]\n\n"

    def _choices(self, prompt: int, piece: CompletionOutput) -> list[JsonObject]:
        return self.encoder.choices(prompt * self.params.n + piece.index, self.first_deltas[prompt], piece)

    def _usage(self) -> JsonObject:
        firsts = self.first_deltas.values()
        prompt_tokens = sum(len(first.prompt_token_ids) for first in firsts)
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(first.cached_tokens for first in firsts)},
        }
        if passes := sum(self.denoise_passes.values()):
            usage["denoise_passes"] = passes
        return usage
