"""A request that generates. Each of its choices is a part, which turns a step's tokens into pieces of the answer."""

import time
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import cast

from vsgl.protocol.calls import Chat, Generate, Infill
from vsgl.protocol.codec import PackedList
from vsgl.protocol.messages import Generation, ModelInfo, Progress, Submit, TokenLogprobs
from vsgl.protocol.outputs import CompletionOutput, Finish, FinishReason, Logprob, RequestOutput
from vsgl.tokenizer_proc.chat.markers import spelled
from vsgl.tokenizer_proc.detokenizer import MAX_WINDOW, Detokenizer, StopStrings
from vsgl.tokenizer_proc.images.reader import lane_kind
from vsgl.tokenizer_proc.inputs.adapters import adapter_digest
from vsgl.tokenizer_proc.inputs.grammar import is_constrained
from vsgl.tokenizer_proc.inputs.processor import InputProcessor, TokenizedRequest
from vsgl.tokenizer_proc.jobs import Jobs
from vsgl.tokenizer_proc.line_limits import LineLimits
from vsgl.tokenizer_proc.requests.request import Caller, Part, Prompt, Request, describe_prompts
from vsgl.tokenizer_proc.tokenizer import Tokenizer

LARGE_CALL_BYTES = 8192  # A larger request is tokenized on another thread, so that it stalls no stream.


class GenerationRequest(Request):
    parts: Sequence["Choice"]

    def __init__(self, caller: Caller, call: Generate) -> None:
        super().__init__(caller, call.request_id, call.timeout, width=call.params.n)
        self.call = call
        self.adapter = ""  # Its digest, once the request has been prepared.
        self.is_submitted = False
        self.unsent: list[CompletionOutput] = []
        self.sent_prompt = False

    def lane(self, jobs: Jobs, call_bytes: int) -> Executor | None:
        kind = lane_kind(self.call.prompt)
        # Even a short grammar can take long to compile, and it needs the other thread's large stack.
        if kind != "text" or call_bytes > LARGE_CALL_BYTES or is_constrained(self.call):
            return jobs.lane(call_bytes, kind)
        return None

    def prepare(self, inputs: InputProcessor, model: ModelInfo) -> Sequence[Part]:
        self.adapter = adapter_digest(self.call.params.lora, inputs.config, model)
        tokenized = inputs.process(self.call, model)
        prompt = Prompt(tokenized.ids, images=tokenized.images)
        return [Choice(self, index, prompt, tokenized, inputs.tokenizer) for index in range(self.call.params.n)]

    def take_parts(self, room: int) -> Sequence[Part]:
        """It has held a place for each choice since it opened, so they all go at once."""
        if self.is_submitted:
            return ()
        self.is_submitted = True
        return self.parts

    def add(self, piece: CompletionOutput) -> None:
        if piece.token_ids or piece.finish_reason:
            self.unsent.append(piece)

    def take_delta(self) -> RequestOutput | None:
        first = self.parts[0] if self.parts else None
        scores_prompt = self.call.params.prompt_logprobs is not None
        # The first delta carries the prompt's logprobs, so it waits until the first choice has finished its prefill.
        if first and scores_prompt and not first.tokens and not first.finished:
            return None
        if not self.unsent and (self.sent_prompt or not self.call.announce):
            return None
        if passes := sum(choice.denoise_passes for choice in self.parts):
            self.metrics = replace(self.metrics, denoise_passes=passes)
        if finished := self.finished:
            self.metrics = replace(self.metrics, finish_time=time.time())
        cached_tokens = first.prompt.cached_tokens if first else None
        delta = RequestOutput(self.call.request_id, self.unsent, finished, cached_tokens or 0, self.metrics)
        if first and not self.sent_prompt:
            ids = first.prompt.ids.tolist()
            delta = replace(delta, prompt=first.prompt_text, prompt_token_ids=ids, prompt_truncated=first.truncated)
            if scores_prompt:
                delta = replace(delta, prompt_logprobs=cast(list[Logprob], first.prompt_logprobs))
        self.unsent = []
        self.sent_prompt = True
        return delta

    @property
    def finished(self) -> bool:
        return all(choice.finished for choice in self.parts)

    def abort(self) -> None:
        """End every unfinished choice with the finish reason "abort"."""
        if not self.parts:
            for index in range(self.call.params.n):
                self.add(CompletionOutput(index, "", [], finish_reason="abort", events=[Finish("abort")]))
        for choice in self.parts:
            if not choice.finished:
                choice.advance(Progress(id=0, finish_reason="abort"))

    def describe_ending(self) -> str:
        return ", ".join(sorted({str(choice.finish_reason) for choice in self.parts}))

    def describe_size(self) -> list[str]:
        generated = sum(len(choice.tokens) for choice in self.parts)
        return [describe_prompts([self.parts[0].prompt]), f"{generated:,} generated"]


