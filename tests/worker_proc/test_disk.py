"""The disk cache's files, and the threads that move them, when the disk is full, shared, slow or hung."""

import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from support.servers import wait_until
from vsgl.kernels.batch import Batch
from vsgl.kernels.cpu.backend import CpuKernels
from vsgl.kernels.interface import AttentionSpec, DeltaHeads, Heads
from vsgl.kernels.precision import Precision
from vsgl.kernels.reference import TorchKernels
from vsgl.launcher.preflight import check_disk_cache
from vsgl.protocol.disk import DiskJob, DiskOrders, Entry
from vsgl.protocol.messages import Row
from vsgl.qwen3.sharding import SingleRank
from vsgl.runtime.config import EngineConfig
from vsgl.worker_proc.disk import folder, transfers
from vsgl.worker_proc.disk.folder import KvFolder
from vsgl.worker_proc.disk.transfers import SavedPool, Transfers

CPU = torch.device("cpu")
DATA = memoryview(bytes(range(250)) * 40)


def names_in(root):
    return {path.name for path in root.glob("*/*/*")}


def taken_by(root):
    return sum(path.stat().st_blocks * 512 for path in root.rglob("*") if path.is_file())


def test_the_files_that_were_used_longest_ago_go_whichever_model_has_them(tmp_path):
    (tmp_path / "mine.txt").write_text("This is not the cache's.")
    first, second = (KvFolder(tmp_path, model, cap=130_000) for model in ("first", "second"))
    for number in range(10):
        first.write(f"{number}", DATA, used_at=100 + number)
    assert folder.mark_used(first.locate() / "0", 200)
    second.write("new", DATA, used_at=300)
    assert names_in(tmp_path) == {"0", "new", *"3456789"}
    second.clear()
    assert names_in(tmp_path) == {"0", *"3456789"}
    KvFolder(tmp_path, "third", cap=30_000).trim()
    assert names_in(tmp_path) == {"0", "9"} and (tmp_path / "mine.txt").exists()
    assert not KvFolder(tmp_path, "third", cap=5000).write("too large", DATA, 400) and len(names_in(tmp_path)) == 2


def test_writers_that_share_a_folder_keep_to_its_cap_even_if_its_usage_is_damaged(tmp_path):
    def write(server):
        files = KvFolder(tmp_path, "model", cap=300_000)
        for number in range(150):
            assert files.write(f"{number}", DATA, used_at=number)
            with files._locked() as (root, usage):
                assert taken_by(tmp_path) <= 300_000
                if number % 7 == server:
                    os.pwrite(usage, bytes(8), 0)
                    (root / "unfinished").write_bytes(DATA)

    with ThreadPoolExecutor(3) as servers:
        list(servers.map(write, range(3)))
    home = KvFolder(tmp_path, "model", cap=1).locate()
    assert "149" in names_in(tmp_path)
    assert all(
        folder.read(home / name, data := memoryview(bytearray(len(DATA)))) and data == DATA
        for name in names_in(tmp_path)
    )


def test_a_damaged_file_is_removed_so_that_it_is_written_again(tmp_path):
    files = KvFolder(tmp_path, "model", cap=10**6)
    files.write("a", DATA, used_at=1)
    (files.locate() / "a").rename(path := files.locate() / "b")
    assert not folder.read(path, memoryview(bytearray(len(DATA)))) and not names_in(tmp_path)


