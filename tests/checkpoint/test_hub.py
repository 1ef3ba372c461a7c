"""Finding a model, with a mock of the Hugging Face hub on loopback."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path
from urllib.parse import unquote

import pytest

from support.checkpoints import SMOLLM, write_checkpoint, write_embedder
from support.gguf_files import write_gguf
from support.mock_http import mock_http
from vsgl import ModelLoadError
from vsgl.checkpoint.hub import fetch
from vsgl.runtime.config import EngineConfig

GATED = "Access to model our/gated is restricted. You must have access to it and be authenticated to access it."
# huggingface_hub reads its environment once, so a process of its own asks the mock. Each line that it reads has the
# settings of one start, and each line that it prints has the outcome.
FINDER = """
import json, sys
from vsgl import EngineError
from vsgl.launcher.preflight import find_checkpoint
from vsgl.runtime.config import EngineConfig
for line in sys.stdin:
    try:
        print(json.dumps(str(find_checkpoint(EngineConfig(**json.loads(line))).folder)), flush=True)
    except EngineError as error:
        print(json.dumps(str(error)), flush=True)
"""


def commit_of(files):
    return hashlib.sha1(repr(files).encode()).hexdigest()


class Hub:
    """As much of the hub as a download needs."""

    def __init__(self):
        self.repositories = {}  # The files of each branch and tag, by repository.
        self.asked = []
        self.sizes, self.gguf = {}, None
        self.answering = threading.Event()
        self.answering.set()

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
        if files[file] is None:
            return 403, b"the file store is down"
        return 200, files[file], {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[file]).hexdigest()}

    def find(self, name, files=None, **settings):
        """Publish the files, if there are any, and start. Returns the model's folder, or the refusal."""
        if files:
            self.repositories.setdefault(name.partition(":")[0], {})[settings.get("revision", "main")] = files
        self.asked.clear()
        print(json.dumps({"model": name, "device": "cpu"} | settings), file=self.finder.stdin, flush=True)
        return json.loads(self.finder.stdout.readline())


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    hub = Hub()
    with mock_http(hub.answer) as port:
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "NO_PROXY": "127.0.0.1"}
        environment |= {"HF_HOME": str(tmp_path_factory.mktemp("hub")), "HF_HUB_DISABLE_TELEMETRY": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", FINDER], env=environment, text=True, **pipes) as hub.finder:
            yield hub


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def with_config(files, **changes):
    return files | {"config.json": json.dumps(json.loads(files["config.json"]) | changes).encode()}


@pytest.mark.parametrize("save", [None, {"max_shard_size": "300KB"}], ids=["whole", "shards"])
def test_a_download_has_every_file_but_the_weights_in_other_formats(hub, tmp_path, save):
    wanted = files_in(write_checkpoint(tmp_path, save=save))
    unwanted = dict.fromkeys(["pytorch_model.bin", "consolidated.safetensors"], b"not wanted")
    folder = hub.find(f"our/{tmp_path.name}", wanted | unwanted)
    assert files_in(folder) == wanted
    assert hub.find(f"our/{tmp_path.name}") == folder and not hub.asked


@pytest.mark.parametrize(
    ("changes", "settings", "reason"),
    [
        ({"model_type": "gemma3"}, {}, "model_type 'gemma3' is not supported"),
        ({"quantization_config": {"quant_method": "hqq"}}, {}, "quant_method 'hqq' is not supported"),
        ({}, {"tp": 9}, "the model has 8 query heads"),
        ({"vocab_size": 10**12}, {"device": "auto"}, "need 384,000.0 GB on this host, but its "),
    ],
)
def test_a_model_that_cannot_run_is_refused_before_its_weights_are_asked_for(hub, tiny, changes, settings, reason):
    assert reason in hub.find("our/refused", with_config(files_in(tiny), **changes), **settings)
    assert "config.json" in hub.asked and "model.safetensors" not in hub.asked


@pytest.mark.parametrize(
    ("name", "described", "reason"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "ModelOpt's NVFP4 is not supported"),
        ("quantize_config.json", {"bits": 4}, "config.json has no quantization_config"),
    ],
)
def test_a_format_that_only_another_file_names_is_refused_before_the_weights(hub, tiny, name, described, reason):
    assert reason in hub.find("our/described", files_in(tiny) | {name: json.dumps(described).encode()})
    assert "model.safetensors" not in hub.asked


def test_modelopts_file_passes_if_the_weights_are_floats(hub, tiny):
    files = files_in(tiny) | {"hf_quant_config.json": b'{"quantization": {"quant_algo": null}}'}
    assert files_in(hub.find("our/floats", files)) == files


