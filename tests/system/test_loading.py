"""What callers hear while a launcher is there but its tokenizer process is not."""

import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import pytest

from support.mock_http import mock_http
from support.servers import KEY, VSGL, Launched, wait_until
from vsgl import Client, EngineUnavailableError


def assert_everyone_hears_that_it_is_loading(server, folder):
    source = folder / "in.jsonl"
    source.write_text("{}")

    def command(*arguments):
        arguments = [VSGL, *arguments, "--port", str(server.port), "--api-key", KEY]
        result = subprocess.run(arguments, input="hello", capture_output=True, text=True, timeout=60)
        assert result.returncode == 1
        return result.stdout + result.stderr

    def over_http():
        status, body = server.complete(prompt="hello")
        assert status == server.get("/health")[0] == 503
        return body["error"]["message"]

    def in_python():
        with Client(port=server.port) as client, pytest.raises(EngineUnavailableError) as caught:
            client.generate("hello")
        return str(caught.value)

    server.headers = {"Authorization": f"Bearer {KEY}"}
    with ThreadPoolExecutor(5) as pool:
        heard = [pool.submit(command, *arguments) for arguments in (["status"], ["chat"], ["batch", source])]
        heard += [pool.submit(over_http), pool.submit(in_python)]
    for future in heard:
        assert "loading" in future.result() and "vsgl-launch" not in future.result()


def test_during_the_download(tmp_path, unused_port):
    asked, over = threading.Event(), threading.Event()

    def slow_hub(*_):
        asked.set()
        over.wait()
        return 404, {}

    with mock_http(slow_hub) as hub_port:
        environment = {"HF_ENDPOINT": f"http://127.0.0.1:{hub_port}", "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
        environment |= {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
        with Launched("our/model", "--port", unused_port, env=os.environ | environment) as server:
            server.port = unused_port
            try:
                assert asked.wait(60)
                assert server.get("/health")[1]["state"] == server.get("/watch")[1]["health"]["state"] == "loading"
                assert_everyone_hears_that_it_is_loading(server, tmp_path)
            finally:
                over.set()


@pytest.mark.slow
def test_while_the_tokenizer_process_starts_again(tiny, tmp_path):
    # The flag overrides the blank key, in the launcher's children too.
    with Launched(tiny, "--backend", "torch", "--api-key", KEY, env=os.environ | {"VSGL_API_KEY": " "}) as server:
        server.ready()
        old = server.child("tokenizer")
        os.kill(old, signal.SIGKILL)
        # The new process is stopped long before it can bind its socket. So is any that the watchdog puts in its place.
        wait_until(lambda: server.child("tokenizer") not in (None, old))
        with ThreadPoolExecutor() as pool:
            checked = pool.submit(assert_everyone_hears_that_it_is_loading, server, tmp_path)
            while wait([checked], 0.02).not_done:
                if pid := server.child("tokenizer"):
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGSTOP)
        checked.result()
