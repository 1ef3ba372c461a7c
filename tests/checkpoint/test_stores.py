"""The stores of other programs, read in place."""

import json

import pytest
from huggingface_hub import constants

from support.stores import files_of, put_in_hub_cache, put_in_lm_studio, put_in_ollama
from vsgl.checkpoint.formats.gguf_file_names import choose_gguf, gguf_type
from vsgl.checkpoint.stores import find_stored_models

LIBRARY = "registry.ollama.ai/library"


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path


def found():
    return {model.name: model for model in find_stored_models()}


def test_a_machine_with_no_store_has_no_model(home):
    assert found() == {}
    assert list(home.iterdir()) == []


def test_the_hubs_cache_has_folders_and_gguf_files_under_the_names_that_download_them(home, tiny, tiny_gguf):
    folder = put_in_hub_cache(home / "hub", "org/tiny", files_of(tiny))
    names = ["T-Q4_K_M.gguf", "T-Q8_0.gguf", "mmproj-F16.gguf", "BF16/T-BF16-00001-of-00002.gguf"]
    several = put_in_hub_cache(home / "hub", "org/T-GGUF", dict.fromkeys(names, tiny_gguf))
    single = put_in_hub_cache(home / "hub", "org/only", {"only.q8_0.gguf": tiny_gguf})
    models = found()
    assert {name: model.path for name, model in models.items() if not model.problem} == {
        "org/tiny": folder,
        "org/T-GGUF:Q4_K_M": several / "T-Q4_K_M.gguf",
        "org/T-GGUF:Q8_0": several / "T-Q8_0.gguf",
        "org/only:Q8_0": single / "only.q8_0.gguf",
    }
    assert {"org/T-GGUF", "hf.co/org/T-GGUF:Q4_K_M"} <= set(models["org/T-GGUF:Q4_K_M"].aliases)
    assert "org/T-GGUF" not in models["org/T-GGUF:Q8_0"].aliases
    assert "org/only" in models["org/only:Q8_0"].aliases
    assert "vsgl pull org/T-GGUF:BF16" in models["org/T-GGUF:BF16"].problem


def test_a_repository_that_is_unfinished_or_damaged_hides_no_other(home, tiny):
    put_in_hub_cache(home / "hub", "org/begun", {"config.json": tiny / "config.json"})
    put_in_hub_cache(home / "hub", "org/words", {"tokenizer.json": tiny / "tokenizer.json"})
    damaged = put_in_hub_cache(home / "hub", "org/damaged", files_of(tiny))
    (damaged / "model.safetensors.index.json").write_text("{")
    put_in_hub_cache(home / "hub", "org/whole", files_of(tiny))
    problems = {name: model.problem for name, model in found().items()}
    assert problems.keys() == {"org/begun", "org/damaged", "org/whole"}
    assert "vsgl pull org/begun" in problems["org/begun"]
    assert "model.safetensors.index.json" in problems["org/damaged"]
    assert problems["org/whole"] is None


def test_a_gguf_files_type_chooses_that_file_again():
    types = {
        "Qwen3-8B-Q4_K_M.gguf": "Q4_K_M",
        "Qwen3-8B-UD-Q4_K_XL.gguf": "UD-Q4_K_XL",
        "qwen2.5-coder-iq4_xs.gguf": "IQ4_XS",
        "F16/m-f16-00001-of-00003.gguf": "F16",
        "Qwen3-8B-abliterated-Q4_K_M.gguf": "Qwen3-8B-abliterated-Q4_K_M.gguf",
        "model.gguf": "model.gguf",
    }
    assert {file: gguf_type(file, [*types]) for file in types} == types
    assert [choose_gguf([*types], wanted) for wanted in types.values()] == [*types]


