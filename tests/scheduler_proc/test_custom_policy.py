import pytest

from support.simulation import Simulation
from vsgl import InvalidRequestError, ModelLoadError


def simulation(tmp_path, body):
    (path := tmp_path / "mine.py").write_text(f"class Mine:\n    def order(self, waiting, running):\n        {body}")
    return Simulation(50, schedule_policy=f"{path}:Mine", max_concurrent=1)


@pytest.mark.parametrize(
    ("body", "order"),
    [
        ("return sorted(waiting, key=lambda r: (r.prompt_tokens, r.max_tokens, r.cached_tokens))", [2, 1, 0]),
        ("yield from [None, *running, waiting[-1], waiting[-1]]", [2, 1, 0]),
        ("return []", [0, 1, 2]),
        ("return 1 / 0", [0, 1, 2]),
    ],
)
def test_a_policy_from_a_file_chooses_the_order_and_its_mistakes_lose_nothing(tmp_path, body, order):
    run = simulation(tmp_path, body)
    for length in (9, 5, 2):
        run.submit([1] * length)
    run.finish()
    assert [admission.id for admission in run.admissions] == order


def test_a_policy_that_cannot_be_loaded_is_named(tmp_path):
    with pytest.raises(ModelLoadError, match=r"mine\.py:Mine: SyntaxError"):
        simulation(tmp_path, "return (")
    with pytest.raises(InvalidRequestError, match=r"FILE\.py:Class"):
        Simulation(50, schedule_policy="lifo")
