"""`vsgl list`, against stores that the tests fill."""

import json
import re
import subprocess

import pytest
from safetensors.torch import load_file

from support.checkpoints import write_embedder
from support.servers import VSGL
from support.stores import files_of, put_in_hub_cache, put_in_ollama
from vsgl.launcher.commands import listing


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    for name, path in {"HOME": "", "OLLAMA_MODELS": "ollama", "XDG_CONFIG_HOME": "config"}.items():
        monkeypatch.setenv(name, str(tmp_path / path))
    return tmp_path


@pytest.fixture
def listed(home, capsys):
    def run(*flags):
        assert listing.main(["--device", "cpu", *map(str, flags)])
        return capsys.readouterr().out

    return run


def test_the_command_lists_what_the_server_offers(served, tiny):
    printed = subprocess.check_output([VSGL, "list", "--json"], env=served.environment)
    models = {model["name"]: model for model in json.loads(printed) if not model["problem"]}
    assert list(models) == [model.id for model in served.openai().models.list()]
    weights = tiny / "model.safetensors"
    assert models["two"]["size_bytes"] == weights.stat().st_size and models["tiny:latest"]["store"] == "Ollama"
    counted = sum(tensor.numel() for tensor in load_file(weights).values())
    assert models["two"]["parameters"] == pytest.approx(counted, rel=0.01)


def test_with_no_model_it_says_how_to_get_one(listed):
    assert "vsgl pull HuggingFaceTB/" in listed() and json.loads(listed("--json")) == []


def test_a_row_says_what_a_model_is_for_or_why_it_cannot_run_and_names_stay_text(home, listed, tiny, tiny_gguf):
    put_in_hub_cache(home / "hub", "our/half", {"config.json": tiny / "config.json"})
    embedder = write_embedder(home / "embedder")
    (home / "config/vsgl").mkdir(parents=True)
    (home / "config/vsgl/models.toml").write_text(f'[search]\nmodel = "{embedder}"\n')
    put_in_ollama(home / "ollama", "registry.ollama.ai/library/a\x1b[2J\nb/latest", tiny_gguf)
    header, search, odd, half = (re.split(" {2,}", line) for line in listed().splitlines())
    assert len(header) == len(search) == len(odd) and (search[0], search[5]) == ("search", "embeddings")
    assert (odd[0], odd[1], odd[5]) == ("a\\x1b[2J b:latest", "Ollama", "chat")
    assert half[:2] == ["our/half", "Hugging Face"] and re.fullmatch("cannot run: .*vsgl pull our/half", half[2])


@pytest.mark.parametrize(
    ("free", "total", "limit", "verdict"),
    [
        (1.01, 2, 2, "yes"),
        (0.99, 2, 2, "if memory were freed"),
        (0.5, 0.99, 2, "no, too large for this machine"),
        (2, 2, 0.99, "no, over --memory-gb"),
    ],
)
def test_a_model_fits_now_or_once_memory_is_freed_or_never(
    home, listed, tiny, monkeypatch, free, total, limit, verdict
):
    put_in_hub_cache(home / "hub", "our/tiny", files_of(tiny))
    needed = json.loads(listed("--json"))[0]["needs_bytes"]
    monkeypatch.setattr("vsgl.launcher.serve.memory.free_memory", lambda: free * needed)
    monkeypatch.setattr(listing, "total_memory", lambda: total * needed)
    assert listed("--low-memory-mb", 0, "--memory-gb", limit * needed / 1e9).endswith(f"  {verdict}\n")
