"""How each coding agent is pointed at a server, without a change to the user's own settings.

Each has a layer of settings that overrides the user's and the project's, and all that decides where a request goes is
set there. Every model that the agent may choose is the one that is served, since any other name would get a 404.
"""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from vsgl.protocol.errors import EngineError
from vsgl.protocol.validation import JsonObject
from vsgl.runtime.keys import API_KEY_VARIABLE

# Agents merge tables of the same name, so ours is not "vsgl", which the user may have set up by hand.
PROVIDER = "vsgl-launch"
TIMEOUT_MS = 3_600_000  # On a CPU, reading a whole context can take a good part of an hour.
MOST_OUTPUT_TOKENS = 8192
COMPACT_AT = 0.75  # The rest of the context is for a large tool result and the summary.
CLAUDE_CLOUDS = ("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "GATEWAY", "ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD")
CLAUDE_MODELS = (
    "ANTHROPIC_MODEL",
    "ANTHROPIC_SMALL_FAST_MODEL",
    *(f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("HAIKU", "SONNET", "OPUS", "FABLE")),
    *(f"CLAUDE_CODE_{job}_MODEL" for job in ("SUBAGENT", "WORKFLOW_SUBAGENT", "AUTO_MODE", "BG_CLASSIFIER")),
)
OPENCODE_AGENTS = ("build", "plan", "general", "explore", "title", "summary", "compaction")
QWEN_SYSTEM_FOLDER = "/Library/Application Support/QwenCode" if sys.platform == "darwin" else "/etc/qwen-code"


@dataclass(frozen=True)
class Target:
    url: str
    model: str
    api_key: str
    context_length: int
    sees: bool  # Whether the model takes images. Some agents send none unless they are told so.
    no_proxy: str  # The hosts that are reached without a proxy, among which is the server's.
    folder: Path  # A private one for the agent's settings, which is removed when it ends.

    @property
    def output_tokens(self) -> int:
        return min(MOST_OUTPUT_TOKENS, self.context_length // 8)

    def write(self, settings: JsonObject) -> str:
        path = self.folder / "settings.json"
        path.write_text(json.dumps(settings))
        return str(path)


@dataclass(frozen=True)
class SetUp:
    arguments: list[str]  # Any user of the machine can read these, so the key is never among them.
    environment: dict[str, str]


@dataclass(frozen=True)
class Agent:
    title: str
    package: str  # Its name on npm.
    first_prompt: int  # About how many tokens it sends before the user has said anything.
    set_up: Callable[[Target], SetUp]
    hidden: tuple[str, ...]  # It does not inherit the variables whose names start so.


def _codex(target: Target) -> SetUp:
    provider = {
        "name": "vsgl",
        "base_url": f"{target.url}/v1",
        "wire_api": "responses",
        "env_key": API_KEY_VARIABLE,
        "stream_idle_timeout_ms": TIMEOUT_MS,
    }
    models = ("model", "review_model", "agents.default_subagent_model")
    settings = {
        "model_provider": PROVIDER,
        **{f"model_providers.{PROVIDER}.{name}": value for name, value in provider.items()},
        **dict.fromkeys([*models, "memories.extract_model", "memories.consolidation_model"], target.model),
        "model_context_window": target.context_length,
        "model_auto_compact_token_limit": int(COMPACT_AT * target.context_length),
        "web_search": "disabled",  # That search runs on OpenAI's servers.
        "analytics.enabled": False,
    }
    # These values are TOML, which writes a string, a number and a boolean as JSON does.
    arguments = [f"--config={name}={json.dumps(value, ensure_ascii=False)}" for name, value in settings.items()]
    return SetUp(arguments, {API_KEY_VARIABLE: target.api_key})


def _claude(target: Target) -> SetUp:
    """The `env` of the user's settings overrides the environment, so ours is also given as settings, which win."""
    credentials = ("ANTHROPIC_API_KEY", "ANTHROPIC_CUSTOM_HEADERS", "ANTHROPIC_UNIX_SOCKET", "CLAUDE_CODE_OAUTH_TOKEN")
    timeouts = ("API_TIMEOUT_MS", "CLAUDE_STREAM_IDLE_TIMEOUT_MS", "CLAUDE_STREAM_FIRST_BYTE_TIMEOUT_MS")
    environment = {
        "ANTHROPIC_BASE_URL": target.url,
        "ANTHROPIC_AUTH_TOKEN": target.api_key,  # An API key would have to be approved, and that would be saved.
        **dict.fromkeys([*credentials, *(f"CLAUDE_CODE_USE_{cloud}" for cloud in CLAUDE_CLOUDS)], ""),
        **dict.fromkeys(CLAUDE_MODELS, target.model),
        "CLAUDE_CODE_SUBAGENT_MODEL_FORCE": "1",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context_length),
        "CLAUDE_CODE_DISABLE_1M_CONTEXT": "1",  # It may otherwise rewrite "opus" as "opus[1m]" in the user's settings.
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.output_tokens),
        **dict.fromkeys(timeouts, str(TIMEOUT_MS)),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        **dict.fromkeys(["NO_PROXY", "no_proxy"], target.no_proxy),
    }
    settings = {"env": environment, "model": target.model, "apiKeyHelper": "", "permissions": {"deny": ["WebSearch"]}}
    return SetUp(["--settings", target.write(settings)], environment)


