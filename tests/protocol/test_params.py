import pytest

from vsgl import InvalidRequestError, SamplingParams


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("temperature", float("nan")),
        ("n", 129),
        ("logprobs", 21),
        ("stop", [""]),
        ("stop", ["x"] * 65),
        ("stop", "x" * 1025),
        ("seed", 2**64),
        ("logit_bias", {1: 101}),
        ("json_schema", "[" * 100_000),
        ("max_token", 5),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_value_is_refused_by_name(field, value):
    with pytest.raises(InvalidRequestError, match=field):
        SamplingParams(**{field: value})


def test_none_means_unset():
    assert SamplingParams(**dict.fromkeys(SamplingParams.model_fields)) == SamplingParams()


def test_one_stop_string_needs_no_list():
    assert SamplingParams(stop="end") == SamplingParams(stop=["end"]) == SamplingParams(stop=("end",))
