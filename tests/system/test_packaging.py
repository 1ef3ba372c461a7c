"""The package as pip installs it, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]
PROGRAM = """
import sys, vsgl
assert vsgl.__file__.startswith(sys.argv[1])
with vsgl.Engine(sys.argv[2], backend="torch") as engine:  # With no __main__ guard.
    output = vsgl.Client(engine.endpoint).generate("hello", vsgl.SamplingParams(max_tokens=3, ignore_eos=True))
    print(len(output.outputs[0].token_ids))
"""


def modules(package):
    return {
        Path(folder, name).relative_to(package)
        for folder, _, names in os.walk(package, followlinks=True)
        for name in names
        if name.endswith((".py", ".pyi", ".typed", ".html", ".css", ".js"))
    }


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_whole_and_runs_elsewhere(tiny, tmp_path, monkeypatch, source):
    monkeypatch.delenv("COVERAGE_PROCESS_CONFIG", raising=False)  # Neither pip nor the copy counts.
    copy, site = tmp_path / "copy", tmp_path / "site"
    shutil.copytree(
        ROOT, copy, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    )
    if source == "wheel":
        subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, copy], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "test", "--no-gpg-sign"]):
            subprocess.run([*git, *command], check=True)
        requirement = f"git+file://{copy}"
    subprocess.run([*PIP, "install", *OFFLINE, "--target", site, requirement], check=True)
    shutil.rmtree(copy)

    assert modules(site / "vsgl") == modules(ROOT / "src/vsgl")
    (tmp_path / "program.py").write_text(PROGRAM)
    command, environment = [sys.executable, "program.py", site, tiny], os.environ | {"PYTHONPATH": str(site)}
    assert subprocess.check_output(command, cwd=tmp_path, env=environment, text=True) == "3\n"
