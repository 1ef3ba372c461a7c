"""Which projector a GGUF model gets, what is refused, and how a projector is pinned."""

import shutil
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

from support.gguf_projectors import write_projector, write_seeing_gguf
from support.servers import Launched
from support.vision import IMAGE_PAD, PROCESSOR, image_part, picture
from vsgl import ModelLoadError
from vsgl.checkpoint.card import read_card
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.digests import digest_of_files, digest_of_samples
from vsgl.checkpoint.formats.gguf_file_names import projectors_of
from vsgl.checkpoint.formats.gguf_projector_search import files_beside
from vsgl.launcher.pinning import pin_checkpoints
from vsgl.runtime.child import ChildArgs
from vsgl.runtime.config import EngineConfig

ONES = np.ones(64, np.float32)


@pytest.fixture(scope="module")
def source(tiny_seeing, tmp_path_factory):
    path = tmp_path_factory.mktemp("seeing-gguf") / "model.gguf"
    return write_seeing_gguf(tiny_seeing, path, metadata={"general.name": "Tiny 1B"})


@pytest.fixture
def model(source, tmp_path):
    return shutil.copyfile(source, tmp_path / "Tiny-1B-F32.gguf")


@pytest.mark.parametrize(
    ("model", "others", "expected"),
    [
        ("A-9B-UD-Q4_K_XL.gguf", "A-9B-Q8_0 mmproj-F32 mmproj-F16 mmproj-BF16", "mmproj-BF16 mmproj-F16 mmproj-F32"),
        ("BF16/A-BF16-00001-of-00002.gguf", "A-MXFP4_MOE mmproj-model-f16", "mmproj-model-f16"),
        ("A.i1-Q4_K_M.gguf", "A.mmproj-Q8_0 A.mmproj-fp16", "A.mmproj-fp16 A.mmproj-Q8_0"),
        ("A-9B-Q4_0.gguf", "B-9B-Q4_0 mmproj-B-9B-BF16 mmproj-a-9b-Q8_0 mmproj-F16", "mmproj-a-9b-Q8_0"),
        ("A3.5-27B-Q4_0.gguf", "A3.6-27B-Q4_0 mmproj-F16", ""),
        ("A3.5-27B-Q4_0.gguf", "mmproj-A3.6-27B-F16 mmproj-A3.5-27B-Base-F16", ""),
        ("ggml-model-Q4_0.gguf", "B-Q4_0 mmproj-F16", ""),
        ("small/A-Q4_0.gguf", "small/mmproj-F16 large/B-Q4_0 large/mmproj-BF16", "small/mmproj-F16"),
    ],
)
def test_names_give_a_model_only_the_projectors_that_are_certain(model, others, expected):
    files = [model, *(f"{name}.gguf" for name in others.split())]
    assert projectors_of(model, files) == [f"{name}.gguf" for name in expected.split()]


def test_the_header_gives_the_tower_that_the_folder_has(model, tiny_seeing):
    projector = write_projector(tiny_seeing, model.with_name("mmproj-F16.gguf"), metadata={"general.name": "tiny-1b"})
    ours, folder = Checkpoint(model), Checkpoint(tiny_seeing)
    assert replace(ours.vision, processor={}) == replace(folder.vision, processor={})
    assert ours.vision.image_token_id == IMAGE_PAD and ours.spec.mrope_section == folder.spec.mrope_section
    for key in ("size", "patch_size", "merge_size", "image_mean", "image_std"):
        assert ours.vision.processor[key] == PROCESSOR[key]
    assert str(projector) in ours.projector.note and Checkpoint(model, "none").vision is None


def test_a_model_in_its_types_folder_finds_the_best_projector_that_is_whole(source, tiny_seeing, tmp_path):
    (tmp_path / "F32").mkdir()
    model = shutil.copyfile(source, tmp_path / "F32/Tiny-F32.gguf")
    (tmp_path / "mmproj-BF16.gguf").write_bytes(b"GGUF")
    for kind in ("F16", "Q8_0"):
        write_projector(tiny_seeing, tmp_path / f"mmproj-{kind}.gguf", kind)
    assert Checkpoint(model).projector.path == tmp_path / "mmproj-F16.gguf"


def test_the_note_says_why_no_projector_was_taken(model, tiny_seeing, tiny_gguf):
    assert "there is no mmproj file beside" in Checkpoint(model).projector.note
    assert Checkpoint(tiny_gguf).projector.note is None
    projector = write_projector(tiny_seeing, model.with_name("mmproj-F16.gguf"), metadata={"general.name": "Tiny2 1B"})
    assert "it was made for 'Tiny2 1B', but the model is 'Tiny 1B'" in Checkpoint(model).projector.note
    model.with_name("Other-Q8_0.gguf").touch()
    assert "do not show that mmproj-F16.gguf is this model's" in Checkpoint(model).projector.note
    assert Checkpoint(model).vision is None and Checkpoint(model, str(projector)).vision


def test_a_folder_that_cannot_be_listed_has_no_files(tmp_path):
    assert files_beside(tmp_path / "absent/model.gguf") == (tmp_path / "absent", [])


