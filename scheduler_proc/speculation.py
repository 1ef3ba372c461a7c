"""Speculative decoding: adding to a step's decode rows the drafts that give the most tokens for the step's time.

A verify row has a request's last token and then its drafts, which are guesses at the next ones. The worker chooses a
token at each position exactly as it would in a decode row, and goes on to the next position only if that token equals
the draft. So drafts change how many tokens a step gives, and never which.

The KV of a rejected draft lies beyond `Request.computed`. So it is never shared, and a later row overwrites it. A
recurrent state is stored after each draft, and the request goes on from the state after its last accepted draft.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from operator import mul

from vsgl.protocol.messages import Progress, Row, Step, StepResult
from vsgl.scheduler_proc.cache.cache import Cache
from vsgl.scheduler_proc.proposers import MAX_CHANCE, PromptLookup, Proposal, Proposer, WorkerDrafts
from vsgl.scheduler_proc.request import Request
from vsgl.scheduler_proc.step_cost import StepCost
from vsgl.scheduler_proc.token_budget import TokenBudget

# The draft model runs only for requests that want its drafts, so it first has to catch up on their tokens. It takes
# about this many in a step, so that a long prompt stalls no stream. They go to the oldest request first, since later
# ones may share its prefix. Each of the others gets a few, however many there are.
CATCH_UP_TOKENS = 64
MIN_CATCH_UP_TOKENS = 4


class Speculator:
    def __init__(self, max_drafts: int, cache: Cache, budget: TokenBudget, has_mtp: bool) -> None:
        self.max_drafts = max_drafts
        self.proposer_types: list[Callable[[Sequence[int]], Proposer]] = [PromptLookup]
        if has_mtp or cache.drafter.groups:
            self.proposer_types.append(WorkerDrafts)
        self.cache = cache
        self.budget = budget
        self.cost = StepCost()
        self.proposers: dict[int, list[Proposer]] = {}  # By request id.
        self.chosen: dict[Request, Proposal] = {}  # The drafts for the step that was planned last.
        self.draft_rows: dict[Request, Row] = {}  # The draft model's rows in that step.

    def choose(self, running: list[Request]) -> dict[Request, Proposal]:
        """The drafts that are worth their time, if the next step decodes these requests."""
        requests = len(running)
        # A step with a prefill has no arithmetic to spare, and nor has one of many requests.
        if not (self.max_drafts and running) or any(request.prefilling for request in running):
            return {}
        if self.budget.memory_limit or (requests + MAX_CHANCE) / self.cost.of(requests, 1) <= self._plain(requests):
            return {}
        proposals = {request: self._best_proposal(request, requests) for request in running}
        _, counts = self._best_counts(list(proposals.values()), requests)
        return {
            request: replace(proposal, drafts=proposal.drafts[: counts[index]])
            for index, (request, proposal) in enumerate(proposals.items())
            if counts[index]
        }

    def add_drafts(self, step: Step, running: list[Request]) -> None:
        """Turn some of a step's decode rows into verify rows, and add the draft model's rows for them."""
        for request_id in step.left:
            self.proposers.pop(request_id, None)
        self.chosen = self.choose(running)
        self.draft_rows = {}
        catch_up = CATCH_UP_TOKENS
        for row, request in zip(step.rows, running, strict=False):  # If any has drafts, every request has a row.
            proposal = self.chosen.get(request)
            if not (proposal and self.cache.served.reserve(request, len(proposal.drafts))):
                continue
            if proposal.needs_drafter and self.cache.drafter.groups:  # An MTP head follows the model, and has no rows.
                draft_row = self._draft_row(request, max(MIN_CATCH_UP_TOKENS, catch_up))
                if not self._assign(request, draft_row, len(proposal.drafts)):
                    continue
                self.draft_rows[request] = draft_row
                step.draft_rows.append(draft_row)
                catch_up -= len(draft_row.tokens)
                if not draft_row.sample:
                    continue
            row.kind = "verify"
            row.tokens += proposal.drafts

    def record(self, step: Step, rows: list[Row], result: StepResult) -> None:
        """Learn from a step's result what drafts cost, and how often they are accepted."""
        if self.max_drafts:
            self.cost.record(step, rows, result)
        proposals = {request.id: proposal for request, proposal in self.chosen.items()}
        for row, progress in zip(rows, result.progress, strict=True):
            if row.kind == "verify" and progress.tokens:
                proposal = proposals[row.id]
                accepted = accepted_drafts(progress)
                proposal.proposer.record([index < accepted for index in range(min(accepted + 1, len(proposal.drafts)))])

    def commit(self, request: Request) -> None:
        """Call this once the request has taken in its row's result."""
        if row := self.draft_rows.pop(request, None):
            self.cache.drafter.commit(request, row)

    def _best_proposal(self, request: Request, requests: int) -> Proposal:
        """Lookup costs nothing to propose, so a good match wins over the drafter."""
        if request.id not in self.proposers:
            self.proposers[request.id] = [make(request.tokens) for make in self.proposer_types]
        # The step gives one token more than the drafts, and a quarantined request keeps its rows small.
        limit = 0 if request.submit.max_chunk else min(self.max_drafts, request.max_length - len(request.tokens) - 1)
        limit = min(limit, self.cache.most_drafts)
        proposals = [proposer.propose(max(0, limit)) for proposer in self.proposers[request.id]]
        usable = [one for one in proposals if not one.needs_drafter or self._can_catch_up(request)]
        return max(usable, key=lambda proposal: self._best_counts([proposal], requests)[0])

    def _can_catch_up(self, request: Request) -> bool:
        """Whether the draft model would reach the request's last token with half of the output still to come."""
        steps = (len(request.tokens) - self._draft_start(request)) // CATCH_UP_TOKENS
        return 2 * steps <= request.max_length - len(request.tokens)

    def _best_counts(self, proposals: list[Proposal], requests: int) -> tuple[float, Counter[int]]:
        """The most tokens for their cost that a step can expect, and how many drafts of each proposal give that."""
        # A draft gives one more token if it and all those before it are accepted. The likeliest are added first.
        gains = [(gain, index) for index, one in enumerate(proposals) for gain in accumulate(one.chances, mul)]
        gains = sorted(gains, reverse=True)[: max(0, self.budget.ceiling - requests)]
        counts: Counter[int] = Counter()
        expected = float(requests)
        passes = 0
        best_speed = self._plain(requests)
        best_drafts = 0
        for drafts, (gain, index) in enumerate(gains, 1):
            expected += gain
            counts[index] += 1
            if proposals[index].needs_drafter:  # One pass makes a draft for each request that needs one.
                passes = max(passes, counts[index])
            if (speed := expected / self.cost.of(requests, drafts, passes)) > best_speed:
                best_speed = speed
                best_drafts = drafts
        return best_speed, Counter(index for _, index in gains[:best_drafts])

    def _plain(self, requests: int) -> float:
        """The tokens that a step with no drafts gives, for its cost."""
        return requests / self.cost.of(requests)

    def _draft_start(self, request: Request) -> int:
        """The position from which the draft model can go on."""
        return self.cache.drafter.match(request, request.prefix, len(request.tokens) - 1)

    def _assign(self, request: Request, row: Row, drafts: int) -> bool:
        """Give the draft model's row its memory, if there is enough. It runs each of its drafts but the last."""
        drafter = self.cache.drafter
        run_drafts = drafts - 1 if row.sample else 0
        if has_room := drafter.start(request, row.start) and drafter.reserve(request, run_drafts):
            drafter.assign(request, row, run_drafts)
        return has_room

    def _draft_row(self, request: Request, most: int) -> Row:
        """The next tokens that the draft model lacks. It drafts only once it has reached the request's last one."""
        start = self._draft_start(request)
        end = min(start + most, len(request.tokens))
        tokens = request.tokens[start:end].tolist()
        return Row(request.id, "prefill", start, tokens, pages=[], sample=end == len(request.tokens))


def accepted_drafts(progress: Progress) -> int:
    """A verify row gives one token of its own after the drafts that were accepted."""
    return max(0, len(progress.tokens) - 1)