def test_ollamas_models_have_the_names_that_ollama_lists(home, tiny_gguf):
    for manifest in (f"{LIBRARY}/qwen3/8b", "registry.ollama.ai/me/mine/latest", "hf.co/org/T-GGUF/Q4_K_M"):
        put_in_ollama(home / "ollama", manifest, tiny_gguf, template="{{ .Prompt }}", license="MIT")
    models = found()
    assert models.keys() == {"qwen3:8b", "me/mine:latest", "hf.co/org/T-GGUF:Q4_K_M"}
    assert all(one.path.read_bytes() == tiny_gguf.read_bytes() and not one.settings for one in models.values())


def test_ollamas_usual_folder_is_read_if_no_other_is_set(home, tiny_gguf, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS")
    put_in_ollama(home / ".ollama/models", f"{LIBRARY}/at-home/latest", tiny_gguf)
    assert "at-home:latest" in found()


def test_a_modelfiles_system_prompt_and_parameters_become_settings(home, tiny_gguf):
    parameters = {"temperature": 0.6, "repeat_penalty": 1.05, "num_predict": 9, "num_ctx": 4096, "mirostat": 0}
    parameters["stop"] = ["<|im_end|>", "[/INST]"]
    put_in_ollama(home / "ollama", f"{LIBRARY}/mario/latest", tiny_gguf, params=parameters, system="You are Mario.")
    model = found()["mario:latest"]
    sampling = {"temperature": 0.6, "repetition_penalty": 1.05, "repeat_last_n": 64, "max_tokens": 9}
    assert model.settings == {
        "sampling_defaults": sampling,
        "stop": parameters["stop"],
        "system_prompt": "You are Mario.",
    }
    assert model.problem is None


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        ({"adapter": "weights"}, "an ADAPTER"),
        ({"messages": [{"role": "user", "content": "a"}]}, "a MESSAGE"),
        ({"params": {"mirostat": 2}}, "the parameter mirostat"),
        ({"params": "{"}, "cannot read its manifest"),
    ],
)
def test_a_modelfile_that_would_give_other_answers_is_refused(home, tiny_gguf, layers, words):
    put_in_ollama(home / "ollama", f"{LIBRARY}/odd/latest", tiny_gguf, **layers)
    assert words in found()["odd:latest"].problem


def test_a_manifest_with_no_weights_or_with_a_path_as_its_digest_is_refused(home):
    put_in_ollama(home / "ollama", f"{LIBRARY}/large/cloud")
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": "../../model.gguf"}
    put_in_ollama(home / "ollama", f"{LIBRARY}/odd/latest").write_text(json.dumps({"layers": [layer]}))
    assert "no GGUF file" in found()["large:cloud"].problem
    assert "is not a digest" in found()["odd:latest"].problem


def test_lm_studios_models_have_its_keys(home, tiny_gguf):
    models = home / ".lmstudio/models"
    only = put_in_lm_studio(models, "lmstudio-community/Qwen3-8B-GGUF/Qwen3-8B-Q8_0.gguf", tiny_gguf)
    for file in ("C-Q4_K_M.gguf", "C-Q6_K.gguf", "mmproj-C-F16.gguf"):
        put_in_lm_studio(models, f"unsloth/Coder-GGUF/{file}", tiny_gguf)
    listed = found()
    assert listed.keys() == {"qwen3-8b", "coder@q4_k_m", "coder@q6_k"}
    assert listed["qwen3-8b"].path == only
    assert "qwen3-8b@q8_0" in listed["qwen3-8b"].aliases
    assert [name for name, model in listed.items() if "coder" in model.aliases] == ["coder@q4_k_m"]


def test_lm_studio_is_followed_to_another_home_and_another_folder(home, tiny_gguf):
    put_in_lm_studio(home / "moved/models", "a/First/f.gguf", tiny_gguf)
    put_in_lm_studio(home / "disk", "a/Second/s.gguf", tiny_gguf)
    (home / ".lmstudio-home-pointer").write_text(f"{home / 'moved'}\n")
    assert found().keys() == {"first"}
    (home / "moved/settings.json").write_text(json.dumps({"downloadsFolder": str(home / "disk")}))
    assert found().keys() == {"second"}
