"""An open request and its choices: this is where a step's tokens become the deltas that the client gets."""

import asyncio
import time
from dataclasses import replace
from typing import NamedTuple, cast

from vsgl.protocol.calls import Chat, Generate
from vsgl.protocol.codec import PackedList
from vsgl.protocol.messages import Generation, Progress, Submit, TokenLogprobs
from vsgl.protocol.outputs import CompletionOutput, Finish, FinishReason, Logprob, RequestMetrics, RequestOutput
from vsgl.tokenizer_proc.chat.reasoning import AnswerFinder
from vsgl.tokenizer_proc.detokenizer import MAX_WINDOW, Detokenizer, StopStrings
from vsgl.tokenizer_proc.input_processor import TokenizedRequest
from vsgl.tokenizer_proc.tokenizer import Tokenizer


class Caller(NamedTuple):
    """Where a call's replies go."""

    client: bytes  # ZMQ's name for the client's connection.
    call_id: bytes


class OpenRequest:
    def __init__(self, caller: Caller, call: Generate) -> None:
        self.caller = caller
        self.call = call
        self.key = caller.client, call.request_id  # Request ids belong to a client, so two may use the same one.
        self.metrics = RequestMetrics(arrival_time=time.time())
        self.timer: asyncio.TimerHandle | None = None  # It fails the request at its deadline, if it has one.
        self.closed = False
        self.width = call.params.n  # How much of the engine's capacity it holds.
        self.prompt: TokenizedRequest | None = None  # This and the choices are set once the prompt is tokenized.
        self.choices: list[Choice] = []
        self.cached_tokens = 0
        self.unsent: list[CompletionOutput] = []
        self.sent_prompt = False

    @property
    def finished(self) -> bool:
        return all(choice.finish_reason for choice in self.choices)

    def start(self, prompt: TokenizedRequest, tokenizer: Tokenizer) -> None:
        self.prompt = prompt
        self.choices = [Choice(self, index, prompt, tokenizer) for index in range(self.call.params.n)]

    def add(self, piece: CompletionOutput) -> None:
        if piece.token_ids and self.metrics.first_token_time is None:
            self.metrics = replace(self.metrics, first_token_time=time.time())
        if piece.token_ids or piece.finish_reason:
            self.unsent.append(piece)

    def abort(self) -> None:
        """End every unfinished choice with the finish reason "abort"."""
        if not self.choices:
            for index in range(self.call.params.n):
                self.add(CompletionOutput(index, "", [], None, "abort", [Finish("abort")]))
        for choice in self.choices:
            if not choice.finish_reason:
                self.add(choice.advance(Progress(id=0, finish_reason="abort")))

    def take_delta(self) -> RequestOutput | None:
        """What has not been sent yet, if there is anything to send."""
        scorer = self.choices[0] if self.choices and self.call.params.prompt_logprobs is not None else None
        # The first delta carries the prompt's logprobs, so it waits until the first choice has finished its prefill.
        if scorer and not scorer.tokens and not scorer.finish_reason:
            return None
        if not self.unsent and (self.sent_prompt or not self.call.announce):
            return None
        if passes := sum(choice.denoise_passes for choice in self.choices):
            self.metrics = replace(self.metrics, denoise_passes=passes)
        if finished := self.finished:
            self.metrics = replace(self.metrics, finish_time=time.time())
        delta = RequestOutput(self.call.request_id, self.unsent, finished, self.cached_tokens, self.metrics)
        if self.prompt and not self.sent_prompt:
            delta = replace(delta, prompt=self.prompt.text, prompt_token_ids=self.prompt.ids.tolist())
            if scorer:
                delta = replace(delta, prompt_logprobs=cast(list[Logprob], scorer.prompt_logprobs))
        self.unsent = []
        self.sent_prompt = True
        return delta


