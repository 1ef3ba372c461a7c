"""Scheduling policies: which waiting request starts next."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Protocol

from vsgl.protocol.errors import ModelLoadError
from vsgl.protocol.messages import PAGE_SIZE
from vsgl.runtime import log
from vsgl.runtime.child import POLICY_ORIGIN_SUFFIX
from vsgl.runtime.config import EngineConfig
from vsgl.scheduler_proc.cache.radix_tree import Key, Node
from vsgl.scheduler_proc.request import Request

MAX_OVERTAKEN = 64  # Once this many later requests have started, a waiting request lets no more pass.


class Policy(Protocol):
    def order(self, waiting: Sequence[Request], running: Sequence[Request]) -> Iterator[Request]:
        """Yield waiting requests to start. The scheduler skips one that does not fit, unless it is overdue.

        Both lists are in order of arrival, and each request's `prefix` is its longest cached one.
        """


class FirstComeFirstServed:
    def order(self, waiting: Sequence[Request], running: Sequence[Request]) -> Iterator[Request]:
        return iter(waiting)


class LongestPrefixMatch:
    """The request with the longest cached prefix goes first, before that prefix can be evicted."""

    def order(self, waiting: Sequence[Request], running: Sequence[Request]) -> Iterator[Request]:
        computing: defaultdict[tuple[Node, Key], list[Request]] = defaultdict(list)  # Who computes each page next.
        for request in running:
            if request.prefilling:
                computing[_next_page(request)].append(request)
        encoding = {image.digest for request in running for image in request.unencoded[:1]}
        for request in sorted(waiting, key=self._priority):
            next_image = {image.digest for image in request.unencoded[:1]}
            if next_image & encoding:
                continue  # Another request is encoding its next image.
            page = _next_page(request)
            if any(_gains_by_waiting(request, other) for other in computing[page]):
                continue  # Another request is computing its next page. If it waits, that will be a cache hit.
            yield request
            if request.pages:  # The scheduler has started it.
                computing[page].append(request)
                encoding |= next_image

    def _priority(self, request: Request) -> tuple[int, int]:
        if request.overtaken >= MAX_OVERTAKEN:  # It goes to the front, so that none starves.
            return 0, request.arrival
        return 1, -request.cached_tokens


class CustomPolicy:
    """A policy from a user's file. Its mistakes must not cost a request."""

    def __init__(self, name: str) -> None:
        path, _, class_name = name.rpartition(":")
        record = Path(path).with_suffix(POLICY_ORIGIN_SUFFIX)
        origin = os.fsdecode(record.read_bytes()) if record.exists() else path
        self.name = f"{origin}:{class_name}"
        self.has_failed = False
        try:
            self._order = getattr(_run_file(Path(path), origin), class_name)().order
        except (Exception, SystemExit) as error:  # The file can raise anything.
            raise ModelLoadError(
                f"cannot load --schedule-policy {self.name}: {type(error).__name__}: {error}"
            ) from None

    def order(self, waiting: Sequence[Request], running: Sequence[Request]) -> Iterator[Request]:
        try:
            known = set(waiting)
            chosen = [request for request in dict.fromkeys(self._order(waiting, running)) if request in known]
        except Exception as error:
            if not self.has_failed:
                log.error("%s raised %r; where it does, requests start in order of arrival", self.name, error)
            self.has_failed = True
            chosen = list(waiting)
        if not chosen and not running:  # The engine would otherwise stay idle for ever.
            chosen = list(waiting[:1])
        return iter(chosen)


POLICIES: dict[str, type[Policy]] = {"fcfs": FirstComeFirstServed, "lpm": LongestPrefixMatch}


def make_policy(config: EngineConfig) -> Policy:
    name = config.schedule_policy
    if name not in POLICIES:
        return CustomPolicy(name)
    if not config.caching:  # With no cache, waiting for a prefix would gain nothing.
        return FirstComeFirstServed()
    return POLICIES[name]()


def _run_file(path: Path, origin: str) -> ModuleType:
    """Run a copy of a file as if it were the original, which `__file__` and errors then name."""
    module = sys.modules["vsgl_policy"] = ModuleType("vsgl_policy")  # A dataclass looks its module up there.
    module.__file__ = origin
    exec(compile(path.read_bytes(), origin, "exec"), vars(module))
    return module


def _gains_by_waiting(request: Request, other: Request) -> bool:
    """Whether a request should wait for another that is computing its next page.

    A layered chunk shares no page until its last step, so it is worth the wait only to a request that has half of it.
    Nor does a request wait for one that has images to encode first.
    """
    if other.unencoded:
        return False
    start = request.prefix.length
    middle = other.paused.start + len(other.paused.tokens) // 2 if other.paused else start
    is_shared = request.tokens[start:middle] == other.tokens[start:middle]
    return is_shared and max(start + PAGE_SIZE, middle) <= request.reusable_tokens


def _next_page(request: Request) -> tuple[Node, Key]:
    """Where in the radix tree the request's first uncached page will go."""
    return request.prefix, request.page_key(request.prefix.length)
