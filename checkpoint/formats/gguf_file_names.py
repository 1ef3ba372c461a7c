"""What the names of GGUF files say: which files make up one model, its type of weights, and its projector."""

import re
from pathlib import PurePath

SHARD_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
DEFAULT_TYPE = "Q4_K_M"
TYPE_IN_NAME = re.compile(r"(?<![a-z\d])(?:UD-)?(?:[IT]?Q\d\w*|B?FP?(?:16|32)|(?:MX|NV)FP4\w*)(?=[-.])", re.IGNORECASE)
# Files with these words in their names often lie beside a model's, but are no models.
COMPANIONS = re.compile(r"mmproj|(^|/)mtp-|(^|[/.])imatrix[^/-]*\.gguf$", re.IGNORECASE)
PROJECTOR_TYPES = ("BF16", "F16", "F32")  # These come first, in this order, since a tower suffers from rounding.
FILLER_WORDS = ("mmproj", "ggml", "model", "i1")  # These say nothing of which model it is. The last marks an imatrix.


def shard_names(name: str) -> list[str]:
    """All the files of the model that this file is one of. A large model is split as NAME-00001-of-00003.gguf."""
    if not (suffix := SHARD_SUFFIX.search(name)):
        return [name]
    count = max(1, int(suffix[2]))
    return [f"{name[: suffix.start()]}-{number:05}-of-{suffix[2]}.gguf" for number in range(1, count + 1)]


def gguf_models(files: list[str]) -> list[str]:
    """The first file of each GGUF model among these."""
    return sorted({shard_names(file)[0] for file in files if file.endswith(".gguf") and not COMPANIONS.search(file)})


def gguf_type(file: str, files: list[str]) -> str:
    """What `choose_gguf` must be given to choose this file: its type, or else its whole name."""
    named = TYPE_IN_NAME.findall(file)
    return str(named[-1]).upper() if named and choose_gguf(files, named[-1]) == file else file


def choose_gguf(files: list[str], wanted: str) -> str | None:
    """The first file of the model that has this type, or that is this file. By default it is the usual or only one."""
    if not wanted and len(models := gguf_models(files)) == 1:
        return models[0]
    wanted = shard_names(wanted or DEFAULT_TYPE)[0]
    pattern = re.compile(rf"(^|[-._/]){re.escape(wanted)}($|[-./])", re.IGNORECASE)

    def rank(file: str) -> tuple[bool, int]:
        """The type is usually the name's last part. And NAME-Q4_K_M goes before variants such as NAME-UD-Q4_K_M."""
        stem = SHARD_SUFFIX.sub("", file).removesuffix(".gguf")
        return not stem.lower().endswith(wanted.lower()), len(file)

    return min(filter(pattern.search, gguf_models(files)), key=rank, default=None)


def home_of(file: PurePath) -> PurePath:
    """The folder that has all of this model's files. Within it, a large model has a folder for each type."""
    name = f"{file.parent.name}.gguf"
    return file.parent.parent if TYPE_IN_NAME.match(name) and not model_name(name) else file.parent


def is_projector(file: str) -> bool:
    return "mmproj" in PurePath(file).name.lower() and file.endswith(".gguf")


def model_name(file: str) -> str:
    """What all the files of one model have in common, whatever their types. For mmproj-F16.gguf it is empty."""
    name = TYPE_IN_NAME.sub("", SHARD_SUFFIX.sub(".gguf", PurePath(file).name)).removesuffix(".gguf")
    return "-".join(word for word in re.findall(r"[^\W_]+", name.lower()) if word not in FILLER_WORDS)


def projectors_of(model: str, files: list[str]) -> list[str]:
    """The projectors that are this model's by their names, the best first.

    One has the model's name. Or it has none, and lies among files that are all of this one model.
    """
    name = model_name(model)
    files = [file for file in files if home_of(PurePath(file)) == home_of(PurePath(model))]
    is_alone = all(model_name(file) == name for file in gguf_models(files))
    projectors = list(filter(is_projector, files))
    named = [file for file in projectors if name and model_name(file) == name]
    unnamed = [file for file in projectors if is_alone and not model_name(file)]

    def rank(file: str) -> int:
        types = [found.upper().replace("FP", "F") for found in TYPE_IN_NAME.findall(file)]
        return next((place for place, one in enumerate(PROJECTOR_TYPES) if one in types), len(PROJECTOR_TYPES))

    return sorted(named or unnamed, key=rank)
