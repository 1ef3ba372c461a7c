"""Ollama's store. A manifest at manifests/HOST/NAMESPACE/MODEL/TAG lists a model's layers, which are files in blobs/.

One layer is a GGUF file, one may be its projector, and others hold what its Modelfile said. The template layer is in
Go's syntax, so the Jinja template of the GGUF file stands in for it. The rest is honoured, or the model is refused.
"""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from vsgl.checkpoint.stores.stored import StoredModel, files_in
from vsgl.protocol.validation import JsonObject, abbreviate

STORE = "Ollama"
# Linux's installer and the distributions' packages run Ollama as a user of its own, who has one of the later ones.
USUAL_FOLDERS = ("~/.ollama/models", "/usr/share/ollama/.ollama/models", "/var/lib/ollama/models", "/var/lib/ollama")
DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
SAMPLING_NAMES = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty")},
    "repeat_penalty": "repetition_penalty",
}
REPEAT_LAST_N = 64  # This is Ollama's default.
NEUTRAL_PARAMETERS = {"mirostat": 0, "typical_p": 1, "tfs_z": 1, "seed": -1}
UNHONOURED_LAYERS = {"adapter": "an ADAPTER", "messages": "a MESSAGE"}


def find_models() -> Iterator[StoredModel]:
    chosen = os.environ.get("OLLAMA_MODELS")
    for folder in (Path(one).expanduser().absolute() for one in ([chosen] if chosen else USUAL_FOLDERS)):
        for manifest in files_in(folder / "manifests", "*/*/*/*"):
            repository, _, tag = manifest.rpartition("/")
            name = f"{re.sub(r'^registry.ollama.ai/(library/)?', '', repository)}:{tag}"
            try:
                yield _read_model(name, folder, manifest)
            except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
                yield StoredModel(name, STORE, folder, problem=f"cannot read its manifest and layers: {error!r:.200}")


def _read_model(name: str, folder: Path, manifest: str) -> StoredModel:
    layers = {}
    for layer in json.loads((folder / "manifests" / manifest).read_bytes())["layers"] or []:
        if not DIGEST.fullmatch(layer["digest"]):
            raise ValueError(f"{abbreviate(layer['digest'])} is not a digest")
        layers[layer["mediaType"].rpartition(".")[2]] = folder / "blobs" / layer["digest"].replace(":", "-")
    if not (path := layers.get("model")):
        return StoredModel(name, STORE, folder, problem="it has no GGUF file, as Ollama's cloud models have none")
    parameters = json.loads(layers["params"].read_bytes()) if "params" in layers else {}
    settings = _settings(parameters)
    if "system" in layers:
        settings["system_prompt"] = layers["system"].read_text("utf-8") or None
    unhonoured = [words for layer, words in UNHONOURED_LAYERS.items() if layer in layers]
    unhonoured += [f"the parameter {key}" for key, no in NEUTRAL_PARAMETERS.items() if parameters.get(key, no) != no]
    problem = None
    if unhonoured:
        problem = (
            f"its Modelfile has {unhonoured[0]}, which vsgl cannot honour; "
            f"to serve its weights without that, run: vsgl serve NAME={path}"
        )
    return StoredModel(name, STORE, path, settings=settings, problem=problem, projector=layers.get("projector"))


def _settings(parameters: JsonObject) -> JsonObject:
    """`num_ctx` is left out. It raises Ollama's small default, and here a context is as long as memory allows."""
    sampling = {ours: parameters[theirs] for theirs, ours in SAMPLING_NAMES.items() if theirs in parameters}
    if parameters.keys() & {"repeat_penalty", "repeat_last_n"}:
        sampling["repeat_last_n"] = parameters.get("repeat_last_n", REPEAT_LAST_N)
    if parameters.get("num_predict", -1) > 0:
        sampling["max_tokens"] = parameters["num_predict"]
    settings = {"sampling_defaults": sampling, "stop": parameters.get("stop")}
    return {name: value for name, value in settings.items() if value}
