"""A mock of the Hugging Face hub on loopback, with a file store that counts its bytes and fails on cue."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

from support.mock_http import mock_http

GATED = "Access to model our/gated is restricted. You must have access to it and be authenticated to access it."
TOKEN = "hf_of_the_tests"
# huggingface_hub reads its environment once, so a process of its own asks the mock. Each line that it reads has the
# settings of one start, and each line that it prints has the outcome.
FINDER = """
import json, sys
from vsgl import EngineError
from vsgl.checkpoint import download
from vsgl.launcher.adapters import find_served_model
from vsgl.runtime.config import EngineConfig
download.PAUSE_SECONDS = (0, 0)
for line in sys.stdin:
    try:
        print(json.dumps(str(find_served_model(EngineConfig(**json.loads(line))).checkpoint.folder)), flush=True)
    except EngineError as error:
        print(json.dumps(str(error)), flush=True)
"""


def commit_of(files):
    return hashlib.sha1(repr(files).encode()).hexdigest()


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


class FileStore(BaseHTTPRequestHandler):
    """The host to which the hub redirects a request for weights. Each GET takes the next of the hub's `faults`."""

    def do_GET(self):
        hub = self.server.hub
        hub.store_headers.append(self.headers)
        data, headers = hub.stored[self.path]
        start = int(re.search(r"\d+", self.headers["Range"] or "0")[0])
        fault = hub.faults.pop(0) if hub.faults and self.command == "GET" else {}
        start = 0 if fault.get("ignores_range") else start
        body = fault.get("body", data[start:])
        self.send_response(fault.get("status", 206 if start else 200))
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            sent = body[: fault.get("after")]
            hub.served += len(sent)
            with suppress(ConnectionError):
                self.wfile.write(sent)
            if "until" in fault:
                fault["until"].wait(60)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Hub:
    """As much of the hub as a download needs."""

    def __init__(self):
        self.repositories = {}  # The files of each branch and tag, by repository.
        self.asked = []
        self.sizes, self.gguf = {}, None
        self.answering = threading.Event()
        self.answering.set()
        self.stored = {}
        self.store_headers = []
        self.served = 0  # The bytes of weights that the file store has sent.
        # A fault may have a `status`, a `body`, `ignores_range`, the bytes `after` which the connection drops, and an
        # event `until` which it hangs first.
        self.faults = []

    def answer(self, path, _):
        self.answering.wait()
        name = "/".join(path.removeprefix("/api/models").partition("?")[0].split("/")[1:3])
        if name not in self.repositories:
            return 401, {"error": "Invalid username or password."}, {"X-Error-Code": "RepoNotFound"}
        if self.repositories[name] is None:
            return 403, b"the hub is down"
        revision = unquote(re.search("/(?:revision|resolve)/([^/?]+)", path)[1])
        branches = self.repositories[name]
        files = (branches | {commit_of(files): files for files in branches.values()}).get(revision)
        if files is None:
            return 404, {"error": "Invalid rev id"}, {"X-Error-Code": "RevisionNotFound"}
        commit = commit_of(files)
        if path.startswith("/api/"):
            siblings = [{"rfilename": file, "size": self.sizes.get(file, 1)} for file in files]
            return 200, {"id": name, "sha": commit, "siblings": siblings, "gguf": self.gguf}
        if name == "our/gated":
            return 401, GATED.encode(), {"X-Error-Code": "GatedRepo", "X-Error-Message": GATED}
        self.asked.append(file := unquote(path.split("/", 5)[5]))
        if (data := files[file]) is None:
            return 403, b"the file store is down"
        if not file.endswith((".safetensors", ".gguf")):
            return 200, data, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest()}
        digest = hashlib.sha256(data).hexdigest()
        headers = {"X-Repo-Commit": commit, "X-Linked-Etag": digest, "X-Linked-Size": self.sizes.get(file, len(data))}
        self.stored[f"/{digest}"] = data, headers
        return 302, b"", headers | {"Location": f"{self.store_url}/{digest}"}

    def publish(self, name, files, revision="main"):
        self.repositories.setdefault(name.partition(":")[0], {})[revision] = files

    def find(self, name, files=None, **settings):
        """Publish the files, if there are any, and start. Returns the model's folder, or the refusal."""
        if files:
            self.publish(name, files, settings.get("revision", "main"))
        self.asked.clear()
        print(json.dumps({"model": name, "device": "cpu"} | settings), file=self.finder.stdin, flush=True)
        return json.loads(self.finder.stdout.readline())


@contextmanager
def mock_hub(home):
    """A process that has the hub's `environment` downloads from it, into `cache`."""
    hub = Hub()
    with mock_http(hub.answer) as port, ThreadingHTTPServer(("127.0.0.1", 0), FileStore) as store:
        store.hub = hub
        hub.store_url = f"http://127.0.0.1:{store.server_port}"
        threading.Thread(target=store.serve_forever, args=(0.01,), daemon=True).start()
        hub.cache = home / "hub"
        hub.environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        hub.environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "NO_PROXY": "127.0.0.1", "HF_TOKEN": TOKEN}
        hub.environment |= {"HF_HOME": str(home), "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DOWNLOAD_TIMEOUT": "120"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        try:
            with subprocess.Popen(
                [sys.executable, "-c", FINDER], env=hub.environment, text=True, **pipes
            ) as hub.finder:
                yield hub
        finally:
            store.shutdown()
