"""The cache of compiled kernels when its files are damaged or cannot be written, and what the log says of compiling.

A start is played by a new dispatcher for a tiny kernel, which knows only what is on the disk.
"""

import logging
import os
import resource
import runpy
import time
from contextlib import contextmanager

import numba
import numpy as np
import pytest

from vsgl import EngineError
from vsgl.kernels.cpu import cache
from vsgl.kernels.cpu.backend import CpuKernels
from vsgl.kernels.cpu.jit import kernel, routine
from vsgl.kernels.precision import Precision
from vsgl.worker_proc import compile_log
from vsgl.worker_proc.compile_log import log_compiling

TABLE = np.arange(1_000_000)  # numba compiles in the address of an array this large, and does not copy it.


@routine
def square(x):
    return x * x


def cube(x):
    return square(x) * x


def look_up(index):
    return TABLE[index]


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "user_folder", lambda: tmp_path / "user")
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # A limit on file size could leave a .pyc file cut off.
    caplog.set_level(logging.INFO, "vsgl")


def start(*arguments):
    """Check the kernel's answers, and return how many times it had to be compiled."""
    compiled = kernel(cube)
    with log_compiling():
        for x in arguments or [3]:
            assert compiled(x) == x**3
    return compiled.stats.cache_misses.total()


