from importlib import import_module
from pathlib import Path

from vsgl.checkpoint import families


def test_every_family_is_listed_and_no_two_claim_one_name():
    files = {path.stem for path in Path(families.__file__).parent.glob("*.py")} - {"__init__", "family"}
    assert files == set(families.FILES)
    for family in (import_module(f"{families.__name__}.{file}").FAMILY for file in files):
        assert all(families.find_family(name) is family for name in family.model_types)
        assert all(families.find_architecture(one.name) is one for one in family.gguf)
