"""What a checkpoint says about turning hidden states into a vector or a score.

sentence-transformers lists the steps in `modules.json`, and keeps each step's settings in a folder such as `1_Pooling`.
A few more settings have files of their own. A GGUF file has only a number, its `pooling_type`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import get_args

from vsgl.checkpoint.formats.small_files import CONFIG, TOKENIZER_CONFIG
from vsgl.protocol.messages import LAST_TOKEN, PoolingMode
from vsgl.protocol.status import ModelTask
from vsgl.protocol.validation import JsonObject

MODULES = "modules.json"
TRANSFORMER_CONFIG = "sentence_bert_config.json"
MODEL_CONFIG = "config_sentence_transformers.json"
DENSE_WEIGHTS = "model.safetensors"
POOLING_FILES = (MODULES, TRANSFORMER_CONFIG, MODEL_CONFIG, "[0-9]_*/config.json", f"[0-9]_Dense*/{DENSE_WEIGHTS}")
USUAL_MODULES = [{"type": "Pooling", "path": "1_Pooling"}, {"type": "Normalize"}]  # If there is that folder alone.
# Older files have a switch for each mode. Several modes give vectors that are joined in this order.
MODE_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
GGUF_MODES: dict[int, PoolingMode] = {1: "mean", 2: "cls", 3: "lasttoken"}
GGUF_RANK = 4
ACTIVATIONS = ("Identity", "Tanh", "Sigmoid", "GELU", "ReLU")  # These are classes in `torch.nn`.
# These classes of transformers give a model no token types, unless their config lists those among its inputs.
UNTYPED_TOKENIZERS = (
    "PreTrainedTokenizer",
    "TokenizersBackend",
    "DistilBertTokenizer",
    "RobertaTokenizer",
    "XLMRobertaTokenizer",
)

ReadJson = Callable[[str, bool], JsonObject]  # It takes a file's name, and whether the file may be missing.


@dataclass(frozen=True)
class DenseConfig:
    """A linear layer that the pooled vector goes through."""

    folder: str
    outputs: int
    activation: str


@dataclass(frozen=True)
class PoolingConfig:
    task: ModelTask | None = None
    modes: tuple[PoolingMode, ...] = ()  # If there are none, the checkpoint does not say.
    dense: tuple[DenseConfig, ...] = ()
    normalizes: bool = True
    max_length: int | None = None  # The most tokens in an input, if the model was trained with fewer than it can take.
    dimensions: int | None = None  # By default, an embedding is cut to this many.
    prompt: str = ""  # This goes before each text to embed, or each query. A decoder that reranks is instructed by it.
    lowercases: bool = False
    truncation_side: str = "right"  # The end that an input loses, if a request asks to cut it and does not say.
    passes_token_types: bool = True  # Whether transformers tells the model which text of a pair each token is from.
    label_ids: tuple[int, ...] = ()  # A reranker's tokens for a relevant document, and for one that is not.
    score_activation: str = "Sigmoid"  # An encoder's score is this function of its logit.
    lacking: tuple[str, ...] = ()  # What the files ask for that vsgl does not have.

    def lacks(self, what: str) -> "PoolingConfig":
        return replace(self, task=self.task or "embed", lacking=(*self.lacking, what))


def parse_modules(modules: list[JsonObject], read_json: ReadJson) -> PoolingConfig:
    config = PoolingConfig()
    for module in modules:
        name = module["type"].rpartition(".")[2]
        own = read_json(f"{module['path']}/config.json", False) if name in ("Pooling", "Dense", "LogitScore") else {}
        match name:
            case "Pooling":
                config = _with_pooling(config, own, read_json(MODEL_CONFIG, True))
            case "Dense":
                config = _with_dense(config, own, module["path"])
            case "Normalize":
                config = replace(config, normalizes=True)
            case "LogitScore":
                config = replace(config, task="rerank", label_ids=(own["true_token_id"], own.get("false_token_id", -1)))
            case _ if name not in ("Transformer", "Dropout"):
                config = config.lacks(f"the module {name}")
    return _with_settings(config, read_json)


def parse_pooling_type(number: int) -> PoolingConfig:
    if number == GGUF_RANK:
        return PoolingConfig("rerank")
    if number in GGUF_MODES:
        return PoolingConfig("embed", (GGUF_MODES[number],))
    return PoolingConfig().lacks(f"the pooling type {number}") if number else PoolingConfig()


def _with_pooling(config: PoolingConfig, own: JsonObject, model: JsonObject) -> PoolingConfig:
    given = own.get("pooling_mode") or [mode for key, mode in MODE_SWITCHES.items() if own.get(key)] or "mean"
    modes = (given,) if isinstance(given, str) else tuple(given)
    if unknown := set(modes) - set(get_args(PoolingMode)):
        return config.lacks(f"{min(unknown)} pooling")
    if _default_prompt(model) and not own.get("include_prompt", True) and modes != LAST_TOKEN:
        return config.lacks("a default prompt that is left out of the pooling")
    return replace(config, task="embed", modes=modes, normalizes=False, dimensions=model.get("truncate_dim"))


def _default_prompt(model: JsonObject) -> str:
    return str((model.get("prompts") or {}).get(model.get("default_prompt_name")) or "")


def _with_dense(config: PoolingConfig, own: JsonObject, folder: str) -> PoolingConfig:
    activation = own.get("activation_function", "Tanh").rpartition(".")[2]
    if config.normalizes:  # Pooling has not come yet, or Normalize has.
        return config.lacks("a Dense module that does not come between Pooling and Normalize")
    if activation not in ACTIVATIONS or own.get("use_residual"):
        return config.lacks(f"a Dense module with {'a residual' if own.get('use_residual') else activation}")
    return replace(config, dense=(*config.dense, DenseConfig(folder, int(own["out_features"]), activation)))


def _with_settings(config: PoolingConfig, read_json: ReadJson) -> PoolingConfig:
    """Each version of sentence-transformers has kept these in another place."""
    transformer = read_json(TRANSFORMER_CONFIG, True)
    model = read_json(CONFIG, False)
    tokenizer = read_json(TOKENIZER_CONFIG, True)
    length = transformer.get("max_seq_length") or tokenizer.get("model_max_length")
    inputs = tokenizer.get("model_input_names")
    is_typed_class = (tokenizer.get("tokenizer_class") or "").removesuffix("Fast") not in UNTYPED_TOKENIZERS
    activation = (
        read_json(MODEL_CONFIG, True).get("activation_fn")
        or (model.get("sentence_transformers") or {}).get("activation_fn")
        or model.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    )
    return replace(
        config,
        max_length=int(length) if length else None,
        prompt=_default_prompt(read_json(MODEL_CONFIG, True)),
        lowercases=bool(transformer.get("do_lower_case")),
        truncation_side=tokenizer.get("truncation_side") or "right",
        passes_token_types="token_type_ids" in inputs if inputs else is_typed_class,
        score_activation=activation.rpartition(".")[2],
    )
