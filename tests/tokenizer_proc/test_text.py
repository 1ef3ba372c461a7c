import json
from itertools import pairwise

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from support.checkpoints import QWEN_TOKENIZER, ROWS, copy_checkpoint, edit_json
from support.stand_ins import MODEL
from vsgl import InvalidRequestError, ModelLoadError, SamplingParams
from vsgl.api.completions.logprobs import CompletionLogprobs, chat_logprobs
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.protocol.calls import Chat, Generate
from vsgl.runtime.config import EngineConfig
from vsgl.tokenizer_proc.detokenizer import MAX_WINDOW, Detokenizer, StopStrings
from vsgl.tokenizer_proc.inputs.processor import InputProcessor
from vsgl.tokenizer_proc.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def byte_level(tiny):
    return Tokenizer(Checkpoint(tiny))


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """As in Llama 2: a leading space is dropped, and unknown characters fall back to byte tokens."""
    pieces = ["▁", "a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, [], byte_fallback=True))
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    folder = tmp_path_factory.mktemp("sentencepiece")
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    return Tokenizer(Checkpoint(folder))


@pytest.fixture(scope="module")
def qwen():
    if not QWEN_TOKENIZER.exists():
        pytest.skip("Qwen3's tokenizer is not at hand")
    return Tokenizer(Checkpoint(QWEN_TOKENIZER))


def pieces(tokenizer, prompt, tokens):
    detokenizer = Detokenizer(tokenizer, prompt)
    result = [detokenizer.push(token) for token in tokens]
    assert len(detokenizer.window) < MAX_WINDOW
    return [*result, detokenizer.flush()]


@given(tokens=st.lists(st.integers(0, ROWS - 1), max_size=200), repeats=st.sampled_from([1, 1, 70]))
def test_pieces_of_any_tokens_join_to_the_whole_text(byte_level, hf_tokenizer, tokens, repeats):
    tokens = [token for token in tokens[: 200 // repeats] for _ in range(repeats)]
    assert "".join(pieces(byte_level, [70], tokens)) == hf_tokenizer.decode(tokens, skip_special_tokens=True)


def test_a_long_run_of_bytes_that_are_not_text_is_not_held_back(byte_level, hf_tokenizer):
    tokens = [hf_tokenizer.encode("語")[-1]] * 3 * MAX_WINDOW
    streamed = pieces(byte_level, [70], tokens)
    assert "".join(streamed) == hf_tokenizer.decode(tokens) and len(streamed[-1]) < MAX_WINDOW


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece", "qwen"])
@given(text=st.text("ab é語🫠", max_size=80))
def test_real_text_streams_in_whole_characters(request, kind, text):
    tokenizer = request.getfixturevalue(kind)
    streamed = pieces(tokenizer, tokenizer.encode("a b"), tokenizer.encode(text))
    assert "".join(streamed) == text and streamed[-1] == ""


@given(
    chunks=st.lists(st.text("abc", max_size=4), max_size=12),
    stops=st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
)
def test_a_stop_string_cuts_at_the_same_place_however_the_text_arrives(chunks, stops):
    text = "".join(chunks)
    cuts = [
        end - len(stop)
        for end in range(len(text) + 1)
        for stop in sorted(stops, key=len)[::-1]
        if text[:end].endswith(stop)
    ]
    matcher, released = StopStrings(stops), ""
    for chunk in chunks:
        released += "" if matcher.found else matcher.push(chunk)
    assert matcher.found in stops if cuts else matcher.found is None
    assert released + matcher.held == (text[: cuts[0]] if cuts else text)
    assert not matcher.held or any(stop.startswith(matcher.held) for stop in stops)


def test_qwen3s_template_gets_parts_and_the_developer_role(qwen):
    given = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    ]
    plain = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    expected = AutoTokenizer.from_pretrained(QWEN_TOKENIZER).apply_chat_template(
        plain, tokenize=False, add_generation_prompt=True, enable_thinking=False
    )
    assert qwen.template.render(Chat(given, {"enable_thinking": False})) == expected


def test_a_model_with_no_template_says_so(sentencepiece):
    with pytest.raises(InvalidRequestError, match="no chat template"):
        sentencepiece.template.render(Chat([{"role": "user", "content": "a"}]))


def test_what_is_unset_comes_from_the_generation_config(tiny, tmp_path):
    defaults = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "max_new_tokens": 9, "do_sample": True}
    edit_json(copy_checkpoint(tiny, tmp_path) / "generation_config.json", **defaults)
    sampling = (
        InputProcessor(Checkpoint(tmp_path), EngineConfig())
        .process(Generate("", "hello", SamplingParams(top_k=0)), MODEL)
        .sampling
    )
    assert (sampling.temperature, sampling.top_k, sampling.top_p, sampling.max_tokens) == (0.6, 0, 0.95, 9)
    edit_json(tmp_path / "generation_config.json", do_sample=False)
    assert (
        InputProcessor(Checkpoint(tmp_path), EngineConfig()).process(Generate("", "hello"), MODEL).sampling.temperature
        == 0
    )


def test_a_byte_token_of_sentencepiece_gives_its_byte(sentencepiece):
    assert [sentencepiece.logprob(token, 0).bytes for token in sentencepiece.encode("aé")] == [None, [0xC3], [0xA9]]


@pytest.mark.parametrize("prompt", ["the red fox", " the red fox"])
def test_sentencepiece_tokens_keep_their_spaces_and_their_offsets(tmp_path, prompt):
    names = ["<s>", "▁the", "▁red", "▁fox", "fox", "a", "▁"]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(name, -1.0) for name in names], 0))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Metaspace()
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>").save_pretrained(tmp_path)
    tokenizer = Tokenizer(Checkpoint(tmp_path))
    echoed, output = ([tokenizer.logprob(token, 0) for token in ids] for ids in (tokenizer.encode(prompt), [4, 3]))
    encoded = CompletionLogprobs(prompt).encode(echoed, output)
    assert encoded["tokens"] == ["<s>", " the", " red", " fox", "fox", " fox"]
    text = prompt + "".join(pieces(tokenizer, tokenizer.encode(prompt), [4, 3]))
    cut = [text[start:end] for start, end in pairwise([*encoded["text_offset"], len(text)])]
    assert cut == ["", prompt[:-8], " red", " fox", "fox", " fox"]
    assert [bytes(entry["bytes"]) for entry in chat_logprobs(output)["content"]] == [b"fox", b" fox"]


