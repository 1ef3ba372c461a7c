"""`vsgl list`: the models that `vsgl serve` would offer with the same flags, and whether each one fits in memory."""

import json

from vsgl.client.commands.terminal import format_bytes, table
from vsgl.launcher.commands.serve import ServeOptions, ServeParser
from vsgl.launcher.serve.catalog import Entry
from vsgl.launcher.serve.memory import Need, free_bytes, need_of
from vsgl.protocol.validation import JsonObject
from vsgl.runtime.host import total_memory

HEADER = ("NAME", "STORE", "PARAMETERS", "TYPE", "SIZE", "FOR", "NEEDS", "FITS")
PURPOSES = {"generate": "chat", "embed": "embeddings", "rerank": "reranking"}
VERDICTS = {
    "now": "yes",
    "if_freed": "if memory were freed",
    "over_limit": "no, over --memory-gb",
    "never": "no, too large for this machine",
}
NO_MODELS = """\
There is no model in the Hugging Face cache, or in the stores of Ollama and LM Studio. To get one:
  vsgl pull HuggingFaceTB/SmolLM2-135M-Instruct    # 0.3 GB, to try vsgl
  vsgl pull Qwen/Qwen3-8B-GGUF:Q4_K_M              # 5 GB"""


def main(arguments: list[str]) -> bool:
    parser = ServeParser("vsgl list", "Show the models on this machine. The flags are those of `vsgl serve`.")
    parser.add_argument("--json", dest="as_json", action="store_true", help="print every field, as JSON")
    parser.add_serve_flags()
    given = parser.read(arguments)
    options = parser.take_options(given, arguments)
    models = [_describe(entry, options) for entry in options.catalog([]).scan()]
    if given["as_json"]:
        print(json.dumps(models, indent=2))
    elif models:
        models.sort(key=lambda model: model["problem"] is not None)
        print(table([HEADER, *map(_row, models)]))
    else:
        print(NO_MODELS)
    return True


def _describe(entry: Entry, options: ServeOptions) -> JsonObject:
    identity = {"name": entry.name, "aliases": entry.aliases, "store": entry.store, "problem": entry.problem}
    if not (model := entry.runnable):
        return identity
    need = need_of(model.config, model.card, model.draft_card, model.adapter_bytes)
    return identity | {
        "path": str(model.card.path),
        "parameters": model.card.parameters,
        "format": model.card.format,
        "type": model.card.weight_type,
        "size_bytes": model.card.file_bytes,
        "task": model.card.task,
        "context_length": model.config.context_length or model.card.context_length,
        "needs_bytes": round(need.fixed + need.floor),
        "fits": _fits(need, options),
    }


def _fits(need: Need, options: ServeOptions) -> str:
    """A server starts a model if there is room for its fixed part and its smallest pools."""
    needed = need.fixed + need.floor
    free = free_bytes(need.on_gpu, options.config.low_memory_mb)
    # A server takes the GPUs to be its own, so nothing can be freed there.
    most = free if need.on_gpu else total_memory() - options.config.low_memory_mb * 2**20
    if needed > most:
        return "never"
    if not need.on_gpu and needed > options.memory_bytes:
        return "over_limit"
    return "now" if needed <= free else "if_freed"


def _row(model: JsonObject) -> list[str]:
    if model["problem"] is not None:
        return [model["name"], model["store"], f"cannot run: {model['problem']}"]
    count = model["parameters"]
    return [
        model["name"],
        model["store"],
        f"{count / 1e9:,.1f}B" if count >= 1e9 else f"{count / 1e6:,.1f}M",
        model["type"],
        format_bytes(model["size_bytes"]),
        PURPOSES[model["task"]],
        format_bytes(model["needs_bytes"]),
        VERDICTS[model["fits"]],
    ]
