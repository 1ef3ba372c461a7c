"""Finding a model, with a mock of the Hugging Face hub on loopback."""

import json
import time
from pathlib import Path

import pytest

from support.checkpoints import SMOLLM, write_checkpoint, write_embedder
from support.gguf_files import write_gguf
from support.gguf_projectors import write_projector, write_seeing_gguf
from support.hub import GATED, commit_of, files_in, mock_hub
from vsgl import ModelLoadError
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.hub import fetch
from vsgl.runtime.config import EngineConfig

IN_OTHER_FOLDERS = ("onnx/config.json", "onnx/chat_template.jinja", "tokenizer/vocab.json", "4_bit/model.safetensors")


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with mock_hub(tmp_path_factory.mktemp("hub")) as hub:
        yield hub


def with_config(files, **changes):
    return files | {"config.json": json.dumps(json.loads(files["config.json"]) | changes).encode()}


@pytest.mark.parametrize("save", [None, {"max_shard_size": "300KB"}], ids=["whole", "shards"])
def test_a_download_has_every_file_but_the_weights_in_other_formats(hub, tmp_path, save):
    wanted = files_in(write_checkpoint(tmp_path, save=save))
    unwanted = dict.fromkeys(["pytorch_model.bin", "consolidated.safetensors", *IN_OTHER_FOLDERS], b"not wanted")
    folder = hub.find(f"our/{tmp_path.name}", wanted | unwanted)
    assert files_in(folder) == wanted
    assert hub.find(f"our/{tmp_path.name}") == folder and not hub.asked


@pytest.mark.parametrize(
    ("changes", "settings", "reason"),
    [
        ({"model_type": "gemma2"}, {}, "model_type 'gemma2' is not supported"),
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
    monkeypatch.setattr(hub, "sizes", {"a-IQ1_S.gguf": 19 * 10**13})
    monkeypatch.setattr(hub, "gguf", {"architecture": "qwen3", "total": 8 * 10**14})
    assert "needs 850,000.0 GB" in hub.find("our/widened:IQ1_S", {"a-IQ1_S.gguf": b""}) and not hub.asked


def test_an_embedders_modules_are_downloaded_and_checked_before_its_weights(hub, tmp_path):
    files = files_in(write_embedder(tmp_path))
    assert files_in(hub.find("our/embedder", files)) == files
    assert "median" in hub.find("our/median", files | {"1_Pooling/config.json": b'{"pooling_mode": "median"}'})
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
    monkeypatch.setattr(hub, "gguf", {"architecture": "gemma2"})
    assert "the architecture 'gemma2' is not supported" in hub.find("our/few:Q8_0") and not hub.asked


def test_a_cached_model_gets_the_small_files_that_it_lacks(hub, tiny_seeing):
    folder = hub.find("our/earlier", files_in(tiny_seeing))
    Path(folder, "preprocessor_config.json").unlink()
    assert hub.find("our/earlier") == folder and files_in(folder) == files_in(tiny_seeing)


@pytest.fixture(scope="module")
def seeing_repository(tiny_seeing, tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    write_seeing_gguf(tiny_seeing, folder / "tiny-Q4_K_M.gguf")
    write_projector(tiny_seeing, folder / "mmproj-F16.gguf")
    return files_in(folder) | dict.fromkeys(["mmproj-F32.gguf", "old/mmproj-BF16.gguf"], b"not wanted")


def test_a_projector_comes_with_a_model_even_if_that_is_cached(hub, seeing_repository):
    path = hub.find("our/seeing", seeing_repository, mmproj="none")
    assert set(hub.asked) == {"tiny-Q4_K_M.gguf"}
    assert hub.find("our/seeing") == path and set(hub.asked) == {"mmproj-F16.gguf"}
    assert Checkpoint(path).vision
    assert hub.find("our/seeing") == path and not hub.asked


def test_a_model_starts_when_its_projector_does_not_come(hub, seeing_repository):
    path = hub.find("our/blind", seeing_repository | {"mmproj-F16.gguf": None})
    assert "mmproj-F16.gguf" in hub.asked and Checkpoint(path).vision is None


def test_no_projector_comes_for_a_model_that_cannot_use_one(hub, gguf_repository):
    hub.find("our/text", {name: gguf_repository[name] for name in ("tiny-Q4_K_M.gguf", "mmproj-F16.gguf")})
    assert set(hub.asked) == {"tiny-Q4_K_M.gguf"}


def test_a_wrong_mmproj_flag_is_refused_before_the_weights(hub, seeing_repository, tiny):
    assert "there is no such file" in hub.find("our/flagged", seeing_repository, mmproj="absent.gguf") and not hub.asked
    assert "--mmproj is for a GGUF model" in hub.find("our/folder", files_in(tiny), mmproj="absent.gguf")
    assert "model.safetensors" not in hub.asked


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


@pytest.mark.parametrize("name", ["hf.co/our/hosted:Q4_K_M", "https://huggingface.co/our/hosted:latest"])
def test_a_name_may_be_typed_as_ollamas_users_type_it(hub, gguf_repository, name):
    assert hub.find("our/hosted", gguf_repository) == hub.find(name)


@pytest.mark.parametrize(("name", "search"), [("qwen3:8b", "qwen3+8b"), ("llama3.2", "llama3.2"), ("a:latest", "a")])
def test_a_name_of_ollamas_gets_what_to_type_in_its_place(hub, name, search):
    refusal = hub.find(name)
    assert "is Qwen/Qwen3-8B-GGUF:Q4_K_M" in refusal and f"&search={search}\n" in refusal


def test_the_small_model_is_not_offered_in_its_own_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / SMOLLM).mkdir(parents=True)
    with pytest.raises(ModelLoadError, match="give a folder: vsgl-launch --model FOLDER"):
        fetch(SMOLLM)
