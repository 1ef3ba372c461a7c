"""Finding adapters and their base models, and refusing by name what vsgl does not implement."""

import json
import subprocess
from contextlib import ExitStack
from pathlib import Path

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import copy_checkpoint, edit_json, make_agent_tokenizer, make_tokenizer
from support.gguf_files import finish, write_gguf_adapter
from support.hub import files_in, mock_hub
from support.lora import with_adapter
from support.servers import VSGL
from vsgl import EngineError
from vsgl.checkpoint.adapters import is_adapter, open_adapter
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.launcher.adapters import base_of, find_served_model
from vsgl.launcher.pinning import _pin_adapter, pin_checkpoints
from vsgl.launcher.preflight import find_draft_checkpoint
from vsgl.launcher.serve.catalog import Catalog
from vsgl.launcher.serve.models_file import read_models_file
from vsgl.runtime.child import ChildArgs
from vsgl.runtime.config import EngineConfig

Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved-adapter")
    with_adapter(tiny).save_pretrained(folder)
    return folder


@pytest.fixture
def adapter(saved, tmp_path):
    return copy_checkpoint(saved, tmp_path / "mine")


def find(model, **settings):
    return find_served_model(EngineConfig(model=str(model), device="cpu", **settings))


def refusal(model, **settings):
    with pytest.raises(EngineError) as raised:
        find(model, **settings)
    return str(raised.value)


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ({"use_dora": True}, "use_dora is True, but vsgl does not implement DoRA; merge"),
        ({"modules_to_save": ["lm_head"]}, "whole saved modules"),
        ({"bias": "all"}, "bias is 'all'"),
        ({"init_lora_weights": "pissa"}, "changes the base model's weights"),
        ({"peft_type": "IA3"}, "any method but LoRA"),
        ({"use_next_years_method": True}, "use_next_years_method"),
        ({"r": 4}, "the rank 4, but its tensors have the rank 8"),
        ({"alpha_pattern": {"(": 1}}, "no regular expression"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(tiny, adapter, setting, reason):
    edit_json(adapter / "adapter_config.json", **setting)
    assert reason in refusal(tiny, lora={"mine": str(adapter)})


@pytest.mark.parametrize(
    ("tensors", "reason"),
    [
        ({"base_model.model.lm_head.weight": torch.ones(3, 3)}, "lm_head.weight', which is neither A nor B"),
        ({f"{Q_PROJ}.lora_A.weight": None}, "has only one of A and B"),
        ({f"{Q_PROJ}.lora_A.weight": torch.ones(3, 96)}, "which no linear layer has"),
        ({f"{Q_PROJ}.lora_A.weight": torch.ones(8, 96, dtype=torch.int8)}, "tensors of the type I8"),
        ({f"layers.0.self_attn.q_proj.lora_{letter}.weight": torch.ones(8, 8) for letter in "AB"}, "two pairs"),
        (None, "it has no tensors"),
    ],
)
def test_tensors_that_are_no_pairs_of_matrices_are_refused(tiny, adapter, saved, tensors, reason):
    changed = load_file(saved / "adapter_model.safetensors") | tensors if tensors else {}
    save_file({name: one for name, one in changed.items() if one is not None}, adapter / "adapter_model.safetensors")
    assert reason in refusal(tiny, lora={"mine": str(adapter)})


def test_what_is_no_adapter_or_takes_none_is_refused(tiny, tiny_gguf, tiny_bert, adapter, tmp_path):
    lora = {"mine": str(adapter)}
    assert "is an encoder, so it takes no --lora" in refusal(tiny_bert, lora=lora)
    assert "has no use for --kv-cache-dir" in refusal(tiny_bert, kv_cache_dir=str(tmp_path))
    with pytest.raises(EngineError, match="is an encoder, so it cannot make drafts"):
        find_draft_checkpoint(EngineConfig(draft_model=str(tiny_bert)), Checkpoint(tiny))
    assert not is_adapter(adapter / "adapter_config.json")
    assert "the model has that name" in refusal(tiny, lora=lora, served_model_name="mine")
    assert "that is no LoRA adapter" in refusal(tiny, lora={"mine": str(tiny_gguf)})
    activated = write_gguf_adapter(tiny, adapter, tmp_path / "a.gguf", **{"adapter.alora.invocation_tokens": "x"})
    assert "adapter.alora.invocation_tokens, which vsgl" in refusal(tiny, lora={"mine": str(activated)})
    with pytest.raises(EngineError, match="is a LoRA adapter, not a whole model"):
        _ = Checkpoint(adapter).spec
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    assert "a pickle can run code" in refusal(tiny, lora=lora)


def test_an_adapter_given_as_the_model_finds_its_base_and_brings_its_template(tiny, adapter):
    (adapter / "chat_template.jinja").write_text("{{ messages[0].content }}")
    served = find(adapter, served_model_name="mine")
    assert (served.checkpoint.folder, served.config.default_lora) == (tiny, "mine")
    assert (served.adapters, served.template) == ({"mine": str(adapter)}, "{{ messages[0].content }}")
    for base, reason in [(None, "does not say which model it is for"), ("/gone/base", "the base model of")]:
        edit_json(adapter / "adapter_config.json", base_model_name_or_path=base)
        assert reason in (message := refusal(adapter))
        assert "name the base model yourself" in message


def test_the_log_says_what_of_an_adapters_tokenizer_is_not_used(tiny, adapter, caplog):
    lora = {"mine": str(adapter / "adapter_model.safetensors")}
    tokenizer = make_tokenizer()
    tokenizer.save_pretrained(adapter)
    find(tiny, lora=lora)
    assert "WARNING" not in caplog.text
    tokenizer.eos_token = "<|im_start|>"
    tokenizer.save_pretrained(adapter)
    find(tiny, lora=lora)
    assert "ends a text with '<|im_start|>'" in caplog.text
    make_agent_tokenizer().save_pretrained(adapter)
    assert find(tiny, lora=lora).template is None
    assert "has tokens such as '<think>'" in caplog.text
    assert "a chat template of its own" in caplog.text


def test_a_pinned_adapter_outlives_its_files(tiny, adapter, tmp_path):
    paths = {"a": str(adapter), "b": str(write_gguf_adapter(tiny, adapter, adapter / "b.gguf"))}
    digests = [open_adapter(Path(path)).digest for path in paths.values()]
    with ExitStack() as resources:
        pinned = pin_checkpoints(ChildArgs(EngineConfig(), str(tiny), "", str(tmp_path), adapters=paths), resources)
        edit_json(adapter / "adapter_config.json", lora_alpha=1)
        assert open_adapter(adapter).digest != digests[0]
        with pytest.raises(EngineError, match="cannot copy the adapter"):
            _pin_adapter(paths["a"], str(tmp_path / "gone"))
        (adapter / "b.gguf").unlink()
        assert [open_adapter(Path(path)).digest for path in pinned.adapters.values()] == digests


def test_an_adapter_and_its_base_are_downloaded_and_then_found_without_the_hub(tiny, adapter, tmp_path):
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="our/base")
    make_tokenizer().save_pretrained(adapter)
    files = files_in(adapter)
    converted = write_gguf_adapter(
        tiny, adapter, tmp_path / "a.gguf", **{"general.base_model.0.repo_url": "https://huggingface.co/our/base"}
    )
    with mock_hub(tmp_path / "home") as hub:
        hub.publish("our/base", files_in(tiny))
        assert "is a whole model, not an adapter" in hub.find(str(tiny), lora={"mine": "our/base"})
        assert "models--our--base" in (base := hub.find("our/adapter", files))
        assert hub.find(str(converted)) == base
        hub.publish("our/converted", {"poet-F16.gguf": converted.read_bytes()})
        assert hub.find("our/base", lora={"poet": "our/converted"}) == base
        dora = json.dumps(json.loads(files["adapter_config.json"]) | {"use_dora": True}).encode()
        assert "DoRA" in hub.find("our/dora", files | {"adapter_config.json": dora})
        assert hub.asked == ["adapter_config.json"] * len(hub.asked)
        assert "a pickle" in hub.find("our/old", {"adapter_config.json": files["adapter_config.json"]})
        pulled = subprocess.check_output([VSGL, "pull", "our/adapter"], env=hub.environment, text=True)
        assert "vsgl-launch our/adapter" in pulled
        hub.repositories |= {"our/base": None, "our/adapter": None}
        assert hub.find("our/adapter") == base


