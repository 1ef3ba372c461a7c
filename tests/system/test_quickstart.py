"""The scripts that install and start vsgl, in a copy of their own, with stand-ins for Python, pip and vsgl."""

import os
import pty
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STAND_INS = {
    "python": '[ "$1" = -c ] || { mkdir -p .venv/bin; cp pip vsgl .venv/bin; }',
    "pip": 'echo "${*: -1}" >> installs; echo Collecting torch; [ ! -p gate ] || read < gate; [ ! -e broken ]',
    "vsgl": 'echo "vsgl $*"; [ -t 0 ] || cat',
}


@pytest.fixture
def clone(tmp_path, monkeypatch):
    (tmp_path / "scripts").mkdir()
    for name in ("pyproject.toml", "scripts/constraints.txt", "scripts/setup.sh", "scripts/quickstart.sh"):
        shutil.copy(ROOT / name, tmp_path / name)
    for name, script in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PYTHON", str(tmp_path / "python"))
    return tmp_path


def script(clone, name, *arguments):
    return subprocess.run([clone / "scripts" / name, *arguments], input="", capture_output=True, text=True)


def test_in_a_terminal_it_shows_the_install_while_that_runs_and_ends_in_a_chat(clone):
    os.mkfifo(clone / "gate")
    screen, device = pty.openpty()
    with subprocess.Popen([clone / "scripts/quickstart.sh"], stdin=device, stdout=device, stderr=device) as process:
        shown = b""
        while b" s] Collecting torch" not in shown:
            shown += os.read(screen, 4096)
        (clone / "gate").write_text("\n")
        while f"vsgl run {SMALL} --temperature 0.2 --max-tokens 500\r\n".encode() not in shown:
            shown += os.read(screen, 4096)
    os.close(screen)
    os.close(device)
    assert process.returncode == 0


def test_elsewhere_it_asks_one_question(clone):
    usual = script(clone, "quickstart.sh").stdout
    assert usual.endswith(f"{SMALL} --temperature 0 --max-tokens 200\nWhy is the sky blue? Answer in two sentences.\n")
    chosen = script(clone, "quickstart.sh", "Is $HOME *?", "--model", "mine").stdout
    assert chosen.endswith("vsgl run mine --temperature 0 --max-tokens 200\nIs $HOME *?\n")


def test_the_test_tools_are_installed_only_for_the_tests_and_only_once(clone):
    for name in ("quickstart.sh", "quickstart.sh", "setup.sh", "quickstart.sh", "setup.sh"):
        assert script(clone, name).returncode == 0
    assert (clone / "installs").read_text().split() == [".", ".[dev]"]


def test_an_install_that_fails_shows_its_log_and_is_tried_again(clone):
    (clone / "broken").touch()
    failed = script(clone, "quickstart.sh")
    assert failed.returncode == 1 and failed.stderr.endswith("Collecting torch\n") and not failed.stdout
    (clone / "broken").unlink()
    assert "vsgl run" in script(clone, "quickstart.sh").stdout
