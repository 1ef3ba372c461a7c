"""`vsgl status`: the server's health, processes and load, for a person or as JSON. It never loads a model."""

import json
from datetime import timedelta

from vsgl.client.commands.remote import Remote, RemoteParser
from vsgl.client.commands.terminal import one_line
from vsgl.protocol.status import EngineState
from vsgl.protocol.validation import JsonObject


def main(arguments: list[str]) -> bool:
    parser = RemoteParser("status", "Show a server's health and load. This exits with 1 if it is unhealthy.")
    parser.add_argument("--model", metavar="NAME", help="show only this one (default: all that are loaded)")
    parser.add_argument("--json", dest="as_json", action="store_true", help="print every field, as JSON")
    remote, options = parser.read(arguments)
    return show_status(remote, **options)


def show_status(remote: Remote, as_json: bool, model: str | None = None) -> bool:
    """Print the status. Returns whether the server can serve."""
    is_about_all = remote.loads_on_demand and not model  # It comes first, since it gives up on a hung server.
    offered = [card["id"] for card in remote.models()]
    if is_about_all:
        _show_server(remote, offered, as_json)
        return True  # An engine that has failed is replaced at the next request.
    report = _report(remote, remote.find_model(model) if model else offered[0])
    print(json.dumps(report, indent=2) if as_json else _describe(report))
    return report["health"] is None or report["stats"] is not None


def _show_server(remote: Remote, offered: list[str], as_json: bool) -> None:
    reports = [_report(remote, name) for name in remote.loaded()]
    if as_json:
        print(json.dumps({"offered": offered, "loaded": reports}, indent=2))
        return
    lines = {"server": f"{remote.host}:{remote.port}", "models": f"{len(reports)} loaded of {len(offered)} offered"}
    print(_format(lines), *map(_describe, reports), sep="\n\n")


def _report(remote: Remote, model: str) -> JsonObject:
    """A model that is not loaded has no health, and one that cannot serve has no stats."""
    named = model if remote.loads_on_demand else None
    status, health = remote.call("/health", model=named)
    stats = remote.get("/stats", named) if status == 200 else None
    return {"model": model, "health": health if "state" in health else None, "stats": stats}


def _describe(report: JsonObject) -> str:
    if not (health := report["health"]):
        return _format({"model": report["model"], "health": "not loaded; it starts when a request names it"})
    uptime = timedelta(seconds=round(health["uptime_seconds"]))
    lines = {
        "model": report["model"],
        "health": f"{health['status']} ({describe_state(health)}), up {uptime}",
        "device": health["device"],
        "processes": ", ".join(f"{process['role']} {process['pid']}" for process in health["processes"]),
        **(_load_lines(report["stats"]) if report["stats"] else {}),
        "last error": health["last_error"],
    }
    return _format(lines)


def describe_state(health: JsonObject) -> str:
    is_recovering = health["state"] == EngineState.READY and not health["model_loaded"]
    return f"{health['state']}, loading again after a fault" if is_recovering else str(health["state"])


def _format(lines: dict[str, str]) -> str:
    return "\n".join(f"{name:<11}{one_line(text)}" for name, text in lines.items() if text)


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
