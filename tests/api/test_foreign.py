import pytest

from vsgl import InvalidRequestError
from vsgl.api.fields.foreign import block_text


def test_a_block_that_is_nested_too_deeply_is_refused():
    deep = []
    for _ in range(100_000):
        deep = [deep]
    with pytest.raises(InvalidRequestError, match="nested too deeply"):
        block_text({"type": "new", "content": deep})
