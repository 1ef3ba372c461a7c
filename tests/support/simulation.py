"""A scheduler with a pretend worker, whose KV is a hash of all the tokens that a slot's token attends to.

So is its recurrent state, if it has one. Reading a wrong, stale or unwritten slot shows at once, and the
invariants are checked after every step.

The property tests run tens of thousands of steps, and coverage makes each line of Python costly. So the checks work on
whole pages, lists and sets, and not on one token at a time.
"""

import math
from collections import Counter, defaultdict
from copy import deepcopy
from dataclasses import replace
from functools import lru_cache
from itertools import chain, filterfalse
from operator import attrgetter
from random import Random

from vsgl.protocol.counts import Counts
from vsgl.protocol.disk import DiskReport
from vsgl.protocol.messages import (
    PAGE_SIZE,
    PLACEHOLDER,
    Abort,
    CacheSpec,
    Denoising,
    Generation,
    Layering,
    Pooling,
    Progress,
    Sampling,
    StepResult,
    Submit,
    TokenLogprobs,
)
from vsgl.runtime.config import EngineConfig
from vsgl.scheduler_proc.policy import MAX_OVERTAKEN
from vsgl.scheduler_proc.scheduler import Scheduler

VOCABULARY, STOP, MASK = 23, 0, -2
BLANK_PAGE = (None,) * PAGE_SIZE  # A page of KV has a digest for each slot, or None where that is not written.


def text(name, length):
    return [name * 1000 + position for position in range(length)]


def digests(tokens):
    """For each token, a hash of it and of all those before it."""
    tokens, result = tuple(tokens), [1]
    for start in range(0, len(tokens), PAGE_SIZE):
        result += _digests_after(result[-1], tokens[start : start + PAGE_SIZE])
    return result[1:]


@lru_cache(maxsize=4096)
def _digests_after(digest, tokens):
    return [digest := (digest * 1_000_003 + token + 1) % (2**61 - 1) for token in tokens]


def read_kv(memory, pages, start, end):
    slots = chain.from_iterable(map(memory.__getitem__, pages_between(pages, start, end)))
    return list(slots)[start % PAGE_SIZE :][: end - start]


