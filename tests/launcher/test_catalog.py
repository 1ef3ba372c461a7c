"""Which models `vsgl serve` offers, with which settings, and how much memory it takes them to need."""

import math
import os
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants
from safetensors.torch import load_file

from support.checkpoints import copy_checkpoint, edit_json
from support.gguf_files import write_gguf
from support.gguf_projectors import write_projector, write_seeing_gguf
from support.stores import files_of, put_in_hub_cache, put_in_lm_studio, put_in_ollama
from vsgl import EngineUnavailableError, InvalidRequestError
from vsgl.checkpoint.card import read_card
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.launcher.commands import serve
from vsgl.launcher.preflight import check_disk_cache
from vsgl.launcher.serve import catalog, memory
from vsgl.launcher.serve.catalog import Catalog, by_name
from vsgl.launcher.serve.models_file import read_models_file
from vsgl.launcher.server import Server
from vsgl.protocol.durations import read_duration
from vsgl.protocol.messages import PAGE_SIZE
from vsgl.protocol.names import plain_name
from vsgl.runtime.config import EngineConfig
from vsgl.worker_proc.startup import load_model

LIBRARY = "registry.ollama.ai/library"


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name, folder in {"HOME": "", "OLLAMA_MODELS": "ollama", "XDG_CONFIG_HOME": "config"}.items():
        monkeypatch.setenv(name, str(tmp_path / folder))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path


@pytest.fixture
def downloads(monkeypatch, tiny):
    asked = []
    monkeypatch.setattr(catalog, "download", lambda config: asked.append((config.model, config.revision)) or tiny)
    return asked


def tables(home, text):
    (home / "models.toml").write_text(text, "utf-8-sig")
    return read_models_file(str(home / "models.toml"))


def scanned(models=(), tables=None, **flags):
    found = Catalog(map(str, models), flags, tables or {})
    found.download_missing()
    return {entry.name: entry for entry in found.scan()}


def test_with_no_names_all_stores_are_offered_and_nothing_is_downloaded(home, tiny, tiny_gguf, downloads):
    put_in_hub_cache(home / "hub", "org/tiny", files_of(tiny))
    bert = put_in_hub_cache(home / "hub", "org/speech", files_of(tiny))
    edit_json(bert / "config.json", model_type="whisper")
    put_in_ollama(home / "ollama", f"{LIBRARY}/tiny/latest", tiny_gguf)
    entries = scanned(tables=tables(home, '[absent]\nmodel = "org/absent"'))
    assert [name for name, entry in entries.items() if entry.runnable] == ["org/tiny", "tiny:latest"]
    assert "whisper" in entries["org/speech"].problem
    assert "vsgl pull org/absent" in entries["absent"].problem
    assert by_name([*entries.values()])[plain_name("TINY")].runnable.card.format == "gguf"
    assert downloads == []


def test_with_names_only_those_are_offered_and_only_what_is_missing_is_downloaded(home, tiny, tiny_gguf, downloads):
    put_in_hub_cache(home / "hub", "org/here", files_of(tiny))
    put_in_hub_cache(home / "hub", "org/begun", {"config.json": tiny / "config.json"})
    put_in_hub_cache(home / "hub", "org/T-GGUF", {"T-Q4_K_M.gguf": tiny_gguf})
    put_in_ollama(home / "ollama", f"{LIBRARY}/unnamed/latest", tiny_gguf)
    odd = shutil.copyfile(tiny_gguf, home / "lr=3.gguf")
    entries = scanned(["org/here", "org/begun", "far=org/far", f"near={tiny}", odd, "org/T-GGUF"])
    assert [*entries] == ["org/here", "org/begun", "far", "near", str(odd), "org/T-GGUF"]
    assert downloads == [("org/begun", None), ("org/far", None)]
    assert entries["far"].runnable.config.model == str(tiny)
    assert "org/T-GGUF:Q4_K_M" in entries["org/T-GGUF"].aliases


