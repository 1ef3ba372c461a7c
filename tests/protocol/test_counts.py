import pytest

from vsgl.protocol.codec import decode, encode
from vsgl.protocol.counts import Counts
from vsgl.protocol.messages import TokenBatch


def test_counts_from_another_process_add_up_and_keep_their_types():
    batch = TokenBatch()
    batch.counts.add(preemptions=1, expert_load=[1, 2], total_latency_ms=2.0)
    totals = Counts()
    for _ in range(2):
        totals.add(**decode(encode(batch), TokenBatch).counts.amounts)
    found = [totals[name] for name in ("preemptions", "expert_load", "total_latency_ms", "draft_tokens")]
    assert repr(found) == "[2, [2, 4], 4.0, 0]"


@pytest.mark.parametrize("name", ["preemption", "pages_free"])
def test_only_a_declared_counter_can_be_added_to(name):
    with pytest.raises(KeyError, match=name):
        Counts().add(**{name: 1})
