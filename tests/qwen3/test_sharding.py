import pytest
from hypothesis import given
from hypothesis import strategies as st

from vsgl.qwen3.sharding import partition, partition_heads


@given(total=st.integers(1, 500), parts=st.integers(1, 12))
def test_shares_cover_everything_once_in_whole_panels(total, parts):
    shares = [partition(total, part, parts) for part in range(parts)]
    assert [index for own in shares for index in own] == list(range(total))
    assert all(own.start % 32 == 0 for own in shares if own)
    assert max(map(len, shares)) < total / parts + 32


@pytest.mark.parametrize(("query", "kv"), [(9, 3), (16, 8), (32, 4), (40, 8), (7, 7), (5, 1)])
def test_every_tp_up_to_the_query_heads_works(query, kv):
    for ranks in range(1, query + 1):
        shares = [partition_heads(query, kv, rank, ranks) for rank in range(ranks)]
        assert [head for own, _ in shares for head in own] == list(range(query))
        for own, own_kv in shares:
            # Attention pairs a rank's heads in equal groups. Each must meet the KV head that it has in the model.
            paired = [head for head in own_kv for _ in range(len(own) // len(own_kv))]
            assert paired and paired == [head // (query // kv) for head in own]