@pytest.mark.parametrize(
    ("metadata", "tensors", "reason"),
    [
        ({"clip.projector_type": "gemma3"}, {}, "its type is 'gemma3', but with a qwen35 model vsgl runs only qwen3vl"),
        ({"clip.use_gelu": None}, {}, "activation is not GELU"),
        ({"clip.vision.patch_size": None}, {}, "has no 'clip.vision.patch_size'"),
        ({"clip.vision.block_count": 2}, {}, "the tensor 'v.blk.2."),
        ({"clip.vision.image_std": [0.5]}, {}, "must each have three numbers"),
        ({}, {"v.deepstack.1.norm.weight": ONES}, "the tensor 'v.deepstack.1.norm.weight'"),
        ({}, {"v.class_embd": ONES}, "the tensor 'v.class_embd'"),
        ({}, {"mm.2.weight": np.ones((8, 256), np.float32)}, "hidden size is 8, but this model's is 96"),
    ],
)
def test_a_projector_that_does_not_fit_is_refused_if_named_and_else_costs_only_the_images(
    model, tiny_seeing, metadata, tensors, reason
):
    projector = write_projector(tiny_seeing, model.with_name("mmproj-F16.gguf"), "F16", metadata, tensors)
    with pytest.raises(ModelLoadError) as refusal:
        read_card(model, mmproj=str(projector))
    assert str(projector) in str(refusal.value) and reason in str(refusal.value)
    assert read_card(model).vision is None and reason in Checkpoint(model).projector.note


def test_the_flag_is_refused_with_files_of_the_wrong_kind(model, source, tiny_seeing, tiny_gguf, tmp_path):
    projector = write_projector(tiny_seeing, tmp_path / "mmproj.gguf")
    blind = write_seeing_gguf(tiny_seeing, tmp_path / "blind.gguf", metadata={"tokenizer.ggml.tokens": ["a"]})
    for path, flag, reason in [
        (tiny_seeing, projector, "--mmproj is for a GGUF model"),
        (tiny_gguf, projector, "vsgl runs no vision tower with a qwen3 model"),
        (blind, projector, "image_pad.>, which this model lacks"),
        (model, source, "that is not a vision projector"),
        (model, model, "that is not a vision projector"),
        (model, tmp_path / "absent.gguf", "cannot read .*absent.gguf"),
    ]:
        with pytest.raises(ModelLoadError, match=reason):
            read_card(path, mmproj=str(flag))


def test_a_quantised_projector_does_not_change_how_the_model_runs(model, tiny_seeing):
    alone = read_card(model)
    write_projector(tiny_seeing, model.with_name("mmproj-Q8_0.gguf"), "Q8_0")
    card = read_card(model)
    assert card.vision and not Checkpoint(model).format.is_quantized
    assert replace(card.spec, vision=None) == alone.spec
    assert (card.weight_type, card.gguf_held_bytes) == (alone.weight_type, alone.gguf_held_bytes)


@pytest.fixture
def pin(tmp_path):
    """Gives the pinned model, and the same file pinned as its draft model."""
    with ExitStack() as held:

        def pinned(path, **settings):
            args = ChildArgs(EngineConfig(**settings), str(path), "", str(tmp_path), draft_checkpoint=str(path))
            args = pin_checkpoints(args, held)
            return Checkpoint(args.checkpoint), Checkpoint(args.draft_checkpoint)

        yield pinned


def test_a_pinned_projector_outlasts_its_file_and_is_in_the_fingerprint(model, tiny_seeing, tmp_path, pin):
    (tmp_path / "elsewhere").mkdir()
    projector = write_projector(tiny_seeing, tmp_path / "elsewhere" / model.name)
    expected = Checkpoint(model, str(projector)).vision
    served, draft = pin(model, mmproj=projector)
    projector.unlink()
    assert served.vision == expected and draft.vision is None
    assert served.origin_of_tensor("vision.norm.weight") == projector
    assert all(digest(served) != digest(draft) for digest in (digest_of_files, digest_of_samples))


def test_writing_into_a_pinned_projector_is_noticed(model, tiny_seeing, pin):
    projector = write_projector(tiny_seeing, model.with_name("mmproj-F16.gguf"))
    served, draft = pin(model)
    projector.write_bytes(b"other")
    draft.check_unchanged()
    with pytest.raises(ModelLoadError, match=r"mmproj-F16\.gguf has been overwritten"):
        served.check_unchanged()


def test_a_tower_within_the_models_file_is_pinned_with_it(tiny_seeing, tmp_path, pin):
    served, draft = pin(write_seeing_gguf(tiny_seeing, tmp_path / "sha256-0a1b", with_tower=True))
    assert served.vision and draft.vision is None and served.format.shards == ["sha256-0a1b"]


@pytest.mark.slow
def test_a_server_of_a_gguf_model_answers_about_an_image_as_that_of_the_folder_does(model, tiny_seeing, seeing):
    write_projector(tiny_seeing, model.with_name("mmproj-BF16.gguf"))
    messages = [{"role": "user", "content": [image_part(picture(61, 37)), {"type": "text", "text": "hello"}]}]
    with Launched(model, "--dtype", "float32", "--threads", 1) as server:
        ours, expected = (
            one.chat(messages=messages, temperature=0, max_tokens=12)[1] for one in (server.ready(), seeing)
        )
    assert ours["choices"] == expected["choices"]
    assert ours["usage"]["prompt_tokens"] == expected["usage"]["prompt_tokens"]