class Choice(Part):
    """One of a request's `n` answers."""

    request: GenerationRequest

    def __init__(
        self, request: GenerationRequest, index: int, prompt: Prompt, tokenized: TokenizedRequest, tokenizer: Tokenizer
    ) -> None:
        super().__init__(request, prompt)
        params = request.call.params
        self.params = params
        self.tokenizer = tokenizer
        self.prompt_text = tokenized.text
        self.truncated = tokenized.truncated
        self.sampling = replace(tokenized.sampling, choice=index)
        self.task = tokenized.task
        if index and isinstance(self.task, Generation):  # The first choice computes the prompt's logprobs for all.
            self.task = replace(self.task, prompt_logprobs=None)

        is_chat = isinstance(request.call.prompt, Chat)
        self.detokenizer = Detokenizer(tokenizer, prompt.ids[-MAX_WINDOW:].tolist(), with_marks=is_chat)
        stops = params.stop or list(tokenized.default_stops)
        self.stops = StopStrings(stops)
        self.hidden_ids = tokenized.hidden_ids.union(self.sampling.stop_ids)
        self.lines = None
        if isinstance(infill := request.call.prompt, Infill):
            self.lines = LineLimits(infill.min_indent, infill.line_seconds)
        self.answer_finder = None
        self.parser = None
        if isinstance(chat := request.call.prompt, Chat):
            self.parser = tokenizer.template.parser(chat, tokenized.last_turn, params.json_schema is not None)
            if stops:
                self.answer_finder = tokenizer.template.format.answer_finder(chat, tokenized.last_turn)

        self.tokens: list[int] = []
        self.prompt_logprobs = PackedList()
        if params.prompt_logprobs is not None:
            self.prompt_logprobs.append(tokenizer.logprob(prompt.ids[0], None))  # Nothing predicts the first token.
        self.denoise_passes = 0
        self.finish_reason: FinishReason | None = None

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    def to_submit(self, submit_id: int, max_chunk: int | None) -> Submit:
        return Submit(
            submit_id,
            self.prompt.ids,
            self.sampling,
            self.task,
            max_chunk,
            salt=self.params.cache_salt or "",
            images=self.prompt.images,
            adapter=self.request.adapter,
            output=list(self.tokens),
            prompt_logprobs_done=max(0, self.prompt_logprobs.count - 1),
            denoise_passes=self.denoise_passes,
        )

    def advance(self, progress: Progress) -> int:
        self.denoise_passes = max(self.denoise_passes, progress.denoise_passes)
        for entry in progress.prompt_logprobs:
            token = self.prompt.ids[self.prompt_logprobs.count]
            self.prompt_logprobs.append(self._logprob(token, entry))

        known = len(self.tokens)
        text = self._detokenize(progress)
        tokens = self.tokens[known:]
        self.finish_reason = self._own_ending() or progress.finish_reason
        logprobs = None
        if self.params.logprobs is not None:
            logprobs = [self._logprob(*pair) for pair in zip(tokens, progress.logprobs, strict=False)]
        events = self.parser.push(text, self.finish_reason) if self.parser else []
        if self.lines and self.finish_reason:  # An editor is told which stop string ended its suggestion.
            events = [Finish(self.finish_reason)]
        if events and self._own_ending() == "stop":
            events[-1] = replace(cast(Finish, events[-1]), stop_string=self.stops.found)
        text = spelled(text, self.tokenizer.template.format.marks)
        self.request.add(CompletionOutput(self.sampling.choice, text, tokens, logprobs, self.finish_reason, events))
        return len(tokens)

    def _own_ending(self) -> FinishReason | None:
        """An ending that lies in the text, where the scheduler cannot see it."""
        if self.lines and self.lines.reached:
            return "length"
        return "stop" if self.stops.found else None

    def _detokenize(self, progress: Progress) -> str:
        """Take in tokens up to one whose text ends the choice, and return the text that can be released."""
        text = ""
        for token in progress.tokens:
            self.tokens.append(token)
            if token not in self.hidden_ids:
                text += self._cut_at_line(self._cut_at_stop(self.detokenizer.push(token)))
            if self._own_ending():
                return text
        if progress.finish_reason:
            text += self._cut_at_line(self._cut_at_stop(self.detokenizer.flush(), last=True) + self.stops.held)
        return text

    def _cut_at_line(self, piece: str) -> str:
        return self.lines.push(piece) if self.lines else piece

    def _cut_at_stop(self, piece: str, last: bool = False) -> str:
        """In a chat, stop strings apply to the answer and not to the thought."""
        text = ""
        for part, is_answer in self.answer_finder.split(piece, last) if self.answer_finder else [(piece, True)]:
            if is_answer and len(self.tokens) >= self.sampling.min_tokens:
                text += self.stops.push(part)
            elif part:
                text += self.stops.release() + part
            if self.stops.found:
                break
        return text

    def _logprob(self, token: int, entry: TokenLogprobs) -> Logprob:
        top = [self.tokenizer.logprob(other, logprob) for other, logprob in entry.top]
        return self.tokenizer.logprob(token, entry.logprob, top)
