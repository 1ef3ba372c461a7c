"""Downloads that break off, and `vsgl pull`, against a mock hub that counts the bytes that it serves."""

import hashlib
import json
import logging
import os
import pty
import signal
import subprocess
import termios
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest.mock import Mock

import pytest
from huggingface_hub import scan_cache_dir

from support.checkpoints import write_embedder
from support.hub import files_in, mock_hub
from support.servers import VSGL, wait_until
from vsgl.checkpoint import download, download_progress
from vsgl.launcher import preflight
from vsgl.runtime.config import EngineConfig

WEIGHTS = "model.safetensors"
PART = 100_000


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with mock_hub(tmp_path_factory.mktemp("hub")) as hub:
        yield hub


class Model:
    """A repository that the cache has never seen."""

    def __init__(self, hub, name, files):
        self.name = name
        self.files = files
        self.size = len(files[WEIGHTS])
        self.blobs = hub.cache / f"models--{name.replace('/', '--')}" / "blobs"
        self.partial = self.blobs / f"{hashlib.sha256(files[WEIGHTS]).hexdigest()}.incomplete"
        hub.publish(name, files)
        hub.served = 0

    def held(self):
        return self.partial.stat().st_size if self.partial.exists() else 0


@pytest.fixture
def model(hub, tiny, tmp_path):
    yield Model(hub, f"our/{tmp_path.name.strip('_')}", files_in(tiny))
    assert not hub.faults and not any("Authorization" in headers for headers in hub.store_headers if headers["Range"])


@pytest.fixture
def hang(hub):
    """The first download hangs after `PART` bytes, until this is set."""
    event = threading.Event()
    hub.faults = [{"after": PART, "until": event}]
    yield event
    event.set()


