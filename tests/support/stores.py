"""Putting a model into the stores of Hugging Face, Ollama and LM Studio, in the layouts that those programs write."""

import hashlib
import json
import shutil


def put_in_hub_cache(cache, repository, files, commit="a" * 40, ref="main"):
    """`files` maps each name in the repository to a path. As in a real cache, a snapshot holds links to blobs."""
    folder = cache / f"models--{repository.replace('/', '--')}"
    for name, path in files.items():
        blob = folder / "blobs" / hashlib.sha256(path.read_bytes()).hexdigest()
        link = folder / "snapshots" / commit / name
        for one in (blob, link, folder / "refs" / ref):
            one.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, blob)
        link.symlink_to(blob)
    (folder / "refs" / ref).write_text(commit)
    return folder / "snapshots" / commit


def files_of(folder):
    return {path.name: path for path in folder.iterdir()}


def put_in_ollama(store, manifest, gguf=None, projector=None, **layers):
    """`manifest` is HOST/NAMESPACE/MODEL/TAG. Each further layer is a text, or a value that is stored as JSON."""
    contents = {kind: (one if isinstance(one, str) else json.dumps(one)).encode() for kind, one in layers.items()}
    contents |= {kind: file.read_bytes() for kind, file in {"model": gguf, "projector": projector}.items() if file}
    listed = []
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    for kind, data in contents.items():
        digest = hashlib.sha256(data).hexdigest()
        blob = store / "blobs" / f"sha256-{digest}"
        if not blob.exists():
            blob.write_bytes(data)
        listed.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
    path = store / "manifests" / manifest
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"schemaVersion": 2, "layers": listed or None}))
    return path


def put_in_lm_studio(models, path, gguf):
    (models / path).parent.mkdir(parents=True, exist_ok=True)
    return shutil.copyfile(gguf, models / path)
