"""`vsgl ps`: the models that have an engine, and when each will stop."""

import time
from datetime import datetime

from vsgl.client.commands.remote import RemoteParser
from vsgl.client.commands.terminal import format_bytes, table
from vsgl.protocol.validation import JsonObject

HEADER = ("NAME", "STATE", "MEMORY", "CONTEXT", "STOPS")
UNITS = {"d": 86400, "h": 3600, "min": 60, "s": 1}
FOR_EVER_SECONDS = 10 * 365 * UNITS["d"]  # Ollama's API says "never" with a date in the far future.


def main(arguments: list[str]) -> bool:
    remote, _ = RemoteParser("ps", "Show the models that a server has loaded.").read(arguments)
    models = remote.get("/api/ps")["models"]
    print(table([HEADER, *map(_row, models)]) if models else "No model is loaded. One starts when a request names it.")
    return True


def _row(model: JsonObject) -> list[str]:
    context = f"{model['context_length']:,}" if model["context_length"] else "-"
    seconds = datetime.fromisoformat(model["expires_at"]).timestamp() - time.time()
    return [model["id"], model["state"], format_bytes(model["size"]), context, _time_left(seconds)]


def _time_left(seconds: float) -> str:
    """It is given in the largest unit of which there are at least two."""
    if seconds >= FOR_EVER_SECONDS:
        return "never"
    return next((f"in {seconds / size:.0f} {unit}" for unit, size in UNITS.items() if seconds >= 2 * size), "now")
