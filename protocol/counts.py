"""Amounts of the counters that `EngineStats` declares, which any process can add to and send on.

The scheduler sends what it has counted with each `TokenBatch`, and the tokenizer process adds that to its totals. The
launcher keeps a copy of the totals, in case the tokenizer process dies.
"""

from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from vsgl.protocol.status import DECLARED_STATS, Counter

Amount = int | float | list[int]  # A list is added place by place.

COUNTERS = {stat.name: stat.type for stat in DECLARED_STATS if isinstance(stat.metric, Counter)}
# The steps that chose a token are counted too, but the stats show them only through `avg_tokens_per_step`.
TYPES = COUNTERS | {"steps": int}


@dataclass
class Counts:
    amounts: dict[str, Amount] = field(default_factory=dict)  # A counter that nothing has added to is left out.

    def __getitem__(self, name: str) -> Any:
        """A name that has not been declared is a `KeyError`."""
        return self.amounts.get(name) or TYPES[name]()

    def add(self, **amounts: Amount) -> None:
        for name, amount in amounts.items():
            if isinstance(amount, list):
                self.amounts[name] = [sum(pair) for pair in zip_longest(self[name], amount, fillvalue=0)]
            else:
                self.amounts[name] = self[name] + amount
