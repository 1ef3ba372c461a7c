"""Real servers, started by the installed command, and ways to look at them."""

import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import anthropic
import openai
import psutil
import zmq

from vsgl import Client, SamplingParams

LAUNCH, VSGL = (str(Path(sys.executable).with_name(name)) for name in ("vsgl-launch", "vsgl"))
KEY = "sesame"
ENDLESS = SamplingParams(ignore_eos=True, temperature=0)  # To the end of the context.


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.01)
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def free_ports(count):
    """In a row, and below those that the system hands out."""
    for first in range(20_000 + os.getpid() % 1000 * 10, 32_000, count):
        try:
            with ExitStack() as held:
                for port in range(first, first + count):
                    held.enter_context(socket.create_server(("127.0.0.1", port)))
            return first
        except OSError:
            continue


@contextmanager
def raw_client(endpoint, **options):
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        for name, value in {"linger": 0, "rcvtimeo": 60_000, **options}.items():
            setattr(dealer, name, value)
        dealer.connect(endpoint)
        yield dealer


def assert_settles(client):
    """The pool balances once it is idle, and an ordinary request still works."""

    def balanced():
        stats = client.get_stats()
        idle = stats.requests_running == stats.current_queue_size == 0
        return idle and stats.pages_free + stats.pages_cached == stats.pages_total

    wait_until(balanced)
    assert len(client.generate([5, 6], SamplingParams(max_tokens=2, ignore_eos=True)).outputs[0].token_ids) == 2


def _refuse_constant(name):
    raise ValueError(f"{name} is not JSON")


class Launched:
    """`vsgl-launch` in a process of its own."""

    def __init__(self, model, *flags, prefix=(), **popen):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        command = [*prefix, *self.program(model), "--port", "0", *map(str, flags)]
        self.process = subprocess.Popen(command, stdout=self._log, stderr=self._log, **popen)
        self.client, self.headers = None, {}

    def program(self, model):
        return [LAUNCH, "--model", str(model)]

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def ready(self):
        wait_until(lambda: "ready at" in self.log or self.process.poll() is not None, 200)
        found = re.search(r"ready at http://[\d.]+:(\d+) and (\S+)", self.log)
        assert found, self.log
        self.port, self.endpoint = int(found[1]), found[2]
        self.client = Client(self.endpoint)
        return self

    def lent(self):
        """The body of a fixture that shares it: a cold cache before the test, and a balanced pool after."""
        self.client.flush_cache()
        yield self
        assert_settles(self.client)
        assert "Traceback" not in self.log

    def children(self):
        """The pids of the tokenizer process, the scheduler and the workers."""
        return [pid for pid, name in self._named_children() if name != "fork-server"]

    def child(self, name):
        """The pid of "tokenizer", "scheduler", "worker-N" or "fork-server", if it is there. It asks only the system."""
        name = "worker-0" if name == "worker" else name
        return next((pid for pid, own in self._named_children() if own == name), None)

    def _named_children(self):
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                command = child.cmdline()
                if "vsgl.runtime.fork_server" in command:
                    name = child.name()
                    yield child.pid, name.removeprefix("vsgl-") if name.startswith("vsgl-worker") else "fork-server"
                elif "vsgl.runtime.bootstrap" in command:
                    role = command[-2].removeprefix("vsgl.").removesuffix("_proc.main")
                    yield child.pid, f"worker-{json.loads(command[-1])['rank']}" if role == "worker" else role

    def send(self, method, path, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        connection.request(method, path, data, self.headers)
        return connection

    def call(self, method, path, body=None):
        connection = self.send(method, path, body)
        response = connection.getresponse()
        result = response.status, json.loads(response.read(), parse_constant=_refuse_constant)
        connection.close()
        return result

    def get(self, path):
        return self.call("GET", path)

    def complete(self, **body):
        return self.call("POST", "/v1/completions", body)

    def chat(self, **body):
        return self.call("POST", "/v1/chat/completions", body)

    def openai(self, key="none"):
        return openai.OpenAI(base_url=f"http://127.0.0.1:{self.port}/v1", api_key=key, max_retries=0)

    def anthropic(self, key="none"):
        return anthropic.Anthropic(base_url=f"http://127.0.0.1:{self.port}", api_key=key, max_retries=0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.client:
            self.client.close()
        self.process.send_signal(signal.SIGTERM)
        try:
            self.process.wait(10)
        finally:
            self.process.kill()
            self.process.wait()
            self._log.close()


def home_with_no_models(home):
    """An environment in which the stores and the models file are those under `home`. The kernels stay compiled."""
    stores = {"HF_HUB_CACHE": home / "hub", "OLLAMA_MODELS": home / "ollama", "XDG_CONFIG_HOME": home / "config"}
    kept = {"XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"}
    return os.environ | {name: str(path) for name, path in {"HOME": home, **stores, **kept}.items()}


class Served(Launched):
    """`vsgl serve` in a process of its own. It takes a list of models."""

    def program(self, models):
        return [VSGL, "serve", *map(str, models)]

    def ready(self):
        pattern = r"INFO ready at http://[\d.]+:(\d+)"
        wait_until(lambda: re.search(pattern, self.log) or self.process.poll() is not None, 200)
        found = re.search(pattern, self.log)
        assert found, self.log
        self.port = int(found[1])
        return self

    def loaded(self):
        """The health of each engine, by its model."""
        return self.get("/health")[1]["models"]
