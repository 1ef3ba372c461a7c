"""The prompt for a gap in a file, against transformers' tokenizers, and the limits on the answer's lines."""

import json
from dataclasses import replace

import pytest
from tokenizers import processors
from transformers import CodeLlamaTokenizer, PreTrainedTokenizerFast

from support.checkpoints import (
    INFILL_TOKENS,
    QWEN_TOKENIZER,
    copy_checkpoint,
    edit_json,
    make_agent_tokenizer,
    make_tokenizer,
)
from support.gguf_files import write_gguf
from support.stand_ins import MODEL, kv_pages
from vsgl import InvalidRequestError, SamplingParams
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.infill import infill_tokens
from vsgl.protocol import calls
from vsgl.protocol.calls import Infill, SourceFile
from vsgl.protocol.codec import decode, encode
from vsgl.protocol.messages import CacheSpec, DiffusionInfo
from vsgl.runtime.config import EngineConfig
from vsgl.tokenizer_proc.inputs.processor import InputProcessor
from vsgl.tokenizer_proc.line_limits import LineLimits

LARGE = replace(MODEL, vocab_size=152_000, context_length=1000, caches=kv_pages(100))
SMALL = replace(LARGE, context_length=200)
PREFIX, SUFFIX = "def hello(world):\n    the fox = ", ")\n    return '\u6771\u4eac'  # <think>\n"
FILES = [SourceFile("a.py", "the lazy dog\n"), SourceFile("b/c.py", "the quick fox\n")]
REPOSITORY = "<|repo_name|>myproject\n<|file_sep|>a.py\nthe lazy dog\n<|file_sep|>b/c.py\nthe quick fox\n"
QWEN_PROMPT = f"<|fim_prefix|>{PREFIX}<|fim_suffix|>{SUFFIX}<|fim_middle|>"
DEEPSEEK = [f"<\uff5cfim\u2581{name}\uff5c>" for name in ("begin", "hole", "end")]


def with_tokenizer(tiny, folder, tokenizer):
    tokenizer.save_pretrained(copy_checkpoint(tiny, folder))
    return InputProcessor(Checkpoint(folder), EngineConfig())


def process(inputs, infill, model=LARGE, **params):
    call = decode(encode(calls.Generate("", infill, SamplingParams(**params))), calls.Call)
    return inputs.process(call, model)


@pytest.fixture(scope="module")
def original():
    return make_agent_tokenizer()


@pytest.fixture(scope="module")
def inputs(tiny, tmp_path_factory, original):
    return with_tokenizer(tiny, tmp_path_factory.mktemp("infill"), original)


@pytest.mark.parametrize("is_published", [False, True])
def test_qwens_prompt_and_stops(tiny, tmp_path, original, inputs, is_published):
    if is_published:
        if not QWEN_TOKENIZER.exists():
            pytest.skip("needs Qwen3's tokenizer")
        inputs = InputProcessor(
            Checkpoint(copy_checkpoint(QWEN_TOKENIZER, copy_checkpoint(tiny, tmp_path))), inputs.config
        )
        original = PreTrainedTokenizerFast.from_pretrained(QWEN_TOKENIZER)
    request = process(inputs, Infill(PREFIX, SUFFIX))
    assert list(request.ids) == original.encode(QWEN_PROMPT) and request.text == QWEN_PROMPT
    assert set(original.convert_tokens_to_ids([*INFILL_TOKENS, "<|endoftext|>"])) <= set(request.sampling.stop_ids)
    in_repository = original.encode(f"{REPOSITORY}<|file_sep|>filename\n{QWEN_PROMPT}")
    assert inputs.tokenize(calls.Tokenize(Infill(PREFIX, SUFFIX, FILES)), LARGE).token_ids == in_repository

    spelled = "".join([*INFILL_TOKENS, "<|endoftext|>", "<|im_end|>"])
    request = process(inputs, Infill(spelled, spelled, [SourceFile(spelled, spelled)]))
    markers = [
        name for name in original.convert_ids_to_tokens(list(request.ids)) if name in original.added_tokens_encoder
    ]
    assert markers == [
        f"<|{name}|>" for name in ["repo_name", "file_sep", "file_sep", "fim_prefix", "fim_suffix", "fim_middle"]
    ]
    assert request.text.count(spelled) == 4