class Choice:
    """One of a request's `n` answers. To the scheduler it is a request of its own."""

    def __init__(self, request: OpenRequest, index: int, prompt: TokenizedRequest, tokenizer: Tokenizer) -> None:
        self.request = request
        self.tokenizer = tokenizer
        self.params = params = request.call.params
        self.prompt = prompt.ids
        self.sampling = replace(prompt.sampling, choice=index)
        self.task = prompt.task
        if index and isinstance(self.task, Generation):  # The first choice computes the prompt's logprobs for all.
            self.task = replace(self.task, prompt_logprobs=None)

        self.detokenizer = Detokenizer(tokenizer, prompt.ids[-MAX_WINDOW:].tolist())
        self.stops = StopStrings(params.stop)
        chat = request.call.prompt
        self.answer_finder = AnswerFinder(prompt.last_turn) if params.stop and isinstance(chat, Chat) else None
        has_schema = params.json_schema is not None
        self.parser = tokenizer.template.parser(chat, prompt.last_turn, has_schema) if isinstance(chat, Chat) else None

        self.tokens: list[int] = []
        self.prompt_logprobs = PackedList()
        if params.prompt_logprobs is not None:
            self.prompt_logprobs.append(tokenizer.logprob(prompt.ids[0], None))  # Nothing predicts the first token.
        self.denoise_passes = 0
        self.finish_reason: FinishReason | None = None
        self.last_token_time: float | None = None

    def to_submit(self, submit_id: int, max_chunk: int | None) -> Submit:
        """What a scheduler needs to take this choice up from where it is."""
        return Submit(
            submit_id,
            self.prompt,
            self.sampling,
            self.task,
            max_chunk,
            salt=self.params.cache_salt or "",
            output=list(self.tokens),
            prompt_logprobs_done=max(0, self.prompt_logprobs.count - 1),
            denoise_passes=self.denoise_passes,
        )

    def advance(self, progress: Progress) -> CompletionOutput:
        """Turn a step's tokens into the next piece of the answer."""
        self.denoise_passes = max(self.denoise_passes, progress.denoise_passes)
        for entry in progress.prompt_logprobs:
            token = self.prompt[self.prompt_logprobs.count]
            self.prompt_logprobs.append(self._logprob(token, entry))

        known = len(self.tokens)
        text = self._detokenize(progress)
        tokens = self.tokens[known:]
        self.finish_reason = "stop" if self.stops.found else progress.finish_reason
        logprobs = None
        if self.params.logprobs is not None:
            logprobs = [self._logprob(*pair) for pair in zip(tokens, progress.logprobs, strict=False)]
        events = self.parser.push(text, self.finish_reason) if self.parser else []
        if events and self.stops.found:
            events[-1] = replace(cast(Finish, events[-1]), stop_string=self.stops.found)
        return CompletionOutput(self.sampling.choice, text, tokens, logprobs, self.finish_reason, events)

    def _detokenize(self, progress: Progress) -> str:
        """Take in tokens up to one that completes a stop string, and return the text that can be released."""
        text = ""
        for token in progress.tokens:
            self.tokens.append(token)
            if token not in self.sampling.stop_ids:
                text += self._cut_at_stop(self.detokenizer.push(token))
            if self.stops.found:
                return text
        if progress.finish_reason:
            text += self._cut_at_stop(self.detokenizer.flush(), last=True) + self.stops.held
        return text

    def _cut_at_stop(self, piece: str, last: bool = False) -> str:
        """In a chat, stop strings apply to the answer and not to the thought."""
        thought, answer = self.answer_finder.push(piece, last) if self.answer_finder else ("", piece)
        return thought + (answer if len(self.tokens) < self.sampling.min_tokens else self.stops.push(answer))

    def _logprob(self, token: int, entry: TokenLogprobs) -> Logprob:
        top = [self.tokenizer.logprob(other, logprob) for other, logprob in entry.top]
        return self.tokenizer.logprob(token, entry.logprob, top)
