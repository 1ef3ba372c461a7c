import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PRINTS = {
    "streaming": r"two sentences\.\n\s*\S",
    "policy": r"10, 20, 30",
    "basic": r"France is.*\d+ tokens; finish reason",
    "batch": r"Egypt is.*[2-6]\.\d tokens a step",
    "chat": r"\[0 of.*\[[1-9]\d+ of",
    "parallel": r"worker 1 has pid.*expert ran: \[\d",
    "tools": r"get_temperature\('(Oslo|Lima)'\)\n",
}


# The retrieval example needs three models, and `test_retrieval.py` runs it.
NAMES = sorted({path.stem for path in ROOT.glob("examples/*.py")} - {"retrieval"})
IN_FIRST_TIER = ("basic", "tools")


@pytest.mark.parametrize(
    "name", [name if name in IN_FIRST_TIER else pytest.param(name, marks=pytest.mark.slow) for name in NAMES]
)
def test_an_example_runs(tiny_moe, name):
    printed = subprocess.check_output([sys.executable, ROOT / f"examples/{name}.py", "--model", tiny_moe], text=True)
    assert re.search(PRINTS[name], printed, re.DOTALL), printed
