"""`vsgl batch`: a file of requests in OpenAI's batch format, and a row for each as it finishes."""

import sys
import time
from contextlib import suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from tqdm import tqdm

from vsgl.client.commands.batch_input import Line, read_lines
from vsgl.client.commands.batch_models import BatchModels
from vsgl.client.commands.batch_output import Output, open_output, read_earlier_run
from vsgl.client.commands.remote import Remote, RemoteParser, refusal
from vsgl.client.commands.terminal import one_line
from vsgl.protocol.errors import EngineError, EngineUnavailableError, InvalidRequestError, QueueFullError
from vsgl.protocol.status import EngineState
from vsgl.protocol.validation import JsonObject

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings")
RETRY_SECONDS = 0.25
# A line fails once a working server has dropped it this many times. Otherwise its run could never finish.
MAX_ATTEMPTS = 3


def main(arguments: list[str]) -> bool:
    parser = RemoteParser("batch", "Run a file of requests in OpenAI's batch format.")
    parser.add_argument("source", type=Path, metavar="IN.jsonl")
    parser.add_argument("-o", "--output", type=Path, metavar="OUT.jsonl", help="(default: standard output)")
    parser.add_argument("--overwrite", action="store_true", help="empty OUT.jsonl first, whatever it holds")
    parser.add_argument("--model", metavar="NAME", help="the model for the requests that name none")
    remote, options = parser.read(arguments)
    return run_batch_file(remote, **options)


def run_batch_file(
    remote: Remote, source: Path, output: Path | None, overwrite: bool = False, model: str | None = None
) -> bool:
    """Run every line of `source` that has no row yet. Returns whether all of the lines succeeded."""
    lines = read_lines(source)
    if output and output.exists() and output.samefile(source):
        raise InvalidRequestError(f"--output {output} would replace the input; give another --output")
    if output and output.is_file() and not overwrite:
        earlier = read_earlier_run(output, lines)
        if len(earlier.failed) == len(lines):
            answered_by = f" by {', '.join(sorted(set(earlier.models.values())))}" if earlier.models else ""
            _say(f"already done{answered_by}: {output} has a row for every line; --overwrite runs them again")
            return _report_failures(sum(earlier.failed.values()), len(lines))
    models = BatchModels(remote, lines, model)  # This checks the server and the key before the output is changed.
    with open_output(output, lines, overwrite, models) as results:
        if results.done:
            _say(f"resuming: keeping the {len(results.done):,} of {len(lines):,} rows that {output} already has")
        try:
            BatchRun(remote, models, results).run(lines)
        finally:
            if results.resumable and len(results.done) < len(lines):
                command = "the same command without --overwrite" if overwrite else "the same command"
                _say(f"{output} has {len(results.done):,} of {len(lines):,} rows; {command} runs the rest")
    return _report_failures(results.failed, len(lines))


def _report_failures(failed: int, total: int) -> bool:
    if failed:
        _say(f"{failed:,} of {total:,} requests failed; their rows say why")
    return not failed


class BatchRun:
    def __init__(self, remote: Remote, models: BatchModels, results: Output) -> None:
        self.remote = remote
        self.models = models
        self.results = results
        self.stopped_by: str | None = None  # Why no more lines are sent.

    def run(self, lines: list[Line]) -> None:
        """If the server goes away, the open requests are still waited for, since a draining server finishes them."""
        todo = [line for line in lines if line.tag not in self.results.done]
        # One model's lines run together, so that models that do not fit in memory side by side are each loaded once.
        todo.sort(key=self.models.turn)
        with (
            ThreadPool(self.models.concurrency) as pool,
            tqdm(total=len(lines), initial=len(self.results.done), unit="request") as bar,
        ):
            for line, row in pool.imap_unordered(lambda line: (line, self._settle(line)), todo):
                if row:
                    self.results.write(line, row)
                    bar.update()
        if self.stopped_by:
            raise EngineUnavailableError(self.stopped_by)

    def _settle(self, line: Line) -> JsonObject | None:
        """The line's row, or None if the server has gone and the line is left for the next run."""
        attempts = 0
        while not self.stopped_by:
            row, outage = _attempt(self.remote, line, self.models.to_send(line))
            attempts += 1
            if outage is None:
                return row
            if _recovers(self.remote, self.models.to_send(line)):
                if attempts == MAX_ATTEMPTS:
                    return row
            elif self.results.resumable:
                self.stopped_by = str(outage)
            else:  # No later run can add to a pipe, so its reader is told of each line that was lost.
                return row
        return None


def _attempt(remote: Remote, line: Line, model: str | None) -> tuple[JsonObject, EngineUnavailableError | None]:
    """Run a line once. Returns its row, and the error too if it says that the engine was not there."""
    row: JsonObject = {"custom_id": None, "response": None, "error": None}
    try:
        request = line.parse()
        row["custom_id"] = request.get("custom_id")
        status, body = _send(remote, request, model)
        row["response"] = {"status_code": status, "request_id": body.get("id"), "body": body}
        if status == EngineUnavailableError.status:
            raise EngineUnavailableError(str(refusal(body)))
        if status != 200:
            raise refusal(body)
    except EngineError as error:
        code = "invalid_line" if isinstance(error, InvalidRequestError) else "request_failed"
        row["error"] = {"code": code, "message": f"{line.unit} {line.number}: {error}", "line": line.number}
        if isinstance(error, EngineUnavailableError):
            return row, error
    return row, None


def _send(remote: Remote, request: JsonObject, model: str | None) -> tuple[int, Any]:
    if request.get("url") not in ROUTES or request.get("method", "POST") != "POST":
        raise InvalidRequestError(f"the method must be POST, and the url one of {', '.join(ROUTES)}")
    if not isinstance(request.get("body"), dict):
        raise InvalidRequestError("body must be a JSON object")
    sent = request["body"] | {"stream": False} | ({"model": model} if model else {})
    while True:
        status, body = remote.call(request["url"], sent)
        if status != QueueFullError.status:
            return status, body
        time.sleep(RETRY_SECONDS)


def _recovers(remote: Remote, model: str | None) -> bool:
    """Wait while the engine restarts its processes, which leaves it READY. Returns whether it can serve again."""
    with suppress(EngineUnavailableError):
        while True:
            status, health = remote.call("/health", model=model)
            if status == 200 or health.get("state") != EngineState.READY:
                return status == 200
            time.sleep(RETRY_SECONDS)
    return False


def _say(text: str) -> None:
    print(f"vsgl: {one_line(text)}", file=sys.stderr)