def test_an_adapter_from_unsloth_is_for_the_model_in_16_bits(adapter):
    own = {"base_model_name_or_path": "unsloth/Qwen3-4B-unsloth-bnb-4bit", "unsloth_training_method": "qlora"}
    edit_json(adapter / "adapter_config.json", **own)
    assert base_of(open_adapter(adapter), "mine") == ("unsloth/Qwen3-4B", None)


def test_a_model_whose_adapter_cannot_be_served_is_not_offered(tiny, adapter):
    def entry(path):
        return Catalog([f"base={tiny}"], {"lora": {"mine": str(path)}}, {}).scan()[0]

    Catalog([f"base={tiny}"], {"lora": {"mine": str(adapter)}}, {}).download_missing()
    assert entry(adapter).runnable.adapter_bytes == (adapter / "adapter_model.safetensors").stat().st_size
    assert "is not on this machine" in entry("our/typo").problem and "is not on this machine" in entry("./typo").problem
    edit_json(adapter / "adapter_config.json", use_dora=True)
    assert "DoRA" in entry(adapter).problem


def test_the_models_file_finds_adapters_beside_it_and_a_name_has_one_meaning(tiny, adapter, tmp_path):
    table = f'model = "{tiny}"\nlora = {{ sql = "mine" }}\n'
    (tmp_path / "models.toml").write_text(f"[one]\n{table}")
    (one,) = Catalog(["one"], {}, read_models_file(str(tmp_path / "models.toml"))).scan()
    assert one.runnable.config.lora == {"sql": str(adapter)}
    (tmp_path / "models.toml").write_text(f"[one]\n{table}[two]\n{table}")
    entries = Catalog(["one", "two"], {}, read_models_file(str(tmp_path / "models.toml"))).scan()
    assert all("its adapter sql has the name of" in entry.problem for entry in entries)
    with pytest.raises(EngineError, match="--lora is for one model"):
        Catalog([], {"lora": {"sql": str(adapter)}}, {})


def test_a_bare_path_is_named_by_its_file():
    assert EngineConfig(lora=["a/poet.gguf", "sql=b"]).lora == {"poet": "a/poet.gguf", "sql": "b"}


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"lora": [5]}, "must be NAME=PATH, or a dict"),
        ({"lora": ["a=x", "a=y"]}, "two adapters are named"),
        ({"lora": ["=x"]}, "with a printable name"),
        ({"default_lora": "sql"}, "no adapter is named"),
    ],
)
def test_bad_settings_are_refused(settings, reason):
    with pytest.raises(ValueError, match=reason):
        EngineConfig(**settings)


def test_a_gguf_adapter_of_the_head_is_known_by_that_name(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "head.gguf", "qwen3")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    for letter in "ab":
        writer.add_tensor(f"output.weight.lora_{letter}", torch.ones(8, 8).numpy())
    finish(writer)
    assert list(open_adapter(tmp_path / "head.gguf").pairs) == ["lm_head"]