@pytest.mark.parametrize(
    ("file", "text", "named"),
    [
        ("generation_config.json", "{", r"generation_config\.json: Expecting"),
        ("generation_config.json", '{"top_p": 7}', r"generation_config\.json: top_p"),
        ("tokenizer.json", "{", "cannot load the tokenizer"),
        ("tokenizer.json", None, r"has no tokenizer\.json"),
    ],
)
def test_a_broken_file_is_named(tiny, tmp_path, file, text, named):
    path = copy_checkpoint(tiny, tmp_path) / file
    path.write_text(text) if text else path.unlink()
    with pytest.raises(ModelLoadError, match=named):
        InputProcessor(Checkpoint(tmp_path), EngineConfig())


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("tokenizer_config.json", {"eos_token": "<new>"}),
        ("tokenizer_config.json", {"added_tokens_decoder": {"999": {"content": "<new>", "special": True}}}),
        ("special_tokens_map.json", {"pad_token": "<new>"}),
        ("added_tokens.json", {"<new>": 999}),
    ],
)
def test_a_token_that_another_file_adds_is_read_as_transformers_reads_it(tiny, tmp_path, file, content):
    (copy_checkpoint(tiny, tmp_path) / file).write_text(json.dumps(content))
    ours, theirs = Tokenizer(Checkpoint(tmp_path)), PreTrainedTokenizerFast.from_pretrained(tmp_path)
    assert ours.encode("<new><|im_end|>") == theirs.encode("<new><|im_end|>") and len(ours.encode("<new>")) == 1
    assert ours.eos_id == theirs.eos_token_id
