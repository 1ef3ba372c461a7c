#!/usr/bin/env python3
"""Run mixed load against a server while killing its workers and scheduler, and check that nothing is lost.

    soak.py [--seconds 600] [--kills 30] [--serving 1.5] [--disk-mb N] [--images] [vsgl-launch flags]

Every answer is compared with the same request's before the first kill. Prints one JSON object, and
exits with 1 if a request was lost or a token changed, or if memory or descriptors grew.

--disk-mb adds a disk cache with that cap, and longer prompts. Its files are then damaged at random, and each kill waits
a moment for writes to be under way. The soak also fails if the files ever pass the cap.

--images makes a third of the prompts chats about a picture. With --lora, requests take each adapter and none in turn.
"""

import argparse
import base64
import http.client
import io
import json
import os
import random
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import psutil
from bench.servers import LAUNCH, running
from PIL import Image

from vsgl import Client, EngineError, SamplingParams
from vsgl.protocol.calls import Chat

USERS = 6
# Each engine core generates at least so many tokens before it is killed. With only a step or two between kills, as on
# a busy machine, requests would reach their own timeouts.
SERVING_TOKENS = 4 * USERS
DAMAGE_SECONDS = 0.1
ALLOWED_GROWTH = {"mb": 20, "descriptors": 2}
SCHEMA = {"type": "array", "items": {"enum": ["red", "green", 7]}, "minItems": 12, "maxItems": 20}
Case = tuple[list[int] | Chat, dict[str, Any]]
Answer = list[list[int]]  # Each choice's tokens.


def chat_about_a_picture(seed: int) -> Chat:
    file = io.BytesIO()
    Image.frombytes("RGB", (128, 96), random.Random(seed).randbytes(3 * 128 * 96)).save(file, "PNG")
    image = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"},
    }
    return Chat([{"role": "user", "content": [image, {"type": "text", "text": "What is this?"}]}])


def make_cases(count: int, args: argparse.Namespace) -> list[Case]:
    draw = random.Random(0)

    def tokens(length: int) -> list[int]:
        return [draw.randrange(3, 290) for _ in range(length)]

    prefixes = [[], tokens(50), tokens(200)]
    adapters = [None, *(flag.partition("=")[0] for flag in args.lora)]
    if args.disk_mb:
        prefixes += [tokens(300) for _ in range(12)]
    settings = [{"temperature": 0}, {"temperature": 0.8, "top_p": 0.9}, {"frequency_penalty": 0.5}]
    extras = [{}, {}, {"n": 3}, {"regex": r"(\d[a-c];){20}"}, {"json_schema": SCHEMA}, {"json_schema": SCHEMA, "n": 2}]
    return [
        (
            chat_about_a_picture(draw.randrange(4))
            if args.images and draw.random() < 1 / 3
            else draw.choice(prefixes) + tokens(draw.randint(1, 80)),
            {
                "max_tokens": draw.randint(8, 64),
                "seed": seed,
                "ignore_eos": True,
                "lora": adapters[seed % len(adapters)],
            }
            | draw.choice(settings)
            | draw.choice(extras),
        )
        for seed in range(count)
    ]


