"""The prefix cache: a radix tree of finished pages of KV, found by the tokens that they hold.

Only whole pages are shared, so each edge is one page and no node is ever split. A running request locks the path that
it reads. Unlocked nodes stay for later requests, and when their pages are needed, the leaves of least
worth are evicted.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from vsgl.protocol.messages import PAGE_SIZE
from vsgl.scheduler_proc.cache.eviction import EvictionQueue

MAX_GHOSTS = 16_384

Key = tuple[int | str, ...]  # All that a page depends on, given the pages before it. Usually that is its tokens.


@dataclass(eq=False, slots=True, repr=False)
class Node:
    parent: "Node | None" = None
    key: Key = ()
    page: int = -1
    length: int = 0  # The number of tokens from the root to the end of this page.
    locks: int = 0  # The number of running requests that read this page.
    evicted: bool = False
    changed_at: int = 0  # When it last gained a child or was evicted, by the tree's clock.
    used_at: int = 0  # When its last reader left, by the same clock.
    identity: int = 0  # A hash of the keys on its path.
    has_returned: bool = False  # Whether it was evicted not long ago, and has had to be computed again.
    fork: int = 0  # For an unlocked leaf, the length at which its own branch starts.
    children: dict[Key, "Node"] = field(default_factory=dict)

    def path(self) -> Iterator["Node"]:
        """This node and those above it, without the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent

    def up_to(self, length: int) -> "Node":
        """The deepest node on this one's path that has at most so many tokens, or else the root."""
        node = self
        while node.parent and node.length > length:
            node = node.parent
        return node


class RadixTree:
    def __init__(self, max_size: int, on_evicted: Callable[[Node], None], saved_work: Callable[[Node], float]) -> None:
        self.max_size = max_size  # Only pages that are locked can take it beyond this.
        self.on_evicted = on_evicted
        self.root = Node()
        self.size = 0  # In pages.
        self.clock = 0  # It ticks whenever the tree changes, or a path is unlocked.
        self.unlocked: OrderedDict[Node, None] = OrderedDict()  # The least recently used comes first.
        self.leaves = EvictionQueue(saved_work)  # Those of them that have no children.
        self.ghosts: OrderedDict[int, None] = OrderedDict()  # The identities of the nodes that were evicted last.
        self.longest = 0  # The most tokens that a path has had.

    def match(self, key_at: Callable[[int], Key], limit: int, earlier: Node) -> Node:
        """The longest cached prefix of up to `limit` tokens. To save time, it goes on from an `earlier` match."""
        node = earlier
        while node.evicted and node.parent:
            node = node.parent
        while node.length + PAGE_SIZE <= limit and (child := node.children.get(key_at(node.length))):
            node = child
        return node

    def lock(self, last: Node) -> None:
        for node in last.path():
            self._lock_one(node)

    def unlock(self, last: Node) -> None:
        self.clock += 1
        for node in last.path():
            node.locks -= 1
            if not node.locks:
                self.unlocked[node] = None
                node.used_at = self.clock
        self._offer(last, fork=last.length)
        self.evict(self.size - self.max_size)

    def extend(self, last: Node, key: Key, page: int) -> Node:
        """Add a page to a locked path, and lock it. If the tree has that key there already, its own page stays."""
        if key not in last.children:
            node = last.children[key] = Node(last, key, page, last.length + PAGE_SIZE)
            node.identity = hash((last.identity, key))
            # What a prefix that has returned goes on with counts as returned too, unless it is one branch of several.
            node.has_returned = node.identity in self.ghosts or (last.has_returned and len(last.children) == 1)
            self.longest = max(self.longest, node.length)
            self.size += 1
            self._touch(last)
        self._lock_one(last.children[key])
        self.evict(self.size - self.max_size)
        return last.children[key]

    def evict(self, count: int) -> None:
        """Remove up to `count` of the pages that no request reads."""
        for _ in range(min(count, len(self.unlocked))):
            node = self.leaves.pop(self.clock)
            del self.unlocked[node]
            assert node.parent is not None and not node.children
            del node.parent.children[node.key]
            node.evicted = True
            self.size -= 1
            self._touch(node)
            self.on_evicted(node)
            self._offer(node.parent, node.fork)
            self.ghosts[node.identity] = None
            if len(self.ghosts) > MAX_GHOSTS:
                self.ghosts.popitem(last=False)

    def _offer(self, node: Node, fork: int) -> None:
        """Queue a node if it is a leaf that may be evicted. A given `fork` above it saves looking for that."""
        if node in self.unlocked and not node.children:
            forks = (one.length for one in node.path() if one.locks or len(one.children) > 1)
            node.fork = fork if fork < node.length else next(forks, 0)
            self.leaves.add(node, node.used_at)

    def _lock_one(self, node: Node) -> None:
        node.locks += 1
        self.unlocked.pop(node, None)
        if not node.children:
            self.leaves.discard(node)

    def _touch(self, node: Node) -> None:
        self.clock += 1
        node.changed_at = self.clock