def test_a_revision_and_a_draft_model_become_paths_before_any_request(home, tiny, downloads):
    tagged = put_in_hub_cache(home / "hub", "org/tiny", files_of(tiny), "b" * 40, ref="v1")
    text = '[old]\nmodel = "org/tiny"\nrevision = "v1"\ndraft-model = "org/draft"\n'
    text += '[older]\nmodel = "org/tiny"\nrevision = "v0"'
    config = scanned(["old"], tables(home, text))["old"].runnable.config
    assert (config.model, config.revision, config.draft_model) == (str(tagged), None, str(tiny))
    assert downloads == [("org/draft", None)]
    problems = {name: entry.problem for name, entry in scanned(tables=tables(home, text)).items()}
    assert "org/draft is not on this machine" in problems["old"]
    assert "org/tiny is not on this machine" in problems["older"]


@pytest.mark.parametrize(
    ("models", "words"), [(["=a"], "NAME=MODEL"), (["a="], "NAME=MODEL"), (["a=b", "A=c"], "twice")]
)
def test_a_bad_list_of_models_is_refused(models, words):
    with pytest.raises(InvalidRequestError, match=words):
        Catalog(models, {}, {})


def test_the_file_overrides_the_flags_and_those_override_the_store(home, tiny_gguf):
    parameters = {"temperature": 0.1, "top_k": 1, "top_p": 0.1}
    for name in ("a", "b"):
        put_in_ollama(home / "ollama", f"{LIBRARY}/{name}/latest", tiny_gguf, params=parameters, system="Stored.")
    own = tables(home, '[A]\nthreads = 3\nkeep-alive = "2h"\nmax_model_len = 99\nsampling-defaults = {top_p = 0.3}')
    entries = scanned(tables=own, threads=2, context_length=65536, sampling_defaults='{"top_k": 2, "top_p": 0.2}')

    def settings(model):
        config = model.config
        sampling = config.sampling_defaults.model_dump(exclude_none=True).values()
        return config.threads, config.context_length, config.system_prompt, *sampling, model.keep_alive

    assert settings(entries["a:latest"].runnable) == (3, 99, "Stored.", 0.1, 2, 0.3, 7200)
    assert settings(entries["b:latest"].runnable) == (2, 1024, "Stored.", 0.1, 2, 0.2, None)


def test_a_name_of_the_file_hides_a_stores_and_a_misspelt_one_is_noticed(home, tiny, tiny_gguf):
    put_in_ollama(home / "ollama", f"{LIBRARY}/tiny/latest", tiny_gguf)
    found = Catalog([], {}, tables(home, f'[tiny]\nmodel = "{tiny}"\n[tinny]\nthreads = 1'))
    (entry,) = found.scan()
    assert entry.runnable.card.format == "safetensors"
    assert found.unused_tables([entry]) == ["tinny"]


def test_two_publishers_copies_in_lm_studio_are_both_offered(home, tiny_gguf):
    for path in ("a/Embed-GGUF/E-Q4_K_M.gguf", "b/Embed-GGUF/E-Q8_0.gguf"):
        put_in_lm_studio(home / ".lmstudio/models", path, tiny_gguf)
    entries = scanned()
    assert [*entries] == ["embed", "embed@q8_0"]
    names = by_name([*entries.values()])
    assert [names[name].name for name in ("text-embedding-embed", "b/embed")] == [*entries]


def test_a_models_own_size_of_the_kv_cache_replaces_the_flags_in_either_unit(home, tiny):
    entries = scanned(tables=tables(home, f'[a]\nmodel = "{tiny}"\nkv-cache-gb = 1'), kv_cache_tokens=999)
    assert (entries["a"].runnable.config.kv_cache_gb, entries["a"].runnable.config.kv_cache_tokens) == (1, None)