def _opencode(target: Target) -> SetUp:
    model = f"{PROVIDER}/{target.model}"
    abilities = {
        "limit": {"context": target.context_length, "output": target.output_tokens},
        "attachment": target.sees,
        "modalities": {"input": ["text", "image"] if target.sees else ["text"], "output": ["text"]},
    }
    provider = {
        "name": "vsgl",
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{target.url}/v1", "apiKey": target.api_key, "timeout": False},
        "models": {target.model: abilities},
    }
    settings = {
        "provider": {PROVIDER: provider},
        "enabled_providers": [PROVIDER],
        "model": model,
        "small_model": model,
        "agent": {name: {"model": model} for name in OPENCODE_AGENTS},
        "share": "disabled",  # Sharing uploads the conversation.
    }
    merged = _add_to(os.environ.get("OPENCODE_CONFIG_CONTENT") or "{}", "OPENCODE_CONFIG_CONTENT", settings)
    return SetUp([], {"OPENCODE_CONFIG_CONTENT": json.dumps(merged)})


def _qwen(target: Target) -> SetUp:
    """Only the system's settings override the user's. Ours take that file's place, so they include what it has."""
    generation = {
        "contextWindowSize": target.context_length,
        "timeout": TIMEOUT_MS,
        "modalities": {"image": target.sees},  # It would otherwise guess them from the model's name.
    }
    model = {"id": target.model, "baseUrl": f"{target.url}/v1", "envKey": "OPENAI_API_KEY"}
    others: JsonObject = {name: [] for name in ("anthropic", "gemini", "vertex-ai")}
    settings = {
        "security": {"auth": {"selectedType": "openai"}},
        "modelProviders": {"openai": [model | {"generationConfig": generation}], **others},
        "model": {"name": target.model, "chatCompression": {"contextPercentageThreshold": COMPACT_AT}},
        "fastModel": "",  # It then uses the main model, and leaves out the requests that are only for a fast one.
        "memory": {"enableManagedAutoMemory": False},  # That sends each conversation again, under another prompt.
        "privacy": {"usageStatisticsEnabled": False},
        "proxy": "",
    }
    system = Path(os.environ.get("QWEN_CODE_SYSTEM_SETTINGS_PATH") or f"{QWEN_SYSTEM_FOLDER}/settings.json")
    defaults = os.environ.get("QWEN_CODE_SYSTEM_DEFAULTS_PATH") or str(system.with_name("system-defaults.json"))
    merged = _add_to(system.read_bytes() if system.exists() else "{}", str(system), settings)
    environment = {
        "QWEN_CODE_SYSTEM_SETTINGS_PATH": target.write(merged),
        "QWEN_CODE_SYSTEM_DEFAULTS_PATH": defaults,
        "QWEN_CODE_MAX_OUTPUT_TOKENS": str(target.output_tokens),
        "OPENAI_BASE_URL": f"{target.url}/v1",
        "OPENAI_API_KEY": target.api_key,
        "OPENAI_MODEL": target.model,
        # It sends every request through a proxy, whatever NO_PROXY says. An empty value also outranks a .env file's.
        **dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"], ""),
    }
    return SetUp([], environment)


def _add_to(theirs: str | bytes, place: str, ours: JsonObject) -> JsonObject:
    try:
        return _merge(json.loads(theirs), ours)
    except ValueError as error:
        raise EngineError(f"cannot add to the agent's settings in {place}, which must be plain JSON: {error}") from None


def _merge(under: object, over: JsonObject) -> JsonObject:
    merged = dict(under) if isinstance(under, dict) else {}
    for name, value in over.items():
        merged[name] = _merge(merged.get(name), value) if isinstance(value, dict) else value
    return merged


AGENTS = {
    "codex": Agent("Codex", "@openai/codex", 8700, _codex, ("OPENAI_", "CODEX_API_KEY")),
    "claude": Agent("Claude Code", "@anthropic-ai/claude-code", 11500, _claude, ("ANTHROPIC_",)),
    "opencode": Agent("opencode", "opencode-ai", 7300, _opencode, ("OPENCODE_AUTO_SHARE",)),
    "qwen": Agent("Qwen Code", "@qwen-code/qwen-code", 11900, _qwen, ("OPENAI_", "ANTHROPIC_", "GEMINI_")),
}
