"""Importing this makes torch look absent. Only the tokenizer process's main module does, before transformers loads.

Wherever torch is installed, transformers' image processors import it, though the Pillow ones never use it. That would
cost this process seconds and hundreds of megabytes, and stall every stream meanwhile.
"""

import os
import sys

os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # Otherwise it says that models will not be available.
for _package in ("torch", "torchvision"):
    sys.modules.setdefault(_package, None)  # type: ignore[arg-type]  # To Python, None means that it cannot be found.
