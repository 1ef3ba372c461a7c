"""The engine's settings. Each flag, `Engine` keyword, help text and range comes from a field here."""

import json
import os
from typing import Annotated, Literal

from pydantic import Field, ValidationInfo, field_validator

from vsgl.protocol.messages import PAGE_SIZE
from vsgl.protocol.params import MAX_STOP_STRINGS, Count, SamplingDefaults, StopString
from vsgl.protocol.status import ModelTask
from vsgl.protocol.validation import SHARED_KEY_VARIABLE, JsonObject, Validated, abbreviate, split_address
from vsgl.runtime.keys import API_KEY_VARIABLE, find_api_key, find_shared_key
from vsgl.runtime.origins import read_hosts, read_origins

DEFAULT_MODEL = "Qwen/Qwen3-0.6B"
DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 30000
DEFAULT_DRAFTS = 7
NO_PROJECTOR = "none"
JSON_EXAMPLES = {"sampling_defaults": '{"temperature": 0.7}', "chat_template_kwargs": '{"enable_thinking": false}'}


class Aliases:
    """The names that llama-server, vLLM and SGLang have for a setting's flag. The command line takes them too."""

    def __init__(self, *flags: str, for_default: tuple[str, ...] = ()) -> None:
        self.flags = flags
        self.for_default = for_default  # Under these names, these values mean the same as leaving the flag out.