def test_a_listed_name_comes_before_a_folder_and_a_path_has_its_absolute_form_too(home, tiny, tiny_gguf, monkeypatch):
    monkeypatch.chdir(home)
    copy_checkpoint(tiny, home / "tiny")
    put_in_ollama(home / "ollama", f"{LIBRARY}/tiny/latest", tiny_gguf)
    entries = scanned(["tiny", "./tiny"])
    assert [entry.runnable.card.format for entry in entries.values()] == ["gguf", "safetensors"]
    assert entries["./tiny"].aliases == (str(home / "tiny"),)


def test_the_servers_disk_cache_is_left_out_for_a_model_that_keeps_no_cache(home, tiny, tiny_bert):
    own = tables(home, f'[a]\nmodel = "{tiny}"\ndisable-radix-cache = true\n[b]\nmodel = "{tiny_bert}"')
    entries = scanned(tables=own, kv_cache_dir=home, kv_cache_dir_gb=1, threads=3)
    for config in (entries[name].runnable.config for name in "ab"):
        assert (config.kv_cache_dir, config.threads) == (None, 3)
        check_disk_cache(config)


def test_a_path_in_the_file_starts_from_the_files_folder(home):
    (home / "weights").mkdir()
    text = '[a]\nmodel = "weights"\ndraft-model = "org/draft"\nkv-cache-dir = "kv"\nschedule-policy = "p.py:P"\ntp = 2'
    assert tables(home, text)["a"].settings == {
        "model": str(home / "weights"),
        "draft_model": "org/draft",
        "kv_cache_dir": str(home / "kv"),
        "schedule_policy": str(home / "p.py:P"),
        "tp": 2,
    }


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[qwen3:8b]", "goes in quotes"),
        ("[qwen2.5]\nthreads = 1", "a name with a dot goes in quotes"),
        ("threads = 1", "threads is outside any table"),
        ("[a]\nthread = 1", r"\[a\]: thread: .*did you mean --threads"),
        ("[a]\nthreads = 0", r"\[a\]: threads: .*greater than or equal to 1"),
        ("[a]\nkv-cache-dir-gb = 1", "limits a whole folder"),
        ("[a]\nport = 1", "for the whole server"),
        ("[a]\nnnodes = 2", "only for vsgl-launch"),
        ('[a]\nkeep-alive = "soon"', "such as 30m"),
    ],
)
def test_a_fault_in_the_file_is_named(home, text, words):
    with pytest.raises(InvalidRequestError, match=f"models.toml: .*{words}"):
        tables(home, text)


def test_only_the_usual_file_may_be_missing(home):
    assert read_models_file(None) == {}
    with pytest.raises(InvalidRequestError, match=r"cannot read .*absent\.toml: No such file"):
        read_models_file("~/absent.toml")


def test_a_model_whose_files_change_or_go_is_read_again(home, tiny, tiny_gguf):
    folder = copy_checkpoint(tiny, home / "folder")
    put_in_ollama(home / "ollama", f"{LIBRARY}/tiny/latest", tiny_gguf)
    found = Catalog([], {}, tables(home, f'[own]\nmodel = "{folder}"'))
    assert found.scan()[0].runnable.card.spec.context_length == 1024
    edit_json(folder / "config.json", max_position_embeddings=512)
    shutil.rmtree(home / "ollama/blobs")
    own, stored = found.scan()
    assert own.runnable.card.spec.context_length == 512
    assert "No such file" in stored.problem


def test_a_passing_fault_is_not_remembered_and_an_odd_file_hides_no_other_model(home, tiny, monkeypatch):
    odd, sound = (copy_checkpoint(tiny, home / name) for name in ("odd", "sound"))
    (odd / "config.json").write_text("[" * 100_000)
    found = Catalog([f"odd={odd}", f"sound={sound}"], {}, {})
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", lambda _: os.close(-1))
        assert all("Bad file descriptor" in entry.problem for entry in found.scan())
    unread, read = found.scan()
    assert "RecursionError" in unread.problem and read.runnable