def pull(hub, *arguments, environment=(), **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.Popen([VSGL, "pull", *arguments], env=hub.environment | dict(environment), text=True, **streams)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_pull_that_is_stopped_goes_on_and_no_byte_is_sent_twice(hub, model, hang, how):
    with pull(hub, model.name) as first:
        wait_until(lambda: model.held() == PART, 60)
        first.send_signal(how)
        said = first.communicate()[1]
    assert f"looking for {model.name}" in said.splitlines()[0] and "Traceback" not in said
    assert ("the same command continues" in said) == (how == signal.SIGINT)
    if how == signal.SIGINT:
        with pull(hub, f"hf.co/{model.name}", "--quantization", "int8") as second:
            printed, said = second.communicate()
        assert second.returncode == 0 and printed.endswith(f"  vsgl run {model.name} --quantization int8\n")
        assert "0.1 MB are here already" in said and "100% of" in said and "\r" not in said
    assert files_in(hub.find(model.name)) == model.files and hub.served == model.size
    (repository,) = [one for one in scan_cache_dir(hub.cache).repos if one.repo_id == model.name]
    assert {file.file_name for file in repository.refs["main"].files} == set(model.files) and not model.held()


def test_a_second_pull_waits_for_the_first_and_a_terminal_gets_a_bar(hub, model, hang):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    with pull(hub, model.name, stderr=terminal) as first:
        os.close(terminal)
        wait_until(lambda: model.held() == PART, 60)
        with pull(hub, model.name) as second:
            assert any("waiting for another process" in line for line in second.stderr)
            hang.set()
            shown = b""
            with suppress(OSError):  # Linux raises this once the terminal's last user has closed it.
                while piece := os.read(screen, 2**16):
                    shown += piece
            assert first.wait() == second.wait() == 0
    os.close(screen)
    assert b"weights:   0%|" in shown and b"weights: 100%|" in shown and hub.served == model.size


def test_a_pull_of_an_embedder_onto_a_disk_with_no_links_keeps_one_copy(hub, tmp_path):
    model = Model(hub, "our/unlinked", files_in(write_embedder(tmp_path)))
    with pull(hub, model.name, environment={"HF_HUB_DISABLE_SYMLINKS": "1"}) as pulling:
        assert pulling.communicate()[0].endswith("  vsgl serve our/unlinked\n")
    assert files_in(hub.find(model.name)) == model.files and not os.listdir(model.blobs)


def test_a_pull_is_refused_by_all_of_the_memory_and_before_the_weights(hub, model):
    config = json.loads(model.files["config.json"]) | {"vocab_size": 10**12}
    hub.publish(model.name, model.files | {"config.json": json.dumps(config).encode()})
    with pull(hub, model.name, "--device", "cpu") as pulling:
        assert "but all its memory is" in pulling.communicate()[1]
    assert pulling.returncode == 1 and hub.served == 0


def test_memory_that_is_busy_now_does_not_refuse_a_download_for_later(monkeypatch):
    monkeypatch.setattr(preflight, "free_memory", lambda: 1)
    monkeypatch.setattr(preflight, "fetch", lambda _, check, *others, **more: check(preflight.GgufSize(10**6, 10**6)))
    preflight.download(EngineConfig(device="cpu"), for_later=True)
    with pytest.raises(preflight.ModelLoadError, match="GB is free"):
        preflight.download(EngineConfig(device="cpu"))


@pytest.mark.parametrize(("driver", "sizes"), [(os.devnull, [8, 16]), ("/no/such/driver", [])])
def test_gpus_are_looked_for_only_where_there_is_a_driver(monkeypatch, driver, sizes):
    monkeypatch.setattr(preflight, "GPU_DRIVERS", [driver])
    monkeypatch.setattr(preflight, "LIST_GPUS", "print(8); print('a warning'); print(16)")
    assert preflight.gpu_sizes() == sizes


def test_a_connection_may_drop_any_number_of_times_while_something_comes(hub, model):
    busy = [{"status": status, "body": b""} for status in (503, 429)]
    hub.faults = [*busy, *[{"after": 1000}] * 5, {"body": model.files[WEIGHTS][5000:6000]}]
    assert files_in(hub.find(model.name)) == model.files and hub.served == model.size


def test_a_download_that_brings_nothing_more_fails_and_the_next_start_continues_it(hub, model):
    hub.faults = [{"after": PART}, {"after": 0}, {"after": 0}]
    assert "the same command continues it" in hub.find(model.name) and model.held() == PART
    hub.faults = [{"status": 403, "body": b""}]
    assert "403" in hub.find(model.name) and model.held() == PART
    assert files_in(hub.find(model.name)) == model.files and hub.served == model.size


def test_a_pull_that_fails_says_so_though_an_older_copy_is_there(hub, model):
    old = hub.find(model.name)
    hub.repositories[model.name] = None
    with pull(hub, model.name) as pulling:
        assert "did not supply it" in pulling.communicate()[1]
    assert pulling.returncode == 1 and hub.find(model.name) == old


def test_a_download_that_lacks_the_token_after_a_redirect_is_left_to_the_library(hub, model):
    hub.faults = [{"status": 401, "body": b""}]
    assert files_in(hub.find(model.name)) == model.files


def test_a_server_that_ignores_ranges_starts_the_file_again(hub, model):
    hub.faults = [{"after": PART}, {"ignores_range": True}]
    assert files_in(hub.find(model.name)) == model.files and hub.served == PART + model.size


@pytest.mark.parametrize("extra", [0, 10**6])
def test_a_file_with_the_wrong_hash_never_enters_the_cache(hub, model, extra):
    hub.faults = [{"body": bytes(model.size + extra)}]
    assert "the wrong sha256" in hub.find(model.name)
    assert not model.held() and not model.partial.with_suffix("").exists()


def test_a_damaged_part_from_an_earlier_download_is_replaced(hub, model):
    model.blobs.mkdir(parents=True)
    model.partial.write_bytes(bytes(PART))
    assert files_in(hub.find(model.name)) == model.files


def test_a_new_commit_with_the_same_weights_does_not_download_them_again(hub, model):
    old = hub.find(model.name)
    assert hub.find(model.name, model.files | {"README.md": b"new"}) != old and hub.served == model.size


def test_a_branch_that_moves_during_the_download_leaves_a_whole_model_in_the_cache(hub, model, hang):
    with ThreadPoolExecutor() as pool:
        found = pool.submit(hub.find, model.name)
        wait_until(lambda: model.held() == PART)
        hub.repositories[model.name] = {"old": model.files, "main": model.files | {"README.md": b"new"}}
        hang.set()
    del hub.repositories[model.name]
    assert hub.find(model.name) == found.result() and files_in(found.result()) == model.files


def test_a_file_that_is_too_large_for_plain_http_or_slow_to_be_found_is_left_to_the_library(monkeypatch):
    class Found:
        etag = "a" * 64
        size = 60 * 10**9

    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", lambda _: Found)
    assert download._find("our/huge", "main", WEIGHTS) is None
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", Mock(side_effect=TimeoutError))
    assert download._find("our/slow", "main", WEIGHTS) is None


def test_a_disk_with_no_room_is_named_before_anything_comes(tmp_path):
    with pytest.raises(download.DownloadError, match=r"needs 1,000,000,000\.0 GB more on the disk.*HF_HUB_CACHE"):
        download._download_all("our/huge", [download.Blob("", 10**18, tmp_path / "blobs/a")])


def test_without_a_terminal_a_line_says_how_far_it_is_and_how_long_is_left(monkeypatch, caplog):
    times = iter([0, 1, 5, 6, 7, 20])
    monkeypatch.setattr(download_progress, "time", type("Clock", (), {"monotonic": lambda: next(times)}))
    with caplog.at_level(logging.INFO, "vsgl"), download_progress.Progress("a/b", 100 * 10**6, 0) as progress:
        for megabytes in (2, 10, 12, 0, 30):
            progress.show(megabytes * 10**6)
    assert caplog.messages[1:] == [
        "10% of 100.0 MB, at 2.0 MB/s; 45 s left",
        "30% of 100.0 MB, at 2.0 MB/s; 35 s left",
    ]