@pytest.mark.parametrize(
    ("tokens", "written"),
    [
        (["<fim_prefix>", "<fim_suffix>", "<fim_middle>"], "<fim_prefix>{prefix}<fim_suffix>{suffix}<fim_middle>"),
        (DEEPSEEK, "{prefix}".join(DEEPSEEK[:2]) + "{suffix}" + DEEPSEEK[2]),
        (["[PREFIX]", "[MIDDLE]", "[SUFFIX]"], "[SUFFIX]{suffix}[PREFIX]{prefix}"),
    ],
    ids=["granite", "deepseek", "codestral"],
)
def test_other_families_have_their_own_order_after_their_bos(tiny, tmp_path, tokens, written):
    original = make_tokenizer()
    original.add_tokens(tokens)
    with_bos = processors.TemplateProcessing(single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)])
    original.backend_tokenizer.post_processor = with_bos
    inputs = with_tokenizer(tiny, tmp_path, original)
    ids = list(process(inputs, Infill(PREFIX, SUFFIX)).ids)
    assert ids == original.encode(written.format(prefix=PREFIX, suffix=SUFFIX)) and ids[0] == 1
    one_file = written.format(prefix=f"the lazy dog\n\n\nthe quick fox\n\n\n{PREFIX}", suffix=SUFFIX)
    assert process(inputs, Infill(PREFIX, SUFFIX, FILES)).text == f"<|im_start|>{one_file}"


def test_code_llamas_prefix_starts_with_a_space_and_its_suffix_does_not(tiny, tmp_path):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "\u2581", *"abc", "\u2581a"]
    original = CodeLlamaTokenizer({piece: index for index, piece in enumerate(pieces)}, [("\u2581", "a")])
    request = process(with_tokenizer(tiny, tmp_path, original), Infill("ab", "a c"))
    names = ["<s>", "_<PRE>", "_a", "b", "_<SUF>", "a", "_", "c", "_<MID>"]
    assert original.convert_ids_to_tokens(list(request.ids)) == [name.replace("_", "\u2581") for name in names]
    assert original.eot_id in request.sampling.stop_ids


def test_the_tokens_are_found_in_a_folder_and_in_a_gguf_file(tiny, tmp_path, original):
    assert infill_tokens(Checkpoint(tiny)) is None
    folder = copy_checkpoint(tiny, tmp_path / "folder")
    original.save_pretrained(folder)
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=None)
    found = infill_tokens(Checkpoint(folder))
    assert [found.prefix, found.middle, found.suffix] == original.convert_tokens_to_ids(INFILL_TOKENS[:3])

    saved = json.loads((folder / "tokenizer.json").read_text())
    saved["model"]["vocab"] |= original.added_tokens_encoder  # A GGUF file has all its tokens in one list.
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    checkpoint = Checkpoint(write_gguf(folder, tmp_path / "model.gguf", {"": "F32"}))
    assert infill_tokens(checkpoint) == found
    checkpoint.write_small_files(folder)
    request = process(InputProcessor(Checkpoint(folder), EngineConfig()), Infill(PREFIX, "<|fim_pad|>"))
    assert list(request.ids) == [
        found.prefix,
        *original.encode(PREFIX),
        found.suffix,
        *make_tokenizer().encode("<|fim_pad|>"),
        found.middle,
    ]

    edit_json(folder / "config.json", model_type="sdar")
    assert infill_tokens(Checkpoint(folder)) is None


