"""The JSON files that describe a model: their names, and reading them so that a fault names the user's file."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError

from vsgl.protocol.errors import ModelLoadError
from vsgl.protocol.validation import JsonObject, explain

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
IMAGE_PROCESSOR_CONFIG = "preprocessor_config.json"
PROCESSOR_CONFIG = "processor_config.json"  # Newer checkpoints have the image processor's settings within this.
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"


def read_json(path: Path, origin: Path, optional: bool) -> JsonObject:
    """`path` may be a copy of `origin`, or may have been made from it."""
    if optional and not path.exists():
        return {}
    with blaming(origin):
        return dict(json.loads(path.read_bytes()))


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong in the block into an error that names this file."""
    try:
        yield
    except ValidationError as error:
        raise ModelLoadError(f"{path}: {explain(error)}") from None
    except KeyError as error:
        raise ModelLoadError(f"{path} has no {error}") from None
    except OSError as error:
        raise ModelLoadError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise ModelLoadError(f"{path}: {error}") from None