def test_settings_that_contradict_each_other_cost_only_their_model(home, tiny, tiny_gguf):
    put_in_ollama(home / "ollama", f"{LIBRARY}/tuned/latest", tiny_gguf, adapter="weights")
    entries = scanned(tables=tables(home, f'[a]\nmodel = "{tiny}"\ntp = 2\nep = 3\n[b]\nmodel = "{tiny}"'))
    assert "--ep 3 does not divide --tp 2" in entries["a"].problem
    assert "ADAPTER" in entries["tuned:latest"].problem
    assert entries["b"].runnable


def test_durations_are_read_as_ollama_reads_them():
    seconds = {"5m": 300, "1h30m": 5400, "1.5s": 1.5, "250ms": 0.25, "90": 90, 0: 0, "0": 0, 2.5: 2.5}
    seconds |= dict.fromkeys([-1, "-1", "-1m", 10**400, "1e99"], math.inf)
    assert {text: read_duration(text) for text in seconds} == seconds
    for bad in ("", "m", "5 days", "nan", True, [1], "1s" * 40):
        with pytest.raises(ValueError, match="such as 30m"):
            read_duration(bad)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--keep-alive", "soon"], "such as 30m"),
        (["--memory-gb", "0"], "above 0"),
        (["--memory-gb", "much"], "above 0"),
        (["--nnodes", "2"], "--nnodes: there is no such flag"),
        (["-c", "1"], "-c: Input should be greater"),
    ],
)
def test_a_bad_flag_of_serve_is_named(capsys, monkeypatch, flags, words):
    monkeypatch.setattr(serve, "take_over_stderr", lambda: None)
    with pytest.raises(SystemExit):
        serve.main(flags)
    assert words in capsys.readouterr().err


def test_a_card_has_the_sizes_of_the_files(tiny, tiny_gguf):
    card = read_card(tiny)
    weights = sum(tensor.numel() for tensor in load_file(tiny / "model.safetensors").values() if tensor.dim() == 2)
    assert (card.parameters, card.weight_type, card.task) == (weights, "BF16", "generate")
    assert card.file_bytes == (tiny / "model.safetensors").stat().st_size
    assert card.weight_bytes(EngineConfig(), on_gpu=False) == 2 * weights
    gguf = read_card(tiny_gguf)
    assert 0.9 * gguf.file_bytes < gguf.weight_bytes(EngineConfig(), on_gpu=False) < 1.2 * gguf.file_bytes
    assert gguf.weight_bytes(EngineConfig(), on_gpu=True) == 2 * gguf.parameters


def test_the_memory_for_a_vision_tower_is_allowed_for(tiny_seeing, tmp_path):
    saved = load_file(tiny_seeing / "model.safetensors")
    tower = sum(tensor.nbytes for name, tensor in saved.items() if "visual" in name)
    config = EngineConfig(device="cpu")
    assert read_card(tiny_seeing).tower_bytes(config, on_gpu=False) == pytest.approx(tower, rel=0.05)
    model = write_seeing_gguf(tiny_seeing, tmp_path / "tiny.gguf")
    projector = write_projector(tiny_seeing, tmp_path / "mmproj-F32.gguf", "F32")
    needs = [memory.need_of(config, read_card(model, mmproj=flag)).fixed for flag in (None, "none")]
    assert needs[0] - needs[1] == pytest.approx(projector.stat().st_size, rel=0.05)


def test_a_model_sees_once_its_projector_is_beside_it_or_is_in_its_table(home, tiny_seeing):
    model = write_seeing_gguf(tiny_seeing, home / "tiny.gguf")
    assert scanned([f"a={model}"])["a"].runnable.card.vision is None
    write_projector(tiny_seeing, home / "mmproj-tiny.gguf")
    assert scanned([f"a={model}"])["a"].runnable.card.vision
    projector = (home / "mmproj-tiny.gguf").rename(home / "eyes.gguf")
    flags = {"a": "eyes.gguf", "b": "none", "c": "absent.gguf"}
    text = "".join(f'[{name}]\nmodel = "tiny.gguf"\nmmproj = "{flag}"\n' for name, flag in flags.items())
    entries = scanned(tables=tables(home, text))
    assert entries["a"].runnable.config.mmproj == str(projector) and entries["a"].runnable.card.vision
    assert entries["b"].runnable.card.vision is None and "absent.gguf" in entries["c"].problem
    assert scanned([f"a={model}"], mmproj=str(projector))["a"].runnable.card.vision
    with pytest.raises(InvalidRequestError, match="--mmproj is for one model"):
        scanned(mmproj=str(projector))


