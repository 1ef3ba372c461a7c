"""How the flags of `vsgl-launch` become settings."""

import re
from importlib.metadata import version

import pytest
from pydantic import TypeAdapter

from vsgl import InvalidRequestError
from vsgl.launcher.cli import parse_flags
from vsgl.launcher.commands.main import make_parser
from vsgl.launcher.foreign_flags import ADVICE
from vsgl.runtime.child import ChildArgs
from vsgl.runtime.config import DEFAULT_MODEL, EngineConfig

ALIASES = {
    "--model our/model": ["--model-path", "-m", "-hf", "--hf-repo"],
    "--served-model-name ours": ["--alias", "-a"],
    "--chat-template chat.jinja": ["--chat-template-file"],
    '--chat-template-kwargs {"a":1}': ["--default-chat-template-kwargs"],
    "--thinking-budget 0": ["--reasoning-budget"],
    "--quantization int8": ["-q"],
    "--threads 3": ["-t"],
    "--tp 2": ["--tensor-parallel-size", "--tp-size", "-tp"],
    "--ep 2": ["--expert-parallel-size", "--ep-size"],
    "--no-compile": ["--enforce-eager", "--disable-cuda-graph"],
    "--dist-init-addr host:1": ["--nccl-init-addr"],
    "--context-length 99": ["--max-model-len", "--ctx-size", "-c"],
    "--kv-cache-tokens 99": ["--max-total-tokens"],
    "--chunked-prefill-size 99": ["--max-num-batched-tokens"],
    "--disable-radix-cache": ["--no-enable-prefix-caching"],
    "--speculative-tokens 3": ["--num-speculative-tokens", "--draft-max"],
    "--draft-model our/draft": ["--speculative-draft-model-path", "--speculative-model", "--model-draft", "-md"],
    "--max-concurrent 3": ["--max-num-seqs", "--max-running-requests", "--parallel", "-np"],
    "--max-queue-size 3": ["--max-queued-requests"],
}


def exit_of(capsys, *arguments, parse=parse_flags):
    """The exit status, and what was printed."""
    with pytest.raises(SystemExit) as caught:
        parse(list(arguments))
    return caught.value.code, "".join(capsys.readouterr())


@pytest.mark.parametrize("command", ["a/b --tp 2", "--tp 2 a/b", "--tp 2 a/b --ep 1", "a/b --tp 2 --model a/b"])
def test_the_model_may_be_given_without_its_flag(command):
    assert parse_flags(command.split()) == parse_flags(["--model", "a/b", "--tp", "2"])


def test_with_no_model_the_default_is_served():
    assert parse_flags([]).model == DEFAULT_MODEL


@pytest.mark.parametrize("flag", ["--model", "--model-path"])
def test_two_different_models_are_refused(capsys, flag):
    status, said = exit_of(capsys, "a/b", flag, DEFAULT_MODEL)
    assert status == 2 and f"given twice, as a/b and as {flag} {DEFAULT_MODEL}" in said


def test_both_programs_give_their_version(capsys):
    assert exit_of(capsys, "--version") == (0, f"vsgl {version('vsgl')}\n")
    assert exit_of(capsys, "--version", parse=make_parser().parse_args) == (0, f"vsgl {version('vsgl')}\n")


@pytest.mark.parametrize("ours", ALIASES)
def test_another_engines_name_for_a_flag_does_the_same_and_is_in_the_help(capsys, ours):
    listed = re.findall(r"-[\w-]+", exit_of(capsys, "--help")[1])
    for alias in ALIASES[ours]:
        assert parse_flags([alias, *ours.split()[1:]]) == parse_flags(ours.split()) != parse_flags([])
        assert alias in listed


@pytest.mark.parametrize("typed", ["--max-model-len 1", "--max-model-len=1", "--context-length 1", "-tp 0"])
def test_an_error_names_the_flag_as_it_was_typed(capsys, typed):
    status, said = exit_of(capsys, *typed.split())
    assert status == 2 and said.startswith(f"vsgl-launch: error: {typed[:-2]}: Input should be greater")


@pytest.mark.parametrize(
    "given",
    [
        ["https://a.example", "http://b:3000"],
        ["https://a.example,http://b:3000"],
        ["https://a.example,", "http://b:3000,"],
        ["https://a.example http://b:3000"],
        [' ["https://a.example", "http://b:3000"]'],
        ["https://a.example", "--allowed-origins", "http://b:3000", "https://A.example/"],
    ],
)
def test_origins_may_be_listed_in_any_usual_way(given):
    assert parse_flags(["--allowed-origins", *given]).allowed_origins == ("https://a.example", "http://b:3000")


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ("HTTPS://App.Example/", "https://app.example"),
        ("https://a.example:443", "https://a.example"),
        ("http://a.example:80/", "http://a.example"),
        ("http://a.example:443", "http://a.example:443"),
        ("http://10.0.0.2:03000", "http://10.0.0.2:3000"),
        ("http://[0:0::1]:3000", "http://[::1]:3000"),
        ("chrome-extension://abcdef/", "chrome-extension://abcdef"),
        ("app://.", "app://."),
        ("null", "null"),
        ("*", "*"),
    ],
)
def test_an_origin_becomes_what_a_browser_sends_and_reaches_a_child_so(given, sent):
    config = EngineConfig(allowed_origins=given)
    assert config.allowed_origins == EngineConfig(allowed_origins=[given]).allowed_origins == (sent,)
    arrived = TypeAdapter(ChildArgs).validate_json(ChildArgs(config, "", "", "").to_json())
    assert arrived.config.allowed_origins == (sent,)


