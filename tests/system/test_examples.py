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


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(path.stem, marks=[] if path.stem in ("streaming", "policy") else [pytest.mark.slow])
        for path in sorted(ROOT.glob("examples/*.py"))
    ],
)
def test_an_example_runs(tiny_moe, name):
    printed = subprocess.check_output([sys.executable, ROOT / f"examples/{name}.py", "--model", tiny_moe], text=True)
    assert re.search(PRINTS[name], printed, re.DOTALL), printed


def test_every_file_and_heading_that_the_docs_name_is_there():
    names = {path.name for path in ROOT.glob("[a-z]*/**/*.*")}
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        text = page.read_text()
        for path in re.findall(r"`([\w/]+\.(?:py|sh))`", text):
            assert (ROOT / path).exists() if "/" in path else path in names, (page.name, path)
        for target, heading in re.findall(r"\]\(([\w/.]*)(?:#([\w-]+))?\)", text):
            linked = page.parent / target if target else page
            assert linked.exists(), (page.name, target)
            if heading:
                titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
                assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], heading
