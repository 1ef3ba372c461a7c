"""Images on a worker, against transformers: the tower, its pieces, and the decoder's inputs."""

import math
from dataclasses import replace
from itertools import pairwise
from unittest.mock import Mock

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from support.checkpoints import TINY, copy_checkpoint, edit_json, edit_tensors
from support.encoders import unsettle
from support.gguf_projectors import write_projector, write_seeing_gguf
from support.oracle import TOLERANCE, random_tokens
from support.vision import IMAGE_PAD, SIDE, TOWER, picture, reference_image_logits
from vsgl import ModelLoadError
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.kernels.batch import Batch
from vsgl.protocol.images import PIECE_PATCHES, Encoding, Image
from vsgl.protocol.messages import Row, Sampling, Step, Submit
from vsgl.qwen3.loader.encoder import load_tower
from vsgl.qwen3.sharding import SingleRank
from vsgl.runtime.config import EngineConfig
from vsgl.worker_proc.images import Images
from vsgl.worker_proc.startup import load_model, make_runner


def as_image(one, start, layers=TOWER["depth"], patches_per_token=4):
    rows, columns = one.height // SIDE, one.width // SIDE
    pieces = layers * math.ceil(rows * columns * patches_per_token / PIECE_PATCHES)
    return Image(start, rows, columns, str(start), pieces, 1.0, np.asarray(one).transpose(2, 0, 1).tobytes())


def load(folder, **settings):
    checkpoint = Checkpoint(folder)
    model, _ = load_model(EngineConfig(device="cpu", **{"dtype": "float32"} | settings), checkpoint)
    return model, Images(checkpoint, model.kernels, SingleRank())


@torch.inference_mode()
def our_logits(folder, tokens, images, cuts, **settings):
    model, held = load(folder, **settings)
    held.update(Step(joined=[Submit(0, tokens, Sampling(0, 0), images=tuple(images))]))
    for image in images:
        assert not held.encode(0, Encoding(image, 0, image.pieces)).error
    cache, states = model.new_cache(40), model.new_states(1)
    slots = dict.fromkeys([*cuts, len(tokens)], 0)
    rows = [Row(0, "prefill", a, tokens[a:b], list(range(40)), True, states=slots) for a, b in pairwise(slots)]
    hidden = [model.forward(Batch.of([row]), cache, states, images=held.inputs([row])) for row in rows]
    return model.logits(torch.cat(hidden))


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_two_images_cut_by_chunks_give_transformers_logits(tiny_seeing, backend):
    pictures = [picture(7 * SIDE, 3 * SIDE), picture(13 * SIDE, 23 * SIDE, seed=1)]  # The second has two blocks.
    tokens = [*random_tokens(5, 0), *[IMAGE_PAD] * 21, *random_tokens(9, 1), *[IMAGE_PAD] * 299, *random_tokens(8, 2)]
    images = [as_image(pictures[0], 5), as_image(pictures[1], 35)]
    logits = our_logits(tiny_seeing, tokens, images, [0, 3, 11, 40, 334, 340, 341], backend=backend)
    torch.testing.assert_close(logits, reference_image_logits(tiny_seeing, tokens, pictures), atol=TOLERANCE, rtol=0)


@torch.inference_mode()
def test_images_whose_pieces_take_turns_have_the_bits_that_they_have_alone(tiny_seeing):
    _, held = load(tiny_seeing, dtype="auto", quantization="int4")
    images = [as_image(picture(side * SIDE, 17 * SIDE, seed=side), side) for side in (16, 19)]
    for image in images:
        held.encode(0, Encoding(image, 0, image.pieces))
    alone = dict(held.embeddings)
    held.update(Step(dropped_images=list(alone)))
    for piece in range(images[0].pieces):
        assert not held.embeddings
        for request_id, image in enumerate(images):
            held.encode(request_id, Encoding(replace(image, pixels=b"") if piece else image, piece, piece + 1))
    assert all(torch.equal(held.embeddings[digest], alone[digest]) for digest in alone) and not held.unfinished


@pytest.mark.parametrize("layout", ["llama.cpp", "swapped", "ollama"])
def test_a_gguf_model_with_its_projector_gives_transformers_logits(tiny_seeing, tmp_path, layout):
    path = write_seeing_gguf(tiny_seeing, tmp_path / "tiny-F32.gguf", with_tower=layout == "ollama")
    if layout != "ollama":
        write_projector(tiny_seeing, tmp_path / "mmproj-BF16.gguf", is_swapped=layout == "swapped")
    one = picture(7 * SIDE, 3 * SIDE)
    tokens = [*random_tokens(5, 0), *[IMAGE_PAD] * 21, *random_tokens(9, 1)]
    logits = our_logits(path, tokens, [as_image(one, 5)], [0, 11])
    torch.testing.assert_close(logits, reference_image_logits(tiny_seeing, tokens, [one]), atol=TOLERANCE, rtol=0)


