"""What each process imports, since it pays for all of that in time and memory at every start."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import vsgl
from support.checkpoints import write_checkpoint
from support.gguf_files import SHAPES, write_gguf

OTHER_PROCESSES = ["vsgl.launcher", "vsgl.client", "fastapi"]


def imported_by(program, *arguments):
    command = [sys.executable, "-P", "-c", f"import sys\n{program}\nprint(*sys.modules)", *arguments]
    return set(subprocess.check_output(command, text=True).split())


@pytest.mark.parametrize(
    ("program", "unused"),
    [
        ("import vsgl.scheduler_proc.main", [*OTHER_PROCESSES, "vsgl.checkpoint", "transformers"]),
        ("from vsgl import Client", ["vsgl.launcher", "vsgl.checkpoint", "numpy"]),
    ],
)
def test_a_process_does_not_import_the_others(program, unused):
    assert not imported_by(program) & set(unused)


def test_the_launcher_reads_a_usual_gguf_file_without_numpy(tmp_path):
    path = write_gguf(write_checkpoint(tmp_path / "model", **SHAPES["qwen3"]), tmp_path / "model.gguf")
    program = "from vsgl.launcher import cli, preflight; preflight.find_checkpoint(cli.parse_flags())"
    assert not imported_by(program, path) & {"numpy", "gguf", "torch", "transformers"}


def test_type_checkers_see_the_names_that_the_package_has():
    stub = ast.parse(Path(vsgl.__file__).with_suffix(".pyi").read_text())
    declared = {name.asname: line.module for line in stub.body for name in line.names}
    assert declared == {name: getattr(vsgl, name).__module__ for name in vsgl.__all__}
    assert set(declared) <= set(dir(vsgl)) and not hasattr(vsgl, "Motor")