def test_ollamas_projector_layer_is_used_and_one_that_cannot_run_costs_only_the_images(home, tiny_seeing):
    model = write_seeing_gguf(tiny_seeing, home / "tiny.gguf")
    for tag, kind in {"fits": "qwen3vl_merger", "other": "mlp"}.items():
        projector = write_projector(tiny_seeing, home / tag, metadata={"clip.projector_type": kind})
        put_in_ollama(home / "ollama", f"{LIBRARY}/tiny/{tag}", model, projector=projector)
    fits, other = (entry.runnable for entry in scanned().values())
    assert fits.card.vision and Checkpoint(fits.config.model, fits.config.mmproj).vision
    assert other.card.vision is None and other.config.mmproj is None


@pytest.mark.parametrize(("name", "bits"), [("TQ2_0", 8.5), ("IQ2_XXS", 3.625), ("Q2_K", 2.625)])
def test_a_type_is_counted_as_it_is_held(tiny_gguf, tmp_path, name, bits):
    card = read_card(write_gguf(tiny_gguf.with_name("source"), tmp_path / "model.gguf", {"": name}))
    assert card.weight_type == name and card.file_bytes < card.parameters / 2
    assert card.weight_bytes(EngineConfig(), on_gpu=False) == pytest.approx(card.parameters * bits / 8, rel=0.02)


def test_a_server_has_no_card_until_it_has_found_its_model():
    with pytest.raises(EngineUnavailableError, match="has not started"):
        Server(EngineConfig()).card()


@pytest.mark.parametrize("name", ["tiny", "tiny_hybrid"])
@pytest.mark.parametrize("settings", [{}, {"dtype": "float32"}, {"backend": "torch"}])
def test_the_least_pool_holds_the_context_that_was_asked_for(request, name, settings):
    folder = request.getfixturevalue(name)
    config = EngineConfig(context_length=1000, threads=1, device="cpu", **settings)
    need = memory.need_of(config, read_card(folder))
    _, info = load_model(config.model_copy(update={"kv_cache_gb": need.least / 1e9}), Checkpoint(folder))
    assert 1000 <= info.pages * PAGE_SIZE < 4000


def test_a_pool_that_the_user_has_sized_is_needed_whole_and_a_draft_model_counts(tiny):
    card = read_card(tiny)
    sized = memory.need_of(EngineConfig(kv_cache_gb=2), card)
    assert sized.floor == sized.least == sized.most == 2e9
    alone = memory.need_of(EngineConfig(), card)
    drafted = memory.need_of(EngineConfig(draft_model=str(tiny)), card, card)
    assert drafted.least == 2 * alone.least
    assert drafted.fixed > alone.fixed + 2 * card.parameters


def test_a_model_that_will_run_on_a_gpu_is_counted_against_the_gpus(tiny, monkeypatch):
    monkeypatch.setattr(memory, "_gpus", lambda: [10**10] * 2)
    on_two, on_one = (memory.need_of(EngineConfig(tp=tp), read_card(tiny)) for tp in (2, 1))
    assert on_two.least == on_one.least / 2
    assert memory.need_of(EngineConfig(), read_card(tiny)).on_gpu
    assert not memory.need_of(EngineConfig(device="cpu"), read_card(tiny)).on_gpu
    assert memory.free_bytes(on_gpu=True, low_memory_mb=256) == 9e9
