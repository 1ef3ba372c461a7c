"""What the tests of the agent APIs share. A `regex` makes the random model say what a test needs."""

import json
import re
from typing import Literal

from pydantic import BaseModel

from support.checkpoints import THINK


class Weather(BaseModel):
    city: Literal["Oslo", "東京"]


SCHEMA = Weather.model_json_schema()
OSLO = '{"city": "Oslo"}'


def call_text(name="weather", arguments=OSLO):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def saying(text, think_id=THINK, **more):
    return {"extra_body": {"regex": re.escape(text), "logit_bias": {think_id: -100}, "seed": 0, **more}}


def read_events(response):
    """Each (event name, data) of a raw stream, as it comes. A comment has no data."""
    name = None
    for line in map(bytes.decode, response):
        if line.startswith(":"):
            yield line.strip(), None
        elif line.startswith("event: "):
            name = line.removeprefix("event: ").strip()
        elif line.startswith("data: {"):
            yield name, json.loads(line.removeprefix("data: "))