def test_no_origin_is_allowed_by_default():
    for config in (parse_flags([]), parse_flags(["--allowed-origins", "[]"]), EngineConfig(allowed_origins="")):
        assert config.allowed_origins == ()


@pytest.mark.parametrize(
    "given",
    [
        "localhost:3000",
        "https://a.example/chat",
        "https://a.example?x",
        "https://me@a.example",
        "https://*.example",
        "https://bücher.example",
        "http://a:65536",
        "http://[1:2]",
        "http://",
        "[*]",
        "[1]",
    ],
)
def test_what_is_no_origin_is_refused_with_the_way_out(capsys, given):
    status, said = exit_of(capsys, "--allowed-origins", "*", given)
    assert status == 2 and f"--allowed-origins: {given!r} is not an origin" in said and "http://localhost:3000" in said


def test_origins_must_be_strings():
    with pytest.raises(InvalidRequestError, match="allowed_origins"):
        EngineConfig(allowed_origins=[3000])


@pytest.mark.parametrize("typed", ["-c 0", "--ctx-size=0", "--reasoning-budget -1", "-t -1", "--threads -1", "-np -1"])
def test_another_engines_value_for_the_default_is_the_default(typed):
    assert parse_flags(typed.split()) == parse_flags([])


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("--jinja", "leave it out"),
        ("--tool-call-parser hermes", "leave it out"),
        ("--trust_remote_code", "runs none from a checkpoint"),
        ("--gpu-memory-utilization=0.9", "--kv-cache-tokens"),
        ("-ctk q8_0", "--kv-cache-dtype int8"),
        ("-hft secret", "HF_TOKEN"),
        ("--temp 0.6", "--sampling-defaults"),
        ("--max_model_len 9", "did you mean --max-model-len?"),
        ("--unheard-of", "--help"),
        ("--quantization awq", "leave it out"),
    ],
)
def test_a_flag_that_does_not_work_here_is_told_what_to_write(capsys, typed, advice):
    status, said = exit_of(capsys, "-m", "a/b", *typed.split())
    assert status == 2 and said.startswith(f"vsgl-launch: error: {re.split('[ =]', typed)[0]}: ") and advice in said


def test_all_foreign_flags_are_answered_at_once_and_with_flags_that_exist(capsys):
    foreign = " ".join(ADVICE).split()
    ours = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", exit_of(capsys, "--help")[1]))
    assert [line.split(": ")[2] for line in exit_of(capsys, *foreign)[1].splitlines()] == foreign
    assert set(re.findall(r"--[\w-]+", " ".join(ADVICE.values()))) <= ours and len(set(foreign)) == len(foreign)


def test_a_value_may_look_like_a_flag():
    config = parse_flags(["--api-key=--jinja", "--", "-odd"])
    assert (config.api_key, config.model) == ("--jinja", "-odd")


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("--sampling-defaults", "{temperature: 0.7}", """is not JSON.*such as '{"temperature": 0.7}'"""),
        ("--sampling-defaults", "null", "is not an object"),
        ("--sampling-defaults", '{"temp": 1}', "unknown field 'temp'"),
        ("--sampling-defaults", '{"top_p": 2}', "top_p: .*less than or equal to 1"),
        ("--default-chat-template-kwargs", '{"a": False}', """is not JSON.*such as '{"enable_thinking": false}'"""),
        ("--chat-template-kwargs", "[]", "is not an object"),
        ("--chat-template-kwargs", '{"a": NaN}', "not JSON compliant"),
        ("--chat-template-kwargs", '{"chat_template": ""}', "--chat-template"),
        ("--thinking-budget", "-2", "greater than or equal to 0"),
        ("--task", "embedding", "'generate', 'embed' or 'rerank'"),
    ],
)
def test_a_bad_default_for_requests_is_refused_with_the_cause(capsys, flag, value, cause):
    status, said = exit_of(capsys, flag, value)
    assert status == 2 and re.match(f"vsgl-launch: error: {flag}: .*{cause}", said)


def test_defaults_for_requests_reach_a_child_as_they_were_given():
    config = parse_flags(["--sampling-defaults", '{"top_k": 5}', "--chat-template-kwargs", '{"a": [null, "é"]}'])
    arrived = TypeAdapter(ChildArgs).validate_json(ChildArgs(config, "", "", "").to_json()).config
    assert (arrived.sampling_defaults.top_k, arrived.chat_template_kwargs) == (5, {"a": [None, "é"]})
    with pytest.raises(InvalidRequestError, match=r"chat_template_kwargs: .*set"):
        EngineConfig(chat_template_kwargs={"a": {1}})
