"""Tiny GGUF files of encoders, written by the `gguf` package in the layout of llama.cpp's converter."""

import json
from base64 import b64decode

import gguf
from safetensors.numpy import load_file

from support.gguf_files import Type, random_blocks

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = range(1, 6)
POOLING_TYPES = {"mean": 1, "cls": 2}


def write_encoder_gguf(folder, path, types=None, metadata=None, tensors=None):
    """Convert what `write_encoder` has saved. A key or a tensor that is given as None is left out.

    `types` has the type of a matrix by its name, such as `ffn_up`, or else under "". A K type gets random blocks.
    """
    config = json.loads((folder / "config.json").read_text())
    architecture = "nomic-bert" if config["model_type"] == "nomic_bert" else "bert"
    first_position = config["pad_token_id"] + 1 if "roberta" in config["model_type"] else 0
    keys = {f"{architecture}.{key}": value for key, value in _config_keys(folder, config, first_position).items()}
    keys |= tokenizer_keys(json.loads((folder / "tokenizer.json").read_text()), config["type_vocab_size"])
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (keys | (metadata or {})).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    saved = load_file(folder / "model.safetensors")
    converted = {new: saved[old] for new, old in stored_names(folder).items()}
    if first_position:
        converted["position_embd.weight"] = converted["position_embd.weight"][first_position:]
    for seed, (name, weight) in enumerate((converted | (tensors or {})).items()):
        if weight is None:
            continue
        stays_float = not types or weight.ndim == 1 or name.startswith(("position_embd", "token_types"))
        kind = "F32" if stays_float else types.get(name.split(".")[-2], types[""])
        data = random_blocks(kind, weight.shape, seed) if kind.endswith("_K") else gguf.quantize(weight, Type[kind])
        writer.add_tensor(name, data, raw_dtype=Type[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def stored_names(folder):
    """Each tensor's name in the folder, by its name in GGUF. The converter drops BERT's pooler."""
    config = json.loads((folder / "config.json").read_text())
    architecture = gguf.MODEL_ARCH.NOMIC_BERT if config["model_type"] == "nomic_bert" else gguf.MODEL_ARCH.BERT
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    found = {}
    for name in load_file(folder / "model.safetensors"):
        module, _, suffix = name.removeprefix("bert.").removeprefix("roberta.").rpartition(".")
        if module != "pooler.dense":
            found[f"{'cls.output' if module == 'classifier' else names.get_name(module)}.{suffix}"] = name
    return found


def _config_keys(folder, config, first_position):
    pooling = folder / "1_Pooling/config.json"
    return {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"] - first_position,
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.layer_norm_epsilon": config["layer_norm_eps"],
        "attention.causal": False,
        "rope.freq_base": config.get("rope_parameters", {}).get("rope_theta"),
        "pooling_type": POOLING_TYPES[json.loads(pooling.read_text())["pooling_mode"]] if pooling.exists() else None,
    }


def tokenizer_keys(saved, token_types):
    """What the converter writes for this `tokenizer.json`, which is BERT's or XLM-RoBERTa's."""
    keys = _word_piece_keys(saved) if saved["model"]["type"] == "WordPiece" else _unigram_keys(saved)
    keys |= {"token_type_count": token_types, "add_sep_token": len(saved["post_processor"]["pair"]) == 6}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def _word_piece_keys(saved):
    added = {token["content"]: token for token in saved["added_tokens"]}
    ids = saved["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    tokens = sorted(ids, key=ids.get)
    kinds = [NORMAL if text not in added else CONTROL if added[text]["special"] else USER_DEFINED for text in tokens]
    special = {"bos": "[CLS]", "eos": "[SEP]", "seperator": "[SEP]", "unknown": "[UNK]", "padding": "[PAD]"}
    return {
        "model": "bert",
        "tokens": [
            text if kind == CONTROL else text[2:] if text.startswith("##") else f"\u2581{text}"
            for text, kind in zip(tokens, kinds, strict=True)
        ],
        "token_type": kinds,
        "normalizer.lowercase": saved["normalizer"]["lowercase"],
        "normalizer.strip_accents": saved["normalizer"]["strip_accents"],
        **{f"{name}_token_id": ids[text] for name, text in special.items()},
    }


def _unigram_keys(saved):
    """The last piece is the mask, for which the converter has only a filler."""
    *pieces, _ = saved["model"]["vocab"]
    charsmap = (saved["normalizer"] or {}).get("precompiled_charsmap")
    special = {"bos": 0, "padding": 1, "eos": 2, "seperator": 2, "unknown": 3, "mask": len(pieces)}
    return {
        "model": "t5",
        "tokens": [*(text for text, _ in pieces), f"[PAD{len(pieces) - 1}]"],
        "scores": [*(score for _, score in pieces), -10000.0],
        "token_type": [CONTROL, CONTROL, CONTROL, UNKNOWN, *[NORMAL] * (len(pieces) - 4), UNUSED],
        "add_space_prefix": True,
        "remove_extra_whitespaces": True,
        "precompiled_charsmap": charsmap and b64decode(charsmap),
        **{f"{name}_token_id": index for name, index in special.items()},
    }
