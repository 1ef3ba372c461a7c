"""Which sampling defaults a checkpoint gets, and what the log says of them."""

import json
import logging

import pytest

from support.checkpoints import write_reranker
from support.gguf_files import write_gguf
from vsgl import ModelLoadError, SamplingParams
from vsgl.launcher.preflight import find_checkpoint
from vsgl.runtime.config import EngineConfig

QWEN3 = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}


@pytest.fixture
def start(tiny, tmp_path, caplog):
    """Gives the defaults and the log's line, for a folder with this generation config or for another model."""
    caplog.set_level(logging.INFO, "vsgl")

    def start(generation=None, model=tmp_path, model_type="qwen3", **settings):
        config = json.loads((tiny / "config.json").read_text()) | {"model_type": model_type}
        (tmp_path / "config.json").write_text(json.dumps(config))
        if generation is not None:
            (tmp_path / "generation_config.json").write_text(json.dumps(generation))
        return find_checkpoint(EngineConfig(model=str(model), **settings)).sampling_defaults, caplog.messages[-1]

    return start


@pytest.mark.parametrize(
    ("model_type", "generation", "expected"),
    [
        ("qwen3", None, QWEN3),
        ("qwen3_moe", {"eos_token_id": 2, "top_k": None}, QWEN3),
        ("qwen3_5_text", None, QWEN3 | {"temperature": 1.0}),
        ("qwen2", None, {"temperature": 0.7, "top_k": 20, "top_p": 0.8}),
        ("llama", None, {}),
        ("qwen3", {"temperature": 0.9}, {"temperature": 0.9}),
        ("qwen3", {"do_sample": False}, {"temperature": 0}),
        ("qwen3", {"presence_penalty": 1.5, "max_new_tokens": 9}, QWEN3 | {"presence_penalty": 1.5, "max_tokens": 9}),
    ],
)
def test_a_file_with_no_settings_gets_its_familys(start, model_type, generation, expected):
    assert start(generation, model_type=model_type)[0] == SamplingParams(**expected)


def test_the_log_says_where_each_value_came_from(start):
    assert start(model_type="llama")[1] == "sampling defaults: none, so temperature 1 over the whole vocabulary"
    assert start({"repetition_penalty": 1.1}, sampling_defaults={"top_k": 5})[1] == (
        "sampling defaults: temperature 0.6, top_p 0.95 from Qwen3's published settings; "
        "top_k 5 from --sampling-defaults; repetition_penalty 1.1 from generation_config.json"
    )


def test_a_gguf_file_gets_its_own_settings_or_its_familys(start, tiny, tmp_path):
    assert start(model=write_gguf(tiny, tmp_path / "a.gguf", {"": "F16"}))[0] == SamplingParams(**QWEN3)
    own = write_gguf(tiny, tmp_path / "b.gguf", {"": "F16"}, {"general.sampling.temp": 0.3})
    assert start(model=own) == (
        SamplingParams(temperature=0.3),
        "sampling defaults: temperature 0.3 from the GGUF header",
    )
    with pytest.raises(ModelLoadError, match="asks for mirostat"):
        start(model=write_gguf(tiny, tmp_path / "c.gguf", {"": "F16"}, {"general.sampling.mirostat": 2}))


def test_a_sampler_that_vsgl_lacks_is_refused_unless_the_flag_takes_over(start):
    assert start({"num_beams": 1, "typical_p": 1.0, "suppress_tokens": [], "top_h": None})[0] == SamplingParams(**QWEN3)
    generation = {"no_repeat_ngram_size": 3, "bad_words_ids": [[5]]}
    with pytest.raises(ModelLoadError, match=r"asks for no_repeat_ngram_size, bad_words_ids, .* --sampling-defaults"):
        start(generation)
    assert start(generation, sampling_defaults="{}")[0] == SamplingParams(**QWEN3)


def test_nothing_is_said_of_sampling_for_a_reranker(tmp_path, caplog):
    caplog.set_level(logging.INFO, "vsgl")
    find_checkpoint(EngineConfig(model=str(write_reranker(tmp_path))))
    assert "sampling" not in caplog.text
