"""What the scheduler knows about one request."""

from dataclasses import replace

from vsgl.protocol.messages import Progress, Submit
from vsgl.protocol.outputs import FinishReason
from vsgl.scheduler_proc.radix import Node


class Request:
    def __init__(self, submit: Submit, arrival: int, root: Node) -> None:
        self.id, self.submit, self.arrival = submit.id, submit, arrival
        self.tokens = submit.prompt + submit.output
        self.scored = submit.scored
        self.prefix = root  # Its cached prefix: locked while it runs, and only the latest match while it waits.
        self.pages: list[int] = []  # The prefix's pages, then those that it owns.
        self.computed = 0  # How many tokens have their KV in those pages.
        self.overtaken = 0  # How many later arrivals have started while it waited.

    @property
    def pending(self) -> int:
        """Tokens to run before the next can be chosen: one while it decodes."""
        return len(self.tokens) - self.computed

    @property
    def reusable(self) -> int:
        """How many leading tokens may come from the cache. Logits are not cached, so those that need them must run."""
        if self.submit.sampling.prompt_logprobs is not None and self.scored < len(self.submit.prompt) - 1:
            return self.scored
        return len(self.tokens) - 1

    def chunk(self, budget: int) -> int:
        """How many tokens to run next. Even with no budget it is one, so that every running request has a row."""
        return max(1, min(self.pending, budget, self.submit.chunk or budget))

    @property
    def room(self) -> int:
        """How many more tokens it may be given."""
        return len(self.submit.prompt) + self.submit.sampling.max_tokens - len(self.tokens)

    def advance(self, computed: int, progress: Progress) -> FinishReason | None:
        """Take in a step's result, and say whether it ends the request."""
        self.computed += computed
        self.tokens += progress.tokens
        self.scored += len(progress.prompt_scores)
        if progress.tokens and progress.tokens[-1] in self.submit.sampling.stop_ids:
            return "stop"
        if not self.room and (progress.tokens or not self.pending):
            return "length"
        return None

    def resumed(self) -> Submit:
        """What a worker needs to take it up from here."""
        return replace(self.submit, output=self.tokens[len(self.submit.prompt) :], scored=self.scored)
