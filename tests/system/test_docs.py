import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.checkpoints import SMOLLM, copy_checkpoint, edit_json
from support.servers import Launched
from support.stand_ins import kv_pages
from vsgl import SamplingParams
from vsgl.kernels.batch import Batch
from vsgl.launcher.cli import parse_flags
from vsgl.protocol.messages import Progress, Sampling, StepResult, Submit
from vsgl.runtime.config import EngineConfig
from vsgl.scheduler_proc.scheduler import Scheduler

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
TOUR = ROOT / "docs/internals/tour.md"
DOCS = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [README, *DOCS]
LAUNCH = r"^(?:ExecStart=\S*/)?vsgl-launch (?!--help)([^#\n]*)"
SOURCE_FILE = r"`([\w/]+\.(?:py|sh))`"
SKY, COLOUR, HI = ([{"role": "user", "content": text}] for text in ("Why is the sky blue?", "Name a colour.", "Hi!"))
# What each of the docs' Python snippets should print, as worked out through the Python client.
PRINTS = {
    "README-0": lambda client: text_of(client.chat, SKY, max_tokens=100),
    "python-0": lambda client: (
        text_of(client.generate, "The capital of France is", max_tokens=8) + "\n" + text_of(client.chat, COLOUR)
    ),
    "start-0": lambda client: text_of(client.chat, HI, max_tokens=50) + "\n",
    "protocol-0": lambda client: text_of(client.generate, "Once upon", max_tokens=8),
}


def text_of(method, prompt, **params):
    text = method(prompt, SamplingParams(**params)).outputs[0].text
    assert text.strip()
    return text


def snippets():
    for page in PAGES:
        for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)):
            yield pytest.param(f"{page.stem}-{number}", code, id=f"{page.stem}-{number}")


@pytest.fixture(scope="module")
def greedy_server(tiny, tmp_path_factory):
    """Its model is greedy by default, so that a snippet with no seed has one right answer."""
    folder = copy_checkpoint(tiny, tmp_path_factory.mktemp("greedy"))
    edit_json(folder / "generation_config.json", do_sample=False)
    with Launched(folder) as server:
        server.model = folder
        yield server.ready()


@pytest.mark.parametrize(("name", "code"), list(snippets()))
def test_a_python_snippet_prints_the_models_answer(greedy_server, name, code):
    ours = {"Client()": "Client(port=30000)", "30000": greedy_server.port, SMOLLM: greedy_server.model}
    for written, replacement in ours.items():
        code = code.replace(written, str(replacement))
    printed = subprocess.check_output([sys.executable, "-X", "utf8", "-c", code], timeout=120).decode()
    assert printed == PRINTS[name](greedy_server.client)


def test_every_excerpt_is_in_the_file_that_it_names():
    excerpts = [found for page in PAGES for found in re.findall(r"`(\S+)`:\n\n```py\n(.*?)```", page.read_text(), re.S)]
    assert len(excerpts) == sum(page.read_text().count("```py\n") for page in PAGES) > 10
    for path, excerpt in excerpts:
        source = re.sub(r"(?m)^ +", "", (ROOT / path).read_text())
        runs = re.sub(r"(?m)^ +", "", excerpt).split("...\n")
        assert re.search(".*?".join(map(re.escape, runs)), source, re.S), path


def test_the_tours_worked_step_is_the_one_that_the_scheduler_plans():
    shared = [1, 9690, 198, 2683, 359, 253, 5356, 5646, 11173, 3365, 3511, 308, 34519, 28, 7018, 411]
    shared += [407, 19712, 8182, 2, 198, 1, 4093, 198]
    turn = [2, 198, 1, 520, 9531, 198]
    scheduler = Scheduler(EngineConfig(), kv_pages(9))
    scheduler.receive(Submit(0, [*shared, 4898, 314, 260, 6376, 4461, 47, *turn], Sampling(9, 49152)))
    scheduler.commit(scheduler.plan(), StepResult([Progress(0, [504])], seconds=0.1))
    scheduler.receive(Submit(1, [*shared, 5820, 253, 7302, 30, *turn], Sampling(9, 49152)))
    other, ours = scheduler.plan().rows
    slots = Batch.of([other, ours]).slots
    tour = TOUR.read_text()
    shown = f"{ours.tokens[0]}, {ours.tokens[1]}, … {ours.tokens[-1]} ({len(ours.tokens)} in all)"
    for row, tokens, written in [(other, other.tokens[0], slots[0]), (ours, shown, f"{slots[1]} to {slots[-1]}")]:
        assert f"| {row.kind} | {row.start} | {tokens} | {str(row.pages)[1:-1]} | {written} |" in tour


def test_the_main_path_has_as_many_files_as_the_readme_says():
    table = TOUR.read_text().partition("## The main path")[2].partition("## ")[0]
    files = re.findall(r"^\| `(\S+)`", table, re.M)
    assert f"is {len(files)} files" in README.read_text()


def test_every_launch_command_has_real_flags_and_every_flag_is_listed():
    commands = [found for page in PAGES for found in re.findall(LAUNCH, page.read_text(), re.M)]
    assert len(commands) > 5 and all(parse_flags(command.split()) for command in commands)
    listed = (ROOT / "docs/guide/flags.md").read_text()
    assert [name for name in EngineConfig.model_fields if f"`--{name.replace('_', '-')}`" not in listed] == []


def test_every_file_and_heading_that_the_docs_name_is_there():
    names = {path.name for path in ROOT.glob("[a-z]*/**/*.*")}
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        text = page.read_text()
        for path in re.findall(SOURCE_FILE, text):
            assert (ROOT / path).exists() if "/" in path else path in names, (page.name, path)
        for target, heading in re.findall(r"\]\(([\w/.-]*)(?:#([\w-]+))?\)", text):
            linked = page.parent / target if target else page
            assert linked.exists(), (page.name, target)
            if heading:
                titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
                assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], heading


def test_the_readme_links_to_every_page():
    assert [page for page in DOCS if f"]({page.relative_to(ROOT)})" not in README.read_text()] == []


def test_a_page_of_the_guide_starts_with_a_command_and_names_no_source_file():
    for page in ROOT.glob("docs/guide/*.md"):
        text = page.read_text()
        assert "```" in text.partition("\n## ")[0], page.name
        assert re.findall(SOURCE_FILE, text) == [], page.name
