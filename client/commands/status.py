"""`vsgl status`: the server's health, processes and load, for a person or as JSON."""

import json
from datetime import timedelta

from vsgl.client.commands.remote import Remote, RemoteParser
from vsgl.protocol.status import EngineState
from vsgl.protocol.validation import JsonObject


def main(arguments: list[str]) -> bool:
    parser = RemoteParser("status", "Show a server's health and load. This exits with 1 if it is unhealthy.")
    parser.add_argument("--json", dest="as_json", action="store_true", help="print every field, as JSON")
    remote, options = parser.read(arguments)
    return show_status(remote, **options)


def show_status(remote: Remote, as_json: bool) -> bool:
    """Print the status. Returns whether the server can serve."""
    model = remote.model()
    status, health = remote.call("/health")
    stats = remote.get("/stats") if status == 200 else None
    if as_json:
        print(json.dumps({"model": model, "health": health, "stats": stats}, indent=2))
        return status == 200
    state = health["state"]
    if state == EngineState.READY and not health["model_loaded"]:
        state += ", loading again after a fault"
    lines = {
        "model": model,
        "health": f"{health['status']} ({state}), up {timedelta(seconds=round(health['uptime_seconds']))}",
        "device": health["device"],
        "processes": ", ".join(f"{process['role']} {process['pid']}" for process in health["processes"]),
        **(_load_lines(stats) if stats else {}),
        "last error": health["last_error"],
    }
    print("\n".join(f"{name:<11}{text}" for name, text in lines.items() if text))
    return status == 200


def _load_lines(stats: JsonObject) -> dict[str, str]:
    lines = {
        "requests": "{requests_running:,} running, {current_queue_size:,} waiting, {requests_processed:,} done, "
        "{requests_aborted:,} aborted, {requests_failed:,} failed",
        "tokens": "{prompt_tokens:,} in ({cache_hit_rate:.0%} cached), {tokens_generated:,} out",
        "pages": "{pages_free:,} free and {pages_cached:,} cached of {pages_total:,}; {preemptions:,} preemptions",
        "evicted": "{pages_evicted:,} pages and {snapshots_evicted:,} snapshots",
        "disk": "{disk_cached_tokens:,} tokens read, {disk_bytes_written:,} bytes written",
        "memory": "{peak_memory_mb:,} MB at the peak",
        "restarts": "{restarts:,}",
    }
    return {name: line.format_map(stats) for name, line in lines.items()}