class Vandal:
    """Damages the disk cache's files, and notes the most that they have taken."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.damaged = 0
        self.most_bytes = 0

    def run(self, is_going: Callable[[], bool]) -> None:
        draw = random.Random(2)
        while is_going():
            time.sleep(DAMAGE_SECONDS)
            sizes = {}
            for path in list(self.folder.rglob("*")):
                with suppress(FileNotFoundError):
                    sizes[path] = path.stat().st_size if path.is_file() else 0
            self.most_bytes = max(self.most_bytes, sum(sizes.values()))
            if files := [path for path, size in sizes.items() if size]:
                with suppress(FileNotFoundError):
                    path = draw.choice(files)
                    self.damage(path, draw.randrange(sizes[path]), draw)

    def damage(self, path: Path, place: int, draw: random.Random) -> None:
        with path.open("r+b") as file:
            match draw.choice(["overwrite", "cut", "remove"]):
                case "overwrite":
                    os.pwrite(file.fileno(), draw.randbytes(1), place)
                case "cut":
                    file.truncate(place)
                case _:
                    path.unlink()
        self.damaged += 1


class Soak:
    def __init__(self, port: int, pid: int, vandal: Vandal | None, args: argparse.Namespace) -> None:
        self.serving_seconds = args.serving
        self.vandal = vandal
        self.kills_in_writes = 0
        self.port = port
        self.pid = pid
        self.client = Client(port=port)
        self.cases = make_cases(40, args)
        answers = self.client.generate_batch(
            [prompt for prompt, _ in self.cases], [SamplingParams(**own) for _, own in self.cases], progress=False
        )
        self.expected = [[choice.token_ids for choice in answer.outputs] for answer in answers]
        self.going = True

    def user(self, seed: int) -> Counter[str]:
        draw = random.Random(seed)
        outcomes = Counter[str]()
        while self.going:
            index = draw.randrange(len(self.cases))
            expected = self.expected[index]
            way = draw.choice([self.over_zmq, self.over_http])
            leave_after = draw.randrange(1, sum(map(len, expected))) if draw.random() < 0.25 else None
            try:
                answer = way(self.cases[index], leave_after, draw)
            except (EngineError, OSError, http.client.HTTPException) as error:
                print(f"lost a request: {error!r}", file=sys.stderr)
                outcomes["lost"] += 1
                continue
            right = answer == expected
            if leave_after:
                starts = [whole[: len(tokens)] for tokens, whole in zip(answer, expected, strict=True)]
                right = answer == starts and sum(map(len, answer)) >= leave_after
            outcomes["changed" if not right else "left_early" if leave_after else "completed"] += 1
        return outcomes

    def over_zmq(self, case: Case, leave_after: int | None, draw: random.Random) -> Answer:
        answer: Answer = [[] for _ in range(case[1].get("n", 1))]
        with Client(port=self.port) as client:
            stream = client.stream(case[0], SamplingParams(**case[1]), "soak", timeout=120)
            for delta in stream:
                for piece in delta.outputs:
                    answer[piece.index] += piece.token_ids
                if leave_after and sum(map(len, answer)) >= leave_after:
                    if draw.random() < 0.5:
                        break  # Leaving the loop closes the connection.
                    client.abort("soak")
                    leave_after = None
        return answer

    def over_http(self, case: Case, leave_after: int | None, _: random.Random) -> Answer:
        answer: Answer = [[] for _ in range(case[1].get("n", 1))]
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            if isinstance(case[0], Chat):
                route, prompt = "/v1/chat/completions", {"messages": case[0].messages}
            else:
                route, prompt = "/v1/completions", {"prompt": case[0]}
            connection.request("POST", route, json.dumps({**prompt, "stream": True, **case[1]}))
            with connection.getresponse() as response:
                if response.status != 200:
                    raise OSError(response.read())
                for line in response:
                    if line.startswith(b"data: {"):
                        event = json.loads(line[6:])
                        if "error" in event:
                            raise OSError(event["error"])
                        (piece,) = event["choices"]
                        answer[piece["index"]] += piece.get("token_ids", [])
                    if leave_after and sum(map(len, answer)) >= leave_after:
                        break
        return answer

    def kill_one(self, draw: random.Random) -> float:
        """Returns the seconds until tokens flow again."""
        restarts = self.client.get_stats().restarts
        victim = draw.choice([one for one in self.client.get_health().processes if one.role != "tokenizer"])
        deadline = time.monotonic() + self.serving_seconds
        while self.vandal and time.monotonic() < deadline:
            if self.client.get_stats().disk_writes_pending:
                self.kills_in_writes += 1
                break
            time.sleep(0.005)
        started = time.monotonic()
        os.kill(victim.pid, signal.SIGKILL)
        while (down := self.client.get_stats()).restarts == restarts:
            if time.monotonic() > started + 120:
                raise TimeoutError(f"the engine did not restart after its {victim.role} was killed")
            time.sleep(0.05)
        self.wait_for_tokens(down.tokens_generated + 1)
        resumed = time.monotonic()
        self.wait_for_tokens(down.tokens_generated + SERVING_TOKENS)
        return resumed - started

    def wait_for_tokens(self, total: int) -> None:
        deadline = time.monotonic() + 120
        while self.client.get_stats().tokens_generated < total and time.monotonic() < deadline:
            time.sleep(0.05)

    def footprint(self) -> dict[str, int]:
        """Measure the launcher and the tokenizer process, which are never killed, once they are idle."""
        time.sleep(2)
        tokenizer = next(one.pid for one in self.client.get_health().processes if one.role == "tokenizer")
        processes = [psutil.Process(self.pid), psutil.Process(tokenizer)]
        return {
            "mb": sum(process.memory_info().rss for process in processes) // 2**20,
            "descriptors": sum(process.num_fds() for process in processes),
        }

    def load(self, seconds: float, kills: int) -> tuple[Counter[str], list[float]]:
        draw = random.Random(1)
        start = time.monotonic()
        self.going = True
        with ThreadPoolExecutor(USERS + 1) as pool:
            damaging = self.vandal and pool.submit(self.vandal.run, lambda: self.going)
            users = [pool.submit(self.user, seed) for seed in range(USERS)]
            try:
                resumes = []
                for kill in range(kills):  # At a random moment in each of equal spans.
                    time.sleep(max(0, start + (kill + draw.random()) * seconds / kills - time.monotonic()))
                    resumes.append(self.kill_one(draw))
                    time.sleep(draw.uniform(0, self.serving_seconds))
                time.sleep(max(0, start + seconds - time.monotonic()))
            finally:
                self.going = False
        if damaging:
            damaging.result()
        return sum((user.result() for user in users), Counter[str]()), resumes


def run(soak: Soak, seconds: float, kills: int, disk_bytes: float) -> bool:
    soak.load(seconds / 60, kills=0)  # Warm up, so that the first footprint includes what any load allocates.
    before = soak.footprint()
    outcomes, resumes = soak.load(seconds, kills)
    after = soak.footprint()
    stats = soak.client.get_stats()
    figures = {
        **{name: outcomes[name] for name in ("completed", "left_early", "lost", "changed")},
        "restarts": stats.restarts,
        "resume_s": {"median": round(median(resumes or [0]), 1), "most": round(max(resumes, default=0), 1)},
        "drafts": stats.draft_tokens,
        "image_tokens": stats.image_tokens_encoded,
        "pages_leaked": stats.pages_total - stats.pages_free - stats.pages_cached,
        "before": before,
        "after": after,
    }
    if vandal := soak.vandal:
        figures["disk"] = {
            "kills_in_writes": soak.kills_in_writes,
            "files_damaged": vandal.damaged,
            "tokens_read": stats.disk_cached_tokens,
            "written_mb": round(stats.disk_bytes_written / 1e6, 1),
            "most_mb": round(vandal.most_bytes / 1e6, 2),
        }
    print(json.dumps(figures))
    if vandal and vandal.most_bytes > disk_bytes:
        return False
    flat = all(after[name] - before[name] <= growth for name, growth in ALLOWED_GROWTH.items())
    return flat and not (outcomes["lost"] or outcomes["changed"] or figures["pages_leaked"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--disk-mb", type=float, default=0)
    parser.add_argument("--images", action="store_true")
    parser.add_argument("--lora", action="append", default=[], metavar="NAME=PATH")
    parser.add_argument("--serving", type=float, default=1.5, help="the most seconds to wait after a recovery")
    args, flags = parser.parse_known_args()
    flags += [f"--lora={adapter}" for adapter in args.lora]
    with TemporaryDirectory() as folder:
        if args.disk_mb:
            flags += ["--kv-cache-dir", folder, "--kv-cache-dir-gb", str(args.disk_mb / 1000)]
        with running([LAUNCH, "--model", args.model, *flags]) as (port, pid):
            soak = Soak(port, pid, Vandal(Path(folder)) if args.disk_mb else None, args)
            sys.exit(0 if run(soak, args.seconds, args.kills, args.disk_mb * 1e6) else 1)


if __name__ == "__main__":
    main()