def test_a_full_disk_leaves_no_part_of_a_file_and_is_reported_once(tmp_path, monkeypatch, caplog):
    def fail(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    files = KvFolder(tmp_path, "model", cap=10**6)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", fail)
        assert not files.write("a", DATA, 1) and not files.write("b", DATA, 1)
        patch.setattr(Path, "mkdir", fail)
        check_disk_cache(EngineConfig(kv_cache_dir=tmp_path / "new"))
    assert [path.name for path in tmp_path.glob("*/*") if path.is_file()] == ["usage"]
    assert caplog.text.count("No space left") == 1 and files.write("a", DATA, 1)


class Worker:
    """A pool of pages whose numbers are in their contents, and a disk that can be made to hang."""

    def __init__(self, root, monkeypatch):
        self.pool = torch.arange(20.0)[None, :, None].repeat(2, 1, 100)
        pools = {"kv": SavedPool(lambda page: self.pool[:, page], "fingerprint")}
        self.transfers = Transfers(KvFolder(root, "model", 10**7), pools, SingleRank(), CPU, readers=2)
        self.flowing, self.waiting = threading.Event(), 0
        self.flowing.set()
        self.done, self.writes_ended = {}, 0

        def mark_used(path, used_at, usual=folder.mark_used):
            self.waiting += not self.flowing.is_set()
            self.flowing.wait()
            return usual(path, used_at)

        monkeypatch.setattr(folder, "mark_used", mark_used)

    def step(self, **orders):
        self.transfers.call_off(DiskOrders(**orders))
        self.transfers.start(DiskOrders(**orders))
        report = self.transfers.report(may_wait=True)
        self.done |= report.done
        self.writes_ended += report.writes_ended
        return self

    def run(self, kind, *entries):
        self.step(jobs=[DiskJob(-1, kind, list(entries))])
        wait_until(lambda: -1 in self.step().done)
        return self.done.pop(-1)


@pytest.fixture
def worker(tmp_path, monkeypatch):
    worker = Worker(tmp_path, monkeypatch)
    worker.step(writes=[Entry("kv", b"a", 1, 10), Entry("kv", b"b", 2, 10), Entry("another rank's", b"a", 1, 10)])
    wait_until(lambda: worker.step().writes_ended == 3)
    yield worker
    worker.flowing.set()


def test_entries_are_found_and_read_into_other_pages(worker):
    entries = [Entry("kv", b"b", 7), Entry("kv", b"c", 8), Entry("another rank's", b"c", 9)]
    assert worker.run("find", *entries) == [True, False, True] and worker.pool[0, 7, 0] == 7
    assert worker.run("read", *entries) == [True, False, True]
    assert [page.unique().tolist() for page in worker.pool.unbind(1)[6:10]] == [[6], [2], [8], [9]]


def test_a_read_that_is_called_off_while_the_disk_hangs_never_touches_its_pages(worker, monkeypatch):
    monkeypatch.setattr(transfers, "MAX_STUCK", 2)
    worker.flowing.clear()
    worker.step(jobs=[DiskJob(0, "read", [Entry("kv", b"a", page) for page in (7, 8, 9)])])
    wait_until(lambda: worker.waiting == 2)
    worker.step(cancelled=[0, 99])
    assert worker.run("find", Entry("kv", b"a")) == [False]  # It does not queue up behind them.
    worker.flowing.set()
    wait_until(lambda: not worker.step().transfers.stuck)
    assert worker.pool[0, 7:10, 0].tolist() == [7, 8, 9] and worker.run("find", Entry("kv", b"a")) == [True]


def test_a_page_that_is_reused_while_the_disk_hangs_is_not_written_with_its_next_contents(worker):
    worker.flowing.clear()
    worker.step(writes=[Entry("kv", key, page, 10) for key, page in [(b"c", 3), (b"d", 4), (b"e", 5), (b"a", 1)]])
    wait_until(lambda: worker.waiting)
    worker.step(reused=[("kv", 3), ("kv", 4), ("kv", 12)])
    worker.pool[:, 3:5] = -1
    worker.flowing.set()
    wait_until(lambda: worker.step().writes_ended == 7)
    assert worker.run("find", *(Entry("kv", key) for key in (b"c", b"d", b"e"))) == [False, False, True]


def test_clearing_also_drops_the_writes_that_were_waiting(worker, tmp_path):
    worker.flowing.clear()
    worker.step(writes=[Entry("kv", b"c", 3, 10), Entry("kv", b"d", 4, 10)])
    worker.step(jobs=[DiskJob(0, "clear")])
    worker.flowing.set()
    wait_until(lambda: 0 in worker.step().done)
    assert worker.writes_ended == 5 and not names_in(tmp_path)


def test_a_folder_that_others_can_write_to_is_not_read(worker, tmp_path, caplog):
    next(tmp_path.iterdir()).chmod(0o777)
    assert worker.run("read", Entry("kv", b"a", 7)) == [False] and "only you can open" in caplog.text


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_view_has_all_of_its_page_or_slot_and_nothing_else(backend):
    kernels = CpuKernels(1, Precision()) if backend == "cpu" else TorchKernels(CPU, Precision())
    heads = Heads(2, 2, 16)
    cache, qkv = kernels.kv_cache(AttentionSpec(2, heads, torch.float32), 4), torch.randn(17, heads.qkv_width)

    def attend(start, end, pages):
        return cache.plan(Batch.of([Row(0, "prefill", start, [0] * (end - start), pages, False)]))(1, qkv[start:end])

    expected = attend(0, 17, [1, 0])[16:]
    cache.view(2).copy_(cache.view(1))
    cache.view(1).zero_()
    torch.testing.assert_close(attend(16, 17, [2, 3]), expected)
    states = kernels.state_pool(2, 3, state := DeltaHeads((0,), 16, 16))
    states.view(1).fill_(1)
    assert states.view(1).numel() >= 2 * state.state_floats and not (states.view(0).any() or states.view(2).any())