class EngineConfig(Validated):
    model: Annotated[str, Aliases("--model-path", "-m", "-hf", "--hf-repo")] = Field(
        default=DEFAULT_MODEL,
        min_length=1,
        description="a folder, a GGUF file, or a Hugging Face name, which may end in a GGUF type such as :Q4_K_M",
    )
    revision: str | None = Field(
        default=None, min_length=1, description="the branch, tag or commit of a model on the hub (default: main)"
    )
    mmproj: Annotated[str | None, Aliases("-mm")] = Field(
        default=None,
        min_length=1,
        description=f"the file with a GGUF model's vision tower, or {NO_PROJECTOR} (default: the one beside the model)",
    )
    lora: dict[str, str] = Field(
        default={},
        description="NAME=PATH, any number of times: a LoRA adapter that a request may choose by NAME; PATH is a PEFT "
        "folder, a GGUF file or a Hugging Face name",
    )
    default_lora: str | None = Field(
        default=None,
        min_length=1,
        description="the NAME of the adapter for requests that name neither an adapter nor the base model "
        "(default: none, or the adapter that is given as the model)",
    )
    served_model_name: Annotated[str | None, Aliases("--alias", "-a")] = Field(
        default=None, min_length=1, description="the model's name in HTTP answers (default: --model)"
    )
    chat_template: Annotated[str | None, Aliases("--chat-template-file")] = Field(
        default=None,
        min_length=1,
        description="a Jinja file, a chat_template.json or a tokenizer_config.json to use in place of the model's "
        "chat template",
    )
    system_prompt: str | None = Field(
        default=None, min_length=1, max_length=20_000, description="a system message for each chat that has none"
    )
    stop: tuple[StopString, ...] = Field(
        default=(),
        max_length=MAX_STOP_STRINGS,
        description="stop strings for each chat that gives none; a special token at the start of one is an EOS",
    )
    task: ModelTask | None = Field(
        default=None,
        description="generate, embed or rerank: which requests the model serves; the others are refused "
        "(default: what the checkpoint declares)",
    )
    sampling_defaults: SamplingDefaults | None = Field(
        default=None,
        description=f"a JSON object such as '{JSON_EXAMPLES['sampling_defaults']}', for requests that leave those "
        f"fields out; it overrides the model's own defaults, and takes {', '.join(SamplingDefaults.model_fields)}",
    )
    chat_template_kwargs: Annotated[JsonObject | None, Aliases("--default-chat-template-kwargs")] = Field(
        default=None,
        description=f"a JSON object such as '{JSON_EXAMPLES['chat_template_kwargs']}': variables for the chat "
        "template, for requests that do not set them",
    )
    thinking_budget: Annotated[Count | None, Aliases("--reasoning-budget", for_default=("-1",))] = Field(
        default=None,
        description="the most tokens in a thought, after which it is closed and the answer follows, for requests that "
        "give no budget (default: no limit)",
    )
    image_tokens: Annotated[int | None, Aliases("--image-max-tokens")] = Field(
        default=None,
        ge=1,
        le=2**20,
        description="a larger image is scaled down to about this many tokens; a request's detail gives a quarter of it "
        "or four times it (default: 1024, or for SmolVLM five tiles)",
    )
    allowed_media_domains: tuple[str, ...] = Field(
        default=(), description="the hosts from which an image's URL may be fetched, such as images.example.com"
    )
    tp: Annotated[int | None, Aliases("--tensor-parallel-size", "--tp-size", "-tp")] = Field(
        default=None, ge=1, le=1024, description="workers, which split every layer (default: --ep)"
    )
    ep: Annotated[int, Aliases("--expert-parallel-size", "--ep-size")] = Field(
        default=1, ge=1, le=1024, description="groups of workers that the experts are split between; divides --tp"
    )
    ep_dispatch: Literal["all-reduce", "all-to-all"] = Field(
        default="all-reduce", description="how tokens reach their experts; all-reduce needs fewer exchanges"
    )
    expert_capacity_factor: float | None = Field(
        default=None,
        gt=0,
        le=1024,
        description="drop tokens beyond this many times an expert's even share of a step; changes outputs",
    )
    collectives: Literal["auto", "gloo"] = Field(
        default="auto", description="what joins CPU ranks; auto is shared memory (GPUs use NCCL)"
    )
    device: Literal["auto", "cpu", "cuda", "mps"] = Field(
        default="auto", description="auto picks cuda when it can start and has a GPU for each rank"
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        default="auto",
        description="auto follows the checkpoint and the backend, and uses float16 on a GPU that has no bfloat16; "
        "float32 stores fp32 KV",
    )
    backend: Literal["auto", "torch", "cpu", "triton"] = Field(
        default="auto", description="the kernels; auto picks cpu on a CPU that can run them, and otherwise torch"
    )
    no_compile: Annotated[bool, Aliases("--enforce-eager", "--disable-cuda-graph")] = Field(
        default=False, description="triton: run decode steps without CUDA graphs"
    )
    quantization: Annotated[Literal["int8", "int4"] | None, Aliases("-q")] = Field(
        default=None, description="int8 or int4: round the weights that are stored as floats, as they load"
    )
    threads: Annotated[int | None, Aliases("--threads", "-t", for_default=("-1",))] = Field(
        default=None, ge=1, description="compute threads in all (default: the fast cores that it may use)"
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(default="info", description="how much to log")

    host: str = Field(default=DEFAULT_HOST, description="the address that HTTP listens on")
    port: int | None = Field(default=None, ge=0, le=65535, description="the HTTP port; 0 picks a free one")
    endpoint: str | None = Field(
        default=None, description="the ZMQ address for clients (default: an ipc:// path named after the port)"
    )
    api_key: str | None = Field(
        default=None,
        min_length=1,
        exclude=True,  # This keeps the key off the children's command lines.
        repr=False,
        validate_default=True,
        description="the bearer token that HTTP requires; without it, /health gives only the status "
        f"(default: ${API_KEY_VARIABLE})",
    )
    allowed_origins: tuple[str, ...] = Field(
        default=(), description="the origins of other web pages that may call HTTP, such as https://app.example, or *"
    )
    shared_key: str | None = Field(
        default=None,
        min_length=1,
        exclude=True,
        repr=False,
        validate_default=True,
        description=f"authenticates and encrypts every ZMQ socket on TCP (default: ${SHARED_KEY_VARIABLE})",
    )
    nnodes: int = Field(default=1, ge=1, le=1024, description="hosts, which each run an equal share of the --tp ranks")
    node_rank: int = Field(default=0, ge=0, description="this host's index; node 0 serves the requests")
    dist_init_addr: Annotated[str | None, Aliases("--nccl-init-addr")] = Field(
        default=None, description="HOST:PORT of node 0, which also takes the two ports after it"
    )

    context_length: Annotated[
        int | None, Aliases("--max-model-len"), Aliases("--ctx-size", "-c", for_default=("0",))
    ] = Field(default=None, ge=2, description="the most tokens in a prompt and its output (default: the model's)")
    kv_cache_tokens: Annotated[int | None, Aliases("--max-total-tokens")] = Field(
        default=None,
        ge=PAGE_SIZE,
        description="the size of the KV pool (default: up to half of the free memory, or 0.8 of a GPU's)",
    )
    kv_cache_gb: float | None = Field(
        default=None,
        gt=0,
        le=1e6,
        description="the memory for the KV pool and any recurrent state, on the host or on each GPU",
    )
    kv_cache_dtype: Literal["auto", "int8"] = Field(
        default="auto", description="int8 holds twice the tokens in the same memory, and is less exact"
    )
    kv_cache_dir: str | None = Field(
        default=None,
        min_length=1,
        description="a folder in which long prompts' KV is kept, so that it outlasts a restart; its files reveal the "
        "prompts (default: none)",
    )
    kv_cache_dir_gb: float = Field(
        default=20, gt=0, le=1e6, description="the most that --kv-cache-dir holds, for all models together"
    )
    max_cache_tokens: int | None = Field(
        default=None, ge=0, description="the most KV that the radix tree keeps for later (default: the whole pool)"
    )
    state_snapshots: int = Field(
        default=64, ge=0, description="hybrid models: the most recurrent states that the radix tree keeps for later"
    )
    chunked_prefill_size: Annotated[int, Aliases("--max-num-batched-tokens")] = Field(
        default=8192, ge=1, description="a step's token budget; decode tokens can take a step past a small one"
    )
    step_target_ms: float = Field(
        default=1000,
        ge=0,
        description="size prefill chunks so that a step takes about this long, or less with a small model; "
        "0 turns that off",
    )
    schedule_policy: str = Field(
        default="lpm", description="who goes next: lpm (longest cached prefix), fcfs, or your own as FILE.py:Class"
    )
    disable_radix_cache: Annotated[bool, Aliases("--no-enable-prefix-caching")] = Field(
        default=False, description="never reuse KV between requests"
    )

    speculative_tokens: Annotated[int | None, Aliases("--num-speculative-tokens", "--draft-max")] = Field(
        default=None,
        ge=0,
        le=63,
        description=f"the most drafts for a request in one step; 0 turns speculative decoding off (default: "
        f"{DEFAULT_DRAFTS} with --draft-model and for most uses of the cpu backend, otherwise 0)",
    )
    disable_mtp: bool = Field(
        default=False, description="make no drafts with the model's own MTP head, and leave that unloaded"
    )
    draft_model: Annotated[
        str | None, Aliases("--speculative-draft-model-path", "--speculative-model", "--model-draft", "-md")
    ] = Field(
        default=None,
        min_length=1,
        description="a smaller model with the same tokenizer that makes drafts, named in any way that --model can be",
    )
    draft_quantization: Literal["int8", "int4"] | None = Field(
        default=None, description="int8 or int4: --quantization for the draft model"
    )

    enable_apd: bool = Field(
        default=False, description="diffusion: by default, commit every token whose confidence reaches 0.9"
    )
    diffusion_cache: Literal["none", "prefix"] = Field(
        default="none",
        description="for LLaDA, prefix reuses the KV before a block between passes, which changes outputs",
    )

    max_concurrent: Annotated[
        int, Aliases("--max-num-seqs", "--max-running-requests"), Aliases("--parallel", "-np", for_default=("-1",))
    ] = Field(default=64, ge=1, description="the most requests that run at once; n choices count as n")
    max_queue_size: Annotated[int, Aliases("--max-queued-requests")] = Field(
        default=256, ge=0, description="how many may wait in the queue before more are refused"
    )
    request_timeout: float | None = Field(
        default=None, gt=0, description="seconds after which a request is stopped (default: never)"
    )
    watchdog_timeout: float = Field(
        default=30, gt=0, description="seconds that a process may be late, beyond what its step needs, before a restart"
    )
    low_memory_mb: int = Field(
        default=256, ge=0, description="with less memory free, give the KV cache back and report degraded"
    )

    @field_validator("schedule_policy")
    @classmethod
    def _names_a_policy(cls, name: str) -> str:
        if name not in ("lpm", "fcfs") and ".py:" not in name:
            raise ValueError(f"must be lpm, fcfs or FILE.py:Class, got {name!r}")
        return name

    @field_validator("sampling_defaults", "chat_template_kwargs", mode="before")
    @classmethod
    def _read_json_text(cls, given: object, info: ValidationInfo) -> object:
        if not isinstance(given, str):
            return given
        way_out = f"write a JSON object in single quotes, such as '{JSON_EXAMPLES[str(info.field_name)]}'"
        try:
            value = json.loads(given)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{abbreviate(given)} is not JSON ({error}); {way_out}") from None
        if not isinstance(value, dict):
            raise ValueError(f"{abbreviate(given)} is not an object; {way_out}")
        return value

    @field_validator("chat_template_kwargs")
    @classmethod
    def _can_reach_the_template(cls, given: JsonObject | None) -> JsonObject | None:
        if "chat_template" in (given or {}):
            raise ValueError("it cannot replace the template; give that with --chat-template")
        try:
            json.dumps(given, allow_nan=False, ensure_ascii=False).encode()  # The children are sent it as JSON.
        except TypeError as error:
            raise ValueError(str(error)) from None
        return given

    @field_validator("kv_cache_dir", mode="before")
    @classmethod
    def _make_absolute(cls, given: object) -> object:
        """A shell leaves the ~ of --kv-cache-dir=~/kv as it is."""
        return os.path.abspath(os.path.expanduser(given)) if given and isinstance(given, str | os.PathLike) else given

    @field_validator("mmproj", mode="before")
    @classmethod
    def _make_projector_absolute(cls, given: object) -> object:
        return given if given == NO_PROJECTOR else cls._make_absolute(given)

    @field_validator("lora", mode="before")
    @classmethod
    def _name_the_adapters(cls, given: object) -> object:
        """The command line gives a list of NAME=PATH. A bare PATH, which llama-server takes, is named by its file."""
        if isinstance(given, dict):
            return {name: os.fspath(path) if isinstance(path, os.PathLike) else path for name, path in given.items()}
        adapters: dict[str, str] = {}
        for entry in given if isinstance(given, list | tuple) else [given]:
            if not isinstance(entry, str | os.PathLike):
                raise ValueError(f"must be NAME=PATH, or a dict from each name to its path, got {abbreviate(entry)}")
            text = os.fspath(entry)
            name, equals, path = text.partition("=")
            if not equals or os.path.exists(text):
                name, path = os.path.basename(os.path.abspath(text)).removesuffix(".gguf"), text
            if name in adapters:
                raise ValueError(f"two adapters are named {abbreviate(name)}; give each its own name, as NAME=PATH")
            adapters[name] = path
        return adapters

    @field_validator("lora")
    @classmethod
    def _has_names_and_paths(cls, given: dict[str, str]) -> dict[str, str]:
        for name, path in given.items():
            if not (name and path and name.isprintable()):
                raise ValueError(f"must be NAME=PATH with a printable name, got {abbreviate(f'{name}={path}')}")
        return given

    @field_validator("default_lora")
    @classmethod
    def _names_an_adapter(cls, name: str | None, info: ValidationInfo) -> str | None:
        if name is not None and name not in info.data.get("lora", {}):
            raise ValueError(f"no adapter is named {abbreviate(name)}; give it with --lora NAME=PATH")
        return name

    @field_validator("quantization", mode="before")
    @classmethod
    def _is_not_a_files_format(cls, given: object) -> object:
        if given not in (None, "int8", "int4"):
            raise ValueError(
                f"must be int8 or int4, got {abbreviate(given)}; leave it out for a checkpoint that is quantised "
                "already, such as AWQ, GPTQ or GGUF, since its files say how"
            )
        return given

    @field_validator("allowed_origins", "allowed_media_domains", "stop", mode="before")
    @classmethod
    def _one_string_is_a_list(cls, given: object) -> object:
        return [given] if isinstance(given, str) else given

    @field_validator("allowed_origins")
    @classmethod
    def _normalize_origins(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        return read_origins(given)

    @field_validator("allowed_media_domains")
    @classmethod
    def _normalize_hosts(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        return read_hosts(given)

    @field_validator("api_key")
    @classmethod
    def _find_api_key(cls, given: str | None) -> str | None:
        return find_api_key(given)

    @field_validator("shared_key")
    @classmethod
    def _find_shared_key(cls, given: str | None) -> str | None:
        return find_shared_key(given)

    @property
    def served_name(self) -> str:
        return self.served_model_name or self.model

    @property
    def rendezvous(self) -> tuple[str, int]:
        """Node 0's host, and the first of its three ports."""
        return split_address(self.dist_init_addr or "", "with --nnodes, --dist-init-addr")

    @property
    def ranks(self) -> int:
        """How many workers there are on all hosts together."""
        return self.tp or self.ep

    @property
    def local_ranks(self) -> range:
        """The ranks of the workers on this host."""
        count = self.ranks // self.nnodes
        return range(self.node_rank * count, (self.node_rank + 1) * count)

    @property
    def capacity(self) -> int:
        """How many choices may be open at once, running or waiting."""
        return self.max_concurrent + self.max_queue_size

    @property
    def uses_draft_model(self) -> bool:
        return self.draft_model is not None and self.speculative_tokens != 0

    @property
    def for_draft_model(self) -> "EngineConfig":
        """The settings with which the draft model is found and loaded. One rank holds all of it."""
        own = {"model": self.draft_model, "revision": None, "quantization": self.draft_quantization}
        alone = {"tp": 1, "ep": 1, "nnodes": 1, "context_length": None, "expert_capacity_factor": None}
        return self.model_copy(update=own | alone | {"mmproj": NO_PROJECTOR, "lora": {}, "default_lora": None})

    @property
    def caching(self) -> bool:
        """Whether KV is reused. It must not be if experts drop tokens, since it then depends on the whole step."""
        return not self.disable_radix_cache and self.expert_capacity_factor is None