def test_a_quantised_projector_gives_the_logits_of_the_floats_that_it_stands_for(tiny_seeing, tmp_path):
    quantized = write_projector(tiny_seeing, tmp_path / "mmproj-Q8_0.gguf", "Q8_0")
    floats = {one.name: gguf.dequantize(one.data, one.tensor_type) for one in gguf.GGUFReader(quantized).tensors}
    path = write_seeing_gguf(tiny_seeing, tmp_path / "tiny-F32.gguf")
    inputs = ([*random_tokens(5, 0), *[IMAGE_PAD] * 21], [as_image(picture(7 * SIDE, 3 * SIDE), 5)], [0])
    logits = our_logits(path, *inputs)
    write_projector(tiny_seeing, tmp_path / "mmproj-F32.gguf", "F32", tensors=floats)  # This one is then preferred.
    torch.testing.assert_close(logits, our_logits(path, *inputs), atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("as_gguf", [False, True])
def test_smolvlms_layout_gives_transformers_logits(tmp_path, as_gguf):
    torch.manual_seed(0)
    tower = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "idefics3",
        text_config=TINY | {"model_type": "llama", "pad_token_id": 0},
        vision_config=tower | {"image_size": 32, "patch_size": 2, "initializer_range": 0.15},
        scale_factor=4,
        image_token_id=IMAGE_PAD,
        pad_token_id=0,
    )
    model = AutoModelForImageTextToText.from_config(config).eval()
    unsettle(model)
    model.save_pretrained(path := tmp_path)
    if as_gguf:
        path = write_seeing_gguf(tmp_path, tmp_path / "tiny-F32.gguf")
        write_projector(tmp_path, tmp_path / "mmproj-tiny-F32.gguf", "F32")
    tile = picture(32, 32)
    tokens = [*random_tokens(5, 0), *[IMAGE_PAD] * 16, *random_tokens(9, 1)]
    pixels = torch.from_numpy(np.array(tile)).permute(2, 0, 1)[None, None] / 127.5 - 1
    expected = model(torch.tensor([tokens]), pixel_values=pixels).logits[0]
    logits = our_logits(path, tokens, [as_image(tile, 5, layers=2, patches_per_token=16)], [0, 9])
    torch.testing.assert_close(logits, expected, atol=TOLERANCE, rtol=0)
    edit_json(tmp_path / "config.json", scale_factor=3)
    assert "no multiple of patch_size" in Checkpoint(tmp_path).warnings[0]


def test_a_tower_with_fewer_heads_than_ranks_is_refused(tiny_seeing):
    checkpoint = Checkpoint(tiny_seeing)
    with pytest.raises(ModelLoadError, match="--tp is 99, but the vision tower has"):
        load_tower(checkpoint, checkpoint.vision, None, Mock(size=99))


def test_the_tower_is_read_only_for_an_image_and_a_fault_in_it_fails_only_that(tiny_seeing, tmp_path):
    edit_tensors(copy_checkpoint(tiny_seeing, tmp_path), {"model.visual.blocks.1.norm1.bias": None})
    _, held = load(tmp_path)
    image = as_image(picture(16, 16), 0)
    assert "has no tensor model.visual.blocks.1.norm1.bias" in held.encode(0, Encoding(image, 0, 1)).error.message


def test_an_image_that_runs_out_of_memory_fails_alone_and_another_fault_is_raised(tiny_seeing, monkeypatch):
    config = EngineConfig(device="cpu", kv_cache_tokens=64)
    runner = make_runner(*load_model(config, Checkpoint(tiny_seeing)), config)
    runner.images = Images(Checkpoint(tiny_seeing), runner.model.kernels, SingleRank())
    step = Step([Row(0, "encode", 0, [], [], False, encoding=Encoding(as_image(picture(16, 16), 0), 0, 1))])
    monkeypatch.setattr(Images, "encode", Mock(side_effect=[MemoryError(), RuntimeError("a bug")]))
    result = runner.run(step)
    assert not result.out_of_memory and "use a lower detail" in result.progress[0].error.message
    with pytest.raises(RuntimeError, match="a bug"):
        runner.run(step)


@pytest.mark.parametrize(
    ("tower", "reason"),
    [({"deepstack_visual_indexes": [1]}, "deepstack_visual_indexes [1]"), ({"hidden_act": "relu"}, "hidden_act")],
)
def test_a_tower_that_cannot_run_costs_only_the_images(tiny_seeing, tmp_path, tower, reason):
    edit_json(copy_checkpoint(tiny_seeing, tmp_path) / "config.json", vision_config=TOWER | tower)
    checkpoint = Checkpoint(tmp_path)
    assert checkpoint.vision is None and reason in checkpoint.warnings[0]


def test_a_copy_without_the_towers_tensors_has_no_vision(tiny_seeing, tmp_path):
    edit_tensors(copy_checkpoint(tiny_seeing, tmp_path), {"model.visual.patch_embed.proj.weight": None})
    assert Checkpoint(tmp_path).vision is None and Checkpoint(tiny_seeing).vision