def test_a_gguf_type_that_is_widened_is_judged_by_what_it_will_take(hub, monkeypatch):
    monkeypatch.setattr(hub, "sizes", {"a-Q2_K.gguf": 3 * 10**14})
    monkeypatch.setattr(hub, "gguf", {"architecture": "qwen3", "total": 8 * 10**14})
    assert "needs 850,000.0 GB" in hub.find("our/widened:Q2_K", {"a-Q2_K.gguf": b""}) and not hub.asked


def test_an_embedders_modules_are_downloaded_and_checked_before_its_weights(hub, tmp_path):
    files = files_in(write_embedder(tmp_path))
    assert files_in(hub.find("our/embedder", files)) == files
    assert "with mean pooling" in hub.find("our/mean", files | {"1_Pooling/config.json": b'{"pooling_mode": "mean"}'})
    assert "model.safetensors" not in hub.asked


@pytest.mark.parametrize("missing", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_repository_that_lacks_a_file_is_refused_by_its_listing(hub, tiny, missing):
    files = files_in(tiny)
    del files[missing]
    assert f"that repository has no {missing}" in hub.find("our/lacking", files)
    assert set(hub.asked) <= {"config.json"}


def test_a_cached_model_starts_when_the_hub_accepts_and_never_answers(hub, tiny):
    folder = hub.find("our/stalled", files_in(tiny))
    hub.answering.clear()
    started = time.monotonic()
    try:
        assert hub.find("our/stalled") == folder and time.monotonic() - started < 10
    finally:
        hub.answering.set()


def test_a_new_commit_replaces_the_cached_one_only_once_it_is_whole(hub, tiny):
    broken = with_config(files_in(tiny), note="new") | {"model.safetensors": None}
    assert "the Hugging Face hub did not supply it" in hub.find("our/updated", broken)
    old = hub.find("our/updated", files_in(tiny))
    assert hub.find("our/updated", broken) == hub.find("our/updated") == old
    new = hub.find("our/updated", whole := with_config(files_in(tiny), note="new"))
    assert files_in(new) == whole
    del hub.repositories["our/updated"]
    assert hub.find("our/updated") == new


def test_a_gated_or_private_model_says_how_to_log_in(hub, tiny):
    gated = hub.find("our/gated", files_in(tiny))
    assert GATED in gated and "/our/gated, then log in with `hf auth login`, or set HF_TOKEN" in gated
    assert "If it is private, log in with `hf auth login`" in hub.find("our/private")


@pytest.fixture(scope="module")
def gguf_repository(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    write_gguf(tiny, folder / "tiny-F16.gguf", {"": "F16"}, split_max_tensors=15)
    whole = write_gguf(tiny, tmp_path_factory.mktemp("whole") / "tiny.gguf", {"": "F16"}).read_bytes()
    names = ["tiny-UD-Q4_K_M.gguf", "tiny-Q4_K_M.gguf", "tiny-BF16.gguf", "tiny.q8_0.gguf", "mmproj-F16.gguf"]
    shards = {f"F16/{name}": data for name, data in files_in(folder).items()}
    return dict.fromkeys(names, whole) | shards | {"config.json": b"{}"}


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ("", ["tiny-Q4_K_M.gguf"]),
        (":Q8_0", ["tiny.q8_0.gguf"]),
        (":tiny-UD-Q4_K_M.gguf", ["tiny-UD-Q4_K_M.gguf"]),
        (":f16", ["F16/tiny-F16-00001-of-00002.gguf", "F16/tiny-F16-00002-of-00002.gguf"]),
    ],
)
def test_only_one_type_of_a_gguf_repository_is_downloaded_and_then_needs_no_hub(hub, gguf_repository, wanted, expected):
    path = hub.find(f"our/gguf{wanted}", gguf_repository)
    assert path.endswith(expected[0]) and sorted(set(hub.asked)) == expected
    assert hub.find(f"our/gguf{wanted}") == path and not hub.asked
    del hub.repositories["our/gguf"]
    assert hub.find(f"our/gguf{wanted}") == path


def test_a_gguf_model_that_is_not_there_or_cannot_run_is_refused_by_its_listing(hub, tiny, monkeypatch):
    files = dict.fromkeys(["a-Q8_0.gguf", "a-Q6_K-00001-of-00002.gguf", "mmproj-Q4_K_M.gguf"], b"")
    listing = hub.find("our/few", files)
    assert "no GGUF file of the type Q4_K_M" in listing
    assert listing.endswith("It has a-Q6_K-00001-of-00002.gguf, a-Q8_0.gguf")
    assert "that repository has no a-Q6_K-00002-of-00002.gguf" in hub.find("our/few:Q6_K")
    assert "has no GGUF file, so it has no Q8_0" in hub.find("our/plain:Q8_0", files_in(tiny))
    monkeypatch.setattr(hub, "sizes", {"a-Q8_0.gguf": 10**15})
    monkeypatch.setattr(hub, "gguf", {"architecture": "qwen3"})
    assert "our/few:Q8_0 needs 1,000,000.0 GB on this host" in hub.find("our/few:Q8_0") and not hub.asked
    monkeypatch.setattr(hub, "gguf", {"architecture": "clip"})
    assert "our/few:Q8_0 needs 1,000,000.0 GB on this host" in hub.find("our/few:Q8_0") and not hub.asked
    monkeypatch.setattr(hub, "gguf", {"architecture": "gemma3"})
    assert "the architecture 'gemma3' is not supported" in hub.find("our/few:Q8_0") and not hub.asked