@contextmanager
def files_limited_to(size):
    """A write past this size fails, as on a full disk. Unlike a folder's permissions, this also binds root."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def zero_some_machine_code(data):
    code = max(data.find(b"\x7fELF"), 0) + 64
    return data[:code] + bytes(64) + data[code + 64 :]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], zero_some_machine_code],
    ids=["empty", "cut off", "zeros inside"],
)
def test_a_damaged_file_is_compiled_again_and_mended(tmp_path, caplog, suffix, damage):
    start()
    [path] = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert "damaged" not in caplog.text
    assert [start(), start()] == [1, 0]
    assert caplog.text.count("damaged") == 1


def test_damage_to_one_signature_never_gives_it_the_code_of_another(tmp_path):
    start(3, 0.5)
    min(tmp_path.rglob("*.nbi")).write_bytes(b"")
    with files_limited_to(1000):  # An index fits, and machine code does not.
        assert start(0.5, 3) == 1
    assert [start(0.5, 3), start(3, 0.5)] == [0, 0]  # The new index leads to the old code, which was unharmed.


@pytest.mark.parametrize("room", [0, 1000])
def test_a_full_disk_is_named_and_the_kernel_runs(tmp_path, caplog, room):
    with files_limited_to(room):
        assert start(3, 0.5) == 2
    [warning] = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert str(tmp_path / "cache") in warning and "File too large" in warning and "NUMBA_CACHE_DIR" in warning
    assert not list(tmp_path.rglob("*.tmp*"))
    assert [start(), start()] == [1, 0]


def test_a_cache_that_cannot_be_written_is_still_read():
    start()
    with files_limited_to(0):
        assert start() == 0


def test_compiled_code_is_kept_in_the_user_folder_if_the_cache_cannot_be_written(tmp_path):
    (tmp_path / "cache").touch()
    assert [start(), start()] == [1, 0]
    assert list((tmp_path / "user").rglob("*cube*.nbc"))


def test_a_damaged_file_that_cannot_be_replaced_gives_way_to_one_in_the_user_folder(tmp_path):
    start()
    [path] = tmp_path.rglob("*.nbi")
    path.unlink()
    path.mkdir()
    assert [start(), start()] == [1, 0]


def test_the_kernel_runs_with_no_usable_folder_at_all(tmp_path, monkeypatch, caplog):
    def refuse():
        raise EngineError("it belongs to someone else")

    monkeypatch.setattr(cache, "user_folder", refuse)
    (tmp_path / "cache").touch()
    assert [start(), start()] == [1, 1]
    assert "damaged" not in caplog.text


def test_code_that_holds_an_address_of_this_process_is_not_kept(tmp_path):
    assert kernel(look_up)(7) == 7
    assert not list(tmp_path.rglob("*.nbc"))


def test_the_first_start_says_that_it_compiles_and_the_second_says_nothing(caplog):
    start(3, 0.5)
    first, last = caplog.messages
    assert first.startswith("compiling") and last.startswith("compiled 2 kernels")
    caplog.clear()
    start(3, 0.5)
    with log_compiling():
        assert numba.njit(cube)(2) == 8  # It is no kernel, so every start would compile it.
    assert not caplog.messages


def test_a_long_compile_reports_its_progress(monkeypatch, caplog):
    monkeypatch.setattr(compile_log, "SECONDS_BETWEEN_LINES", 0)
    start(3, 2j)  # No other test compiles `square` for a complex number.
    progress = [line for line in caplog.messages if "1 done" in line]
    assert len(progress) >= 3  # One is for the start of the kernel, and two are for the function that it calls.
    assert all("cube" in line for line in progress)


def test_a_kernel_is_compiled_again_when_its_own_file_changes(tmp_path):
    for factor in (2, 3):
        (tmp_path / "scaling.py").write_text(f"def scale(x):\n    return {factor} * x\n")
        assert kernel(runpy.run_path(str(tmp_path / "scaling.py"), run_name="__main__")["scale"])(1) == factor


def other_version(root, digit, written_days_ago, read_days_ago=None, names=("gemm._gemm-1.nbi", "gemm._gemm-1.1.nbc")):
    folder = root / f"kernels-{digit * 16}"
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("code")
    age(folder, written_days_ago, read_days_ago)
    return folder


def age(folder, written_days_ago, read_days_ago=None):
    days = (written_days_ago if read_days_ago is None else read_days_ago, written_days_ago)
    for path in [*folder.rglob("*"), folder]:
        os.utime(path, tuple(time.time() - one * 24 * 3600 for one in days))


def test_a_start_removes_the_kernels_that_no_version_has_used_for_a_month(tmp_path):
    root = tmp_path / "cache"
    other_version(root, "0", 31)
    other_version(root, "1", 31, names=["cpu_0a1b/gemm._gemm-9.py311.nbi", "cpu_0a1b/gemm.1.nbc.tmp.0a1b"])  # 0.1.0's
    other_version(tmp_path / "user", "2", 31)
    recent = other_version(root, "3", 29)
    read_lately = other_version(root, "4", 300, read_days_ago=2)
    own = other_version(root, "5", 300).rename(root / cache.FOLDER_NAME)
    CpuKernels(1, Precision())
    assert set(root.iterdir()) == {recent, read_lately, own} and not list((tmp_path / "user").iterdir())
    assert len(list(root.glob("*/*"))) == 6


@pytest.mark.parametrize("has_compiled", [False, True])
def test_a_version_that_runs_or_has_just_started_keeps_its_kernels(tmp_path, monkeypatch, has_compiled):
    folder = tmp_path / "cache" / cache.FOLDER_NAME
    if not has_compiled:  # An earlier process, which has ended, filled the folder.
        with monkeypatch.context() as patch:
            patch.setattr(cache, "hold", lambda _: None)
            start()
        age(folder, 300)
    assert start() == has_compiled and folder.stat().st_mtime > time.time() - 3600
    age(folder, 300)
    monkeypatch.setattr(cache, "FOLDER_NAME", f"kernels-{'0' * 16}")
    cache.prune_other_versions()
    assert len(list(folder.iterdir())) == 2


def test_pruning_removes_nothing_that_is_not_ours(tmp_path, monkeypatch):
    root = tmp_path / "cache"
    other_version(root, "0", 300).rename(root / "kernels-of-another-program")
    (root / f"kernels-{'1' * 16}").symlink_to(other_version(tmp_path / "elsewhere", "1", 300))
    other_version(root, "2", 300, names=["notes.txt"])
    (root / f"kernels-{'3' * 16}").touch()
    before = set(tmp_path.rglob("*"))
    cache.prune_other_versions()
    assert set(tmp_path.rglob("*")) == before

    of_another_user = other_version(root, "4", 300)
    monkeypatch.setattr("os.getuid", lambda: of_another_user.stat().st_uid + 1)
    cache.prune_other_versions()
    assert len(list(of_another_user.iterdir())) == 2
