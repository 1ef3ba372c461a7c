"""The final hidden states of a forward pass: which tokens need one, and finding those in the result.

Most of a prompt's tokens are run only for their K and V, or for the recurrent state. The last layer leaves them out of
all its other work, so the result has no row for them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from vsgl.protocol.messages import Row

Positions = Mapping[int, Sequence[int]]  # By request id, some positions of its row, in rising order.


def token_indices(rows: Sequence[Row], positions: Positions) -> list[int]:
    """Where these positions lie among all the rows' tokens."""
    found = []
    first = 0
    for row in rows:
        found += [first + position - row.start for position in positions.get(row.id, [])]
        first += len(row.tokens)
    return found


@dataclass(frozen=True)
class HiddenStates:
    rows: Sequence[Row]
    outputs: Sequence[int]  # The indices of the tokens that have one.
    values: Tensor  # [outputs, hidden]

    def at(self, positions: Positions) -> Tensor:
        wanted = token_indices(self.rows, positions)
        if len(wanted) == len(self.outputs):
            return self.values
        return self.values[np.searchsorted(self.outputs, wanted).tolist()]