def test_a_cached_gguf_file_does_not_stand_in_for_safetensors(hub, tiny, gguf_repository):
    files = files_in(tiny) | {"model.safetensors": None, "tiny-Q4_K_M.gguf": gguf_repository["tiny-Q4_K_M.gguf"]}
    assert hub.find("our/both:Q4_K_M", files).endswith("tiny-Q4_K_M.gguf")
    assert hub.find("our/both").startswith("cannot load our/both")


@pytest.fixture(params=["safetensors", "gguf"])
def versions(request, tiny, gguf_repository):
    """Gives the files of a model, at a commit that differs with `note`."""
    files = {"tiny-Q4_K_M.gguf": gguf_repository["tiny-Q4_K_M.gguf"]} if request.param == "gguf" else files_in(tiny)
    return lambda note: files | {"README.md": note.encode()}


def test_each_revision_gives_its_own_commit_with_the_hub_and_without_it(hub, versions, tmp_path):
    name = f"our/{tmp_path.name}"
    branches = {branch: versions(branch) for branch in ("main", "v1.0", "refs/pr/1", "pinned")}
    hub.repositories[name] = branches
    commits = {branch: commit_of(files) for branch, files in branches.items()}
    pinned = commits.pop("pinned")
    commits[pinned] = pinned
    found = {revision: hub.find(name, revision=revision) for revision in commits}
    assert all(f"/snapshots/{commits[revision]}" in path for revision, path in found.items())
    for revision, path in found.items():
        assert hub.find(name, revision=revision) == path and not hub.asked
    del hub.repositories[name]
    assert {revision: hub.find(name, revision=revision) for revision in commits} == found
    assert hub.find(name) == found["main"]


def test_a_cached_revision_never_stands_in_for_another(hub, versions, tmp_path, monkeypatch):
    name = f"our/{tmp_path.name}"
    assert "/snapshots/" in hub.find(name, versions("dev"), revision="dev")
    assert "it has no branch, tag or commit 'v9'. Choose a --revision from " in hub.find(name, revision="v9")
    monkeypatch.setattr(hub, "repositories", {name: None})
    assert "--revision v9 is not in the cache, and the hub did not supply it" in hub.find(name, revision="v9")
    assert hub.find(name).startswith(f"cannot load {name}")


def test_a_gguf_type_stays_cached_when_another_is_downloaded_from_a_later_commit(hub, gguf_repository):
    earlier = hub.find("our/moved:Q8_0", gguf_repository)
    assert "/snapshots/" in hub.find("our/moved:BF16", gguf_repository | {"README.md": b"new"})
    del hub.repositories["our/moved"]
    assert hub.find("our/moved:Q8_0") == earlier


def test_a_revision_is_only_for_a_served_model_on_the_hub(tiny):
    with pytest.raises(ModelLoadError, match="--revision v1 is for a model on the hub"):
        fetch(str(tiny), revision="v1")
    assert EngineConfig(revision="v1", draft_model="our/draft").for_draft_model.revision is None


def test_a_lone_weights_file_may_have_any_name(hub, tiny):
    files = files_in(tiny)
    files["gptq_model-4bit-128g.safetensors"] = files.pop("model.safetensors")
    folder = hub.find("our/renamed", files)
    assert files_in(folder) == files
    del hub.repositories["our/renamed"]
    assert hub.find("our/renamed") == folder


def test_a_folder_of_gguf_files_gives_the_usual_type(tmp_path):
    for name in ("a-Q8_0.gguf", "a-Q4_K_M-Q2_K.gguf", "Q4_K_M/a-Q4_K_M-00001-of-00002.gguf"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert fetch(str(tmp_path)) == tmp_path / name
    with pytest.raises(ModelLoadError, match="no such folder or file"):
        fetch("mistyped.gguf")


def test_the_small_model_is_not_offered_in_its_own_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / SMOLLM).mkdir(parents=True)
    with pytest.raises(ModelLoadError, match="give a folder: vsgl-launch --model FOLDER"):
        fetch(SMOLLM)