def write_kv(memory, pages, start, values):
    end = start + len(values)
    for first in range(start - start % PAGE_SIZE, end, PAGE_SIZE):
        page, offset = pages[first // PAGE_SIZE], max(0, start - first)
        old, new = memory.get(page, BLANK_PAGE), values[first + offset - start : first + PAGE_SIZE - start]
        memory[page] = (*old[:offset], *new, *old[offset + len(new) :])


def pages_between(pages, start, end):
    return pages[start // PAGE_SIZE : math.ceil(end / PAGE_SIZE)] if start < end else []


def assert_partition(pool, *taken):
    """Each page or slot is either free or in just one of these."""
    assert sorted(chain(pool.returned, *taken)) == list(range(pool.fresh)) and pool.fresh <= pool.total


def seen(submit, tokens):
    """The model's input, in which each placeholder has been replaced by a part of its image."""
    tokens = list(tokens)
    for image in submit.images:
        for position in range(image.start, min(image.end, len(tokens))):
            tokens[position] = int(image.digest) * 10**6 + position - image.start
    return tokens


def choose(_tokens, digest):
    return digest % VOCABULARY


def denoising(prompt, full_attention, block_length, prefix_cache=False):
    origin = len(prompt) if full_attention else 0
    return Denoising(MASK, full_attention, origin, block_length, block_length, 2, prefix_cache)


def denoise(task, canvas):
    """One pass, which fills one mask of the first block that has any. Returns that block."""
    block = task.block_at(canvas.index(MASK))
    digest = digests(canvas[: None if task.full_attention else block.stop])[-1]
    masks = [position for position in block if canvas[position] == MASK]
    canvas[masks[digest % len(masks)]] = digest % VOCABULARY
    return canvas[block.start : block.stop]


def canvas_of(submit):
    """What is known when a request starts or resumes, then masks. A block that was half filled starts again."""
    task, known = submit.task, submit.prompt + submit.output
    known = known[: max(task.block_at(len(known)).start, len(submit.prompt))]
    return known + [MASK] * (task.block_at(len(submit.prompt) + submit.sampling.max_tokens - 1).stop - len(known))


def answer_alone(submit):
    canvas = canvas_of(submit) if isinstance(submit.task, Denoising) else None
    while canvas and MASK in canvas:
        denoise(submit.task, canvas)
    output = []
    while len(output) < submit.sampling.max_tokens and not set(output[-1:]) & set(submit.sampling.stop_ids):
        tokens = submit.prompt + output
        output.append(canvas[len(tokens)] if canvas else choose(tokens, digests(seen(submit, tokens))[-1]))
    return output


class PretendDisk:
    """The workers' side of the disk cache. Work is done at random later steps, with what the memory holds by then."""

    def __init__(self, seed=0, speed=1.0):
        self.files, self.random = {}, Random(seed)  # (group, key) -> its digests, or None if it is damaged
        self.speed = speed  # The chance that a job or a write is done in a step.
        self.written, self.used_at = Counter(), {}
        self.restart()

    def restart(self):
        self.jobs, self.writes, self.ended = {}, {}, 0

    def run(self, orders, memories):
        """`memories` has, by the name of each group, the contents of its pages or slots."""
        if orders:
            self._take(orders)
        for place, entry in list(self.writes.items()):
            if self.random.random() < self.speed:
                if (name := entry[:2]) not in self.files:
                    contents = self.files[name] = memories[entry.group][entry.number]
                    assert isinstance(contents, int) or None not in contents
                    self.written[entry.group] += 1
                self.used_at[name] = entry.used_at
                del self.writes[place]
                self.ended += 1
        for job, outcomes in self.jobs.values():
            while len(outcomes) < len(job.entries) and self.random.random() < self.speed ** (1 / len(job.entries)):
                outcomes.append(self._fetch(job.kind, job.entries[len(outcomes)], memories))
        if not orders:
            assert not (self.jobs or self.writes or self.ended)
            return None
        done = {job.id: outcomes for job, outcomes in self.jobs.values() if len(outcomes) == len(job.entries)}
        self.jobs = {job_id: one for job_id, one in self.jobs.items() if job_id not in done}
        ended, self.ended = self.ended, 0
        shares = {job.id: sum(outcomes) / len(job.entries) for job, outcomes in self.jobs.values()}
        return DiskReport(done, ended, shares=shares)

    def _take(self, orders):
        before = len(self.writes) + len(orders.writes)
        for job_id in orders.cancelled:
            self.jobs.pop(job_id, None)
        for place in orders.reused:
            self.writes.pop(place, None)
        if any(job.kind == "clear" for job in orders.jobs):
            self.files.clear()
            self.writes.clear()
        self.writes |= {(entry.group, entry.number): entry for entry in orders.writes}
        self.ended += before - len(self.writes)
        self.jobs |= {job.id: (job, []) for job in orders.jobs}

    def _fetch(self, kind, entry, memories):
        if (name := entry[:2]) not in self.files:
            return False
        self.used_at[name] = entry.used_at or self.used_at[name]
        if kind == "read" and self.files[name] is None:
            del self.files[name]
            return False
        if kind == "read":
            memories[entry.group][entry.number] = self.files[name]
        return True


class Simulation:
    def __init__(self, pages, attention_doubles_at=math.inf, max_drafts=0, state_slots=0, draft_slots=0, **settings):
        self.layering = settings.pop("layering", Layering())
        self.disk = settings.pop("disk", None)
        self.window, window_pages = settings.pop("window", (0, 0))
        self.window_kv, self.most_window_pages = {}, 0
        if self.disk:
            self.disk.restart()
            settings["kv_cache_dir"] = "unused"
        self.paused = {}  # By request id, the row that the worker expects to go on with.
        self.encoding, self.embeddings = {}, set()  # By request id, an image's next piece; and the digests held.
        self.memory = math.inf  # A step with more tokens than this runs out of it.
        config = EngineConfig(**{"step_target_ms": 0} | settings)
        caches = [CacheSpec("attention", pages), CacheSpec("state", state_slots)]
        caches.append(CacheSpec("window", window_pages, window=self.window))
        if config.uses_draft_model:
            caches += [CacheSpec("attention", pages, "drafter"), CacheSpec("state", draft_slots, "drafter")]
        caches = [spec for spec in caches if spec.size]
        self.scheduler = Scheduler(config, caches, attention_doubles_at, max_drafts, self.layering)
        self.cache = self.scheduler.cache
        self.state_group, self.draft_state_group = (
            self.cache.groups.get(f"{one} state") for one in ("model", "drafter")
        )
        self.state_groups = [group for group in (self.state_group, self.draft_state_group) if group]
        self.states, self.draft_states = {}, {}  # slot -> digest
        self.kv, self.draft_kv = {}, {}  # page -> its digests
        self.memories = {
            "model attention": self.kv,
            "model window": self.window_kv,
            "drafter attention": self.draft_kv,
            "model state": self.states,
            "drafter state": self.draft_states,
        }
        self.tree_pages = set()  # Those that the radix tree had at the last check.
        self.right_drafts, self.random = 1.0, Random(0)  # The share of the draft model's drafts that are right.
        self.draft_seconds = lambda step: 0.0005 * step.draft_passes
        self.drafted, self.accepted = 0, 0
        self.known = {}  # The worker's state: id -> (submit, tokens)
        self.pooled = {}
        self.submits, self.aborted, self.finished = {}, set(), {}
        self.outputs, self.scored = defaultdict(list), defaultdict(list)
        self.admissions, self.preemptions = [], 0
        self.is_late = lambda: False  # Whether a row's grammar has not got its mask yet.
        self.steps, self.flushes, self.counts = 0, 0, Counts()
        self.ahead, self.next_tokens = None, {}
        self.submitted_at, self.first_token_at = {}, {}
        self.overtaken, self.last_was_lookup = Counter(), False

    def submit(
        self, prompt, max_tokens=4, max_chunk=None, prompt_logprobs=None, task=None, salt="", images=(), **sampling
    ):
        submit = Submit(
            len(self.submits),
            prompt,
            Sampling(max_tokens, VOCABULARY, **sampling),
            task or Generation(prompt_logprobs=prompt_logprobs),
            max_chunk,
            salt,
            tuple(images),
        )
        self.submits[submit.id] = submit
        self.submitted_at[submit.id] = self.steps
        self.scheduler.receive(submit)
        return submit.id

    def abort(self, request_id):
        self.scheduler.receive(Abort(request_id))
        if request_id not in self.finished:
            self.aborted.add(request_id)

    def step(self, seconds=0.01):
        scheduler, step = self.scheduler, self.ahead
        if not step:
            step = scheduler.plan()
            if scheduler.requests:
                self._check_fairness(step)
        if step:
            self.ahead = scheduler.plan_ahead(step)
            self._check_pages()
            self._release(step)
            report = self.disk and self.disk.run(step.disk, self.memories)
            result = replace(self._run(step), disk=report)
            draft_seconds = self.draft_seconds(step)
            seconds = draft_seconds + (seconds(step) if callable(seconds) else seconds)
            scheduler.commit(step, replace(result, seconds=seconds, draft_seconds=draft_seconds))
        self.steps += 1
        self._check_pages()
        self._record(scheduler.take_output())
        return step

    def finish(self, most_steps=20_000):
        for _ in range(most_steps):
            if self.scheduler.idle:
                break
            self.step()
        assert self.scheduler.idle
        # Invariants 2 and 4: nothing is left behind.
        assert not self.known and not self.scheduler.waiting and not self.scheduler.running
        assert not self.encoding and self.embeddings == self.scheduler.images.held.keys()
        assert sum(self.scheduler.images.held.values()) <= self.scheduler.images.kept_tokens
        assert not self.scheduler.speculator.proposers and not self.scheduler.speculator.chosen
        assert not self.scheduler.disk.stored and not (self.disk and (self.disk.jobs or self.disk.writes))
        assert self.cache.pages.available == self.cache.pages.pool.total
        assert not any(table.states or table.provisional for table in self.state_groups)
        # Invariant 1: whatever was not aborted has ended, with no gap or repeat.
        assert self.finished.keys() == self.submits.keys() - self.aborted
        for request_id, submit in self.submits.items():
            output, expected = self.outputs[request_id], answer_alone(submit)
            assert output == (expected if request_id in self.finished else expected[: len(output)])
            if request_id in self.finished and isinstance(submit.task, Pooling):
                assert self.pooled[request_id] == b"%d" % digests(submit.prompt)[-1]
            if request_id in self.finished and getattr(submit.task, "prompt_logprobs", None) is not None:
                assert self.scored[request_id] == list(range(len(submit.prompt) - 1))

    def _check_fairness(self, step):
        """Invariant 5: every decoding request and the oldest prefill get further, and nobody is passed for ever."""
        running, with_rows = self.scheduler.running, {row.id for row in step.rows}
        running = [request for request in running if not request.stored_tokens]
        if step.disk and not step.rows:  # A lookup has a step of its own, but never two in a row.
            assert not (running and self.last_was_lookup)
            self.last_was_lookup = bool(running)
            return
        self.last_was_lookup = False
        assert step.rows and all(row.tokens or row.encoding for row in step.rows)
        oldest_prefill = [request.id for request in running if request.prefilling][:1]
        assert with_rows >= {*oldest_prefill, *(request.id for request in running if not request.prefilling)}
        for request in self.scheduler.waiting:
            self.overtaken[request.id] += sum(submit.id > request.id for submit in step.joined)
            # The step in which a request reaches the limit may start a whole batch.
            assert self.overtaken[request.id] < MAX_OVERTAKEN + self.scheduler.max_concurrent

    def _nodes(self):
        nodes = list(self.cache.tree.root.children.values())
        for node in nodes:
            nodes += node.children.values()
        return nodes

    def _release(self, step):
        for name, numbers in step.release.items():
            for number in numbers:
                self.memories.get(name, {}).pop(number, None)

    def _run(self, step):
        for request_id in step.left:
            del self.known[request_id]
            self.paused.pop(request_id, None)
            self.encoding.pop(request_id, None)
        for digest in step.dropped_images:
            self.embeddings.remove(digest)
        for submit in step.joined:
            assert submit.id not in self.known and not any(image.pixels for image in submit.images)
            is_canvas = isinstance(submit.task, Denoising)
            self.known[submit.id] = (submit, canvas_of(submit) if is_canvas else submit.prompt + submit.output)
        rows, chosen, self.next_tokens = step.rows, self.next_tokens, {}
        if step.is_planned_ahead:
            assert all(row.tokens == [PLACEHOLDER] for row in rows)
            rows = [replace(row, tokens=[chosen[row.id]]) for row in rows if row.id in chosen]
        if max(sum(len(row.tokens) for row in part) for part in (rows, step.draft_rows)) > self.memory:
            return StepResult([], out_of_memory=True)
        drafts = {row.id: self._draft(row, next(one for one in rows if one.id == row.id)) for row in step.draft_rows}
        rows = [replace(row, tokens=row.tokens[:1] + drafts[row.id]) if drafts.get(row.id) else row for row in rows]
        users = Counter(chain.from_iterable(map(attrgetter("pages"), rows)))
        results, held = [], set(self.embeddings)
        for row in rows:
            if row.encoding:
                results.append(self._encode(row))
                continue
            (submit, tokens), end = self.known[row.id], row.start + len(row.tokens)
            real = row.tokens[:1] if row.kind == "verify" else row.tokens
            assert real == tokens[row.start : end] and PLACEHOLDER not in row.tokens
            assert all(image.digest in held for image in submit.images if image.start < end and row.start < image.end)
            hashes = digests(seen(submit, tokens[: row.start] + row.tokens))
            self._check_layers(row)
            # Until its last layer, a row's state and KV are only partly written, and so of no use to anyone.
            self._carry_state(self.state_group, dict(self.states) if row.end_layer else self.states, row, hashes)
            # Invariant 3: a page is not written while it is shared, nor shared before it is written.
            for page in pages_between(row.pages, row.start, end):
                assert page not in self.tree_pages and users[page] == 1
            # With full attention, `prefix_cache` accepts stale KV. So only a slot's own prefix has to be right.
            reach = 1 if getattr(submit.task, "full_attention", False) else row.block_length
            kv = hashes if reach == 1 else [hashes[position // reach * reach + reach - 1] for position in range(end)]
            self._attend(self.kv, row.pages, 0, row, kv)
            if self.window:
                self._attend_in_window(row, hashes)
            if row.end_layer:
                results.append(Progress(row.id))
            elif isinstance(submit.task, Denoising):
                results.append(Progress(row.id, block=denoise(submit.task, tokens) if row.sample else None))
            elif isinstance(submit.task, Pooling):
                assert not row.sample and row.kind == ("pool" if end == len(tokens) else "prefill")
                results.append(Progress(row.id, pooled=b"%d" % hashes[-1] if row.kind == "pool" else b""))
            else:
                results.append(self._generate(row, submit, tokens, hashes))
        return StepResult(results)

    @staticmethod
    def _attend(memory, pages, first, row, kv):
        """A row must find the right KV from position `first` on. It then writes its own."""
        assert read_kv(memory, pages, first, row.start) == kv[first : row.start]
        write_kv(memory, pages, row.start, [None] * len(row.tokens) if row.end_layer else kv[row.start :])

    def _attend_in_window(self, row, hashes):
        assert len(row.window_pages) == len(row.pages)
        written = pages_between(row.window_pages, row.start, row.end)
        assert set(written).isdisjoint(self.cache.groups["model window"].cached.values())
        self._attend(self.window_kv, row.window_pages, max(0, row.start - self.window + 1), row, hashes)

    def _encode(self, row):
        """Each piece is run once and in order, and the pixels come with the first."""
        image, first, end = row.encoding.image, row.encoding.first, row.encoding.end
        assert row.id not in self.paused and bool(image.pixels) == (not first) and first < end <= image.pieces
        assert not first or self.encoding.pop(row.id) == (image.digest, first)
        if end == image.pieces:
            self.embeddings.add(image.digest)
        else:
            self.encoding[row.id] = (image.digest, end)
        return Progress(row.id)

    def _check_layers(self, row):
        """A row that has paused comes back as it was, and goes through each layer once."""
        before = self.paused.pop(row.id, None)
        if before or row.first_layer:
            assert row == replace(before, first_layer=before.end_layer, end_layer=row.end_layer)
        if row.end_layer:
            assert row.first_layer < row.end_layer < self.layering.layers - 1
            self.paused[row.id] = deepcopy(row)

    def _draft(self, row, verify):
        """The draft model must find its own right KV before the row, and may put only right KV into shared pages."""
        submit, tokens = self.known[row.id]
        end = row.start + len(row.tokens)
        assert row.tokens == tokens[row.start : end] and row.sample == (verify.kind == "verify")
        guessed = seen(submit, tokens[:end])
        for _ in range(verify.tokens.count(PLACEHOLDER)):
            is_wrong = self.random.random() >= self.right_drafts
            guessed.append((choose(guessed, digests(guessed)[-1]) + is_wrong) % VOCABULARY)
        hashes = digests(guessed[:-1] if row.sample else guessed)
        self._carry_state(self.draft_state_group, self.draft_states, row, hashes)
        assert read_kv(self.draft_kv, verify.pages, 0, row.start) == hashes[: row.start]
        write_kv(self.draft_kv, verify.pages, row.start, hashes[row.start :])
        return guessed[end:]

    @staticmethod
    def _carry_state(table, states, row, hashes):
        """A row must find the state of exactly the tokens before it, and may write only to its request's own slots."""
        if not table:
            assert not row.states
            return
        assert not row.start or states[row.states[row.start]] == hashes[row.start - 1]
        written = {position: slot for position, slot in row.states.items() if position != row.start}
        assert len(hashes) in written and len(set(written.values())) == len(written)
        for position, slot in written.items():
            # The request of a step that was planned ahead may have gone.
            assert position > row.start and (row.id not in table.states or slot in table.states[row.id].slots)
            states[slot] = hashes[position - 1]

    def _generate(self, row, submit, tokens, hashes):
        drafts = row.tokens[len(tokens) - row.start :]
        assert row.kind == ("verify" if drafts else "decode" if row.sample and len(row.tokens) == 1 else "prefill")
        end = row.start + len(row.tokens)
        scored = range(max(row.start, submit.prompt_logprobs_done), min(end, len(submit.prompt) - 1))
        scores = [TokenLogprobs(position, []) for position in scored if submit.task.prompt_logprobs is not None]
        can_be_late = submit.task.grammar or not self.state_groups
        deferred = row.sample and bool(can_be_late) and self.is_late()
        chosen = []
        for draft in [*drafts, None] if row.sample and not deferred else []:
            chosen.append(choose(tokens, hashes[len(tokens) - 1]))
            tokens.append(chosen[-1])
            if chosen[-1] != draft or draft in submit.sampling.stop_ids or self.is_late():
                break
        if chosen and chosen[-1] not in submit.sampling.stop_ids:
            self.next_tokens[row.id] = chosen[-1]
        return Progress(row.id, chosen, prompt_logprobs=scores, deferred=deferred)

    def _record(self, batch):
        self.admissions += batch.admissions
        self.flushes += batch.flushes
        self.counts.add(**batch.counts.amounts)
        self.preemptions += batch.counts["preemptions"]
        self.drafted += batch.counts["draft_tokens"]
        self.accepted += batch.counts["draft_tokens_accepted"]
        for progress in batch.progress:
            assert progress.id not in self.finished and progress.id not in self.aborted
            self.outputs[progress.id] += progress.tokens
            if progress.tokens:
                self.first_token_at.setdefault(progress.id, self.steps)
            self.scored[progress.id] += [score.logprob for score in progress.prompt_logprobs]
            if progress.finish_reason:
                self.finished[progress.id] = progress.finish_reason
                self.pooled[progress.id] = progress.pooled

    def _check_pages(self):
        """Invariant 2: free, owned and cached pages partition the pool, and the locks count the readers."""
        running, tree, nodes = self.scheduler.running, self.cache.tree, self._nodes()
        in_tree = list(map(attrgetter("page"), nodes))
        self.tree_pages = set(in_tree)
        owned = [request.pages[request.prefix.length // PAGE_SIZE :] for request in running]
        assert_partition(self.cache.pages.pool, in_tree, *owned)
        readers = Counter(map(attrgetter("prefix"), running))
        for node in reversed(nodes):  # A node comes after its parent.
            readers[node.parent] = readers.get(node.parent, 0) + readers.setdefault(node, 0)
        assert list(map(attrgetter("locks"), nodes)) == list(map(readers.get, nodes))
        assert tree.unlocked.keys() == set(filterfalse(attrgetter("locks"), nodes))
        assert tree.leaves.tickets.keys() == set(filterfalse(attrgetter("children"), tree.unlocked))
        assert tree.size == len(nodes) and (tree.size <= tree.max_size or not tree.unlocked)
        assert len(running) <= self.scheduler.max_concurrent
        ids = set(map(attrgetter("id"), running))
        if group := self.cache.groups.get("model window"):
            self._check_windows(group, set(nodes), ids)
        for group in self.state_groups:
            self._check_states(group, set(nodes), ids)

    def _check_windows(self, group, nodes, running_ids):
        owned, held, claimed = [], [], 0
        for window in group.windows.values():
            owned += map(window.pages.get, window.pages.keys() - window.nodes.keys())
            held += window.nodes.values()
            claimed += window.claim
            assert len(window.pages) <= window.claim
        assert_partition(group.pool, owned, group.cached.values())
        assert dict(group.locks) == dict(Counter(held))
        placed = [*group.locks, *group.spare, *group.lasting.tickets]
        assert len(placed) == len(group.cached) and set(placed) == group.cached.keys() <= nodes
        assert group.claimed == claimed <= group.pool.total and group.windows.keys() == running_ids
        self.most_window_pages = max(self.most_window_pages, group.pool.total - group.pool.free)

    def _check_states(self, group, nodes, running_ids):
        assert_partition(group.pool, group.snapshots.values(), *map(attrgetter("slots"), group.states.values()))
        assert group.provisional.keys() <= group.snapshots.keys() <= nodes
        assert group.used_at.keys() == group.snapshots.keys() - group.provisional.keys()
        assert len(group.used_at) <= group.max_snapshots + self.scheduler.max_concurrent
        assert group.states.keys() <= running_ids