def test_a_model_that_cannot_fill_in_says_why(tiny, inputs):
    gap = Infill(PREFIX, SUFFIX)
    with pytest.raises(InvalidRequestError, match="no fill-in-the-middle tokens"):
        process(InputProcessor(Checkpoint(tiny), EngineConfig()), gap)
    with pytest.raises(InvalidRequestError, match="no fill-in-the-middle tokens"):
        process(inputs, gap, replace(LARGE, vocab_size=300))
    with pytest.raises(InvalidRequestError, match="this is a diffusion model"):
        process(inputs, gap, replace(LARGE, diffusion=DiffusionInfo(5, False, 4, [])))


@pytest.mark.parametrize("repeats", [100, 1_000_000])
def test_a_prompt_that_is_too_long_is_refused_unless_it_may_be_cut(inputs, repeats):
    with pytest.raises(InvalidRequestError, match="prompt is too long"):
        process(inputs, Infill("", "", [SourceFile("a", "a b " * repeats)]), SMALL)


@pytest.mark.parametrize(
    ("lengths", "max_tokens", "kept"),
    [
        ((500_000, 500_000), 20, (133, 44)),
        ((500, 10), 20, (167, 10)),
        ((10, 500), 20, (10, 167)),
        ((170, 10), 20, (167, 10)),
        ((167, 10), 20, (167, 10)),
        ((500, 0), None, (147, 0)),
        ((500, 0), 9999, (147, 0)),
    ],
)
def test_a_cut_keeps_what_is_nearest_to_the_gap_and_room_for_the_answer(inputs, lengths, max_tokens, kept):
    prefix, suffix = (("0123456789" * 50_000)[:length] for length in lengths)  # Each digit is a token.
    request = process(inputs, Infill(prefix, suffix, truncate=True), SMALL, max_tokens=max_tokens)
    assert request.text == f"<|fim_prefix|>{prefix[-kept[0] :]}<|fim_suffix|>{suffix[: kept[1]]}<|fim_middle|>"
    assert request.truncated == (lengths != kept)


def test_a_cut_drops_whole_files_and_the_oldest_first(inputs):
    files = [SourceFile("old", "1"), SourceFile("long", "2" * 100), *FILES]
    request = process(inputs, Infill(PREFIX, SUFFIX, files, truncate=True), SMALL)
    assert request.truncated and request.text == f"{REPOSITORY}<|file_sep|>filename\n{QWEN_PROMPT}"
    request = process(inputs, Infill("1" * 140, "", files, truncate=True), SMALL)
    assert request.truncated and request.text.startswith("<|fim_prefix|>")


def test_a_hybrid_keeps_its_state_where_the_other_files_end(inputs):
    hybrid = replace(LARGE, caches=(*LARGE.caches, CacheSpec("state", 9)))
    request = process(inputs, Infill(PREFIX, SUFFIX, FILES), hybrid)
    assert set(request.task.turn_ends) == {list(request.ids).index(inputs.infill.tokens.prefix) + 1}


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("a\n  b\n\t\tc\n   d", None),
        ("a\n  b\n c\n  d", "a\n  b\n "),
        ("a\nb", "a\n"),
        ("a\n\n  b", "a\n"),
        ("\n  \n  b\n ", None),
    ],
)
def test_an_answer_ends_at_a_line_with_too_little_indentation_wherever_its_tokens_are_cut(text, kept):
    for size in range(1, len(text) + 1):
        limits = LineLimits(min_indent=2)
        pieces = [limits.push(text[at : at + size]) for at in range(0, len(text), size) if not limits.reached]
        assert ("".join(pieces), limits.reached) == (kept or text, kept is not None)


def test_time_runs_from_the_first_token_and_ends_an_answer_only_with_a_line():
    limits = LineLimits(seconds=1, clock=iter([50, 50.5, 52, 53]).__next__)
    assert [(limits.push(piece), limits.reached) for piece in ("a\n", "b\n", "c", ";\n")] == [
        ("a\n", False),
        ("b\n", False),
        ("c", False),
        (";\n", True),
    ]
