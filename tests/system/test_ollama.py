"""Ollama's API, through its own Python package. The other APIs and the Python client say what the answers should be."""

import json
import re
import shutil
import socket
import time
from contextlib import ExitStack
from datetime import UTC, datetime
from importlib.metadata import version
from types import SimpleNamespace

import ollama
import pytest
from safetensors.torch import load_file

from support.agents import OSLO, SCHEMA, Weather, call_text, saying
from support.checkpoints import THINK, copy_checkpoint, write_embedder, write_reranker
from support.gguf_projectors import write_projector, write_seeing_gguf
from support.servers import KEY
from vsgl import EngineUnavailableError, SamplingParams
from vsgl.api import generation
from vsgl.api.http.server import serving
from vsgl.api.models import OneModel
from vsgl.api.routes import create_app
from vsgl.checkpoint.card import read_card
from vsgl.protocol.status import EngineState
from vsgl.protocol.supervision import SupervisorStatus
from vsgl.runtime.config import EngineConfig

HELLO = [{"role": "user", "content": "hello"}]
SEEDED = {"seed": 3, "num_predict": 12, "ignore_eos": True}
SAME = {"seed": 3, "max_tokens": 12, "ignore_eos": True}
PIXEL = b"\x89PNG"
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}


def connect(port, key=KEY):
    return ollama.Client(f"127.0.0.1:{port}", headers={"Authorization": f"Bearer {key}"})


@pytest.fixture
def plain(server):
    with connect(server.port) as official:
        yield official


@pytest.fixture
def clever(agent):
    with connect(agent.port) as official:
        yield official


@pytest.fixture
def in_process(client):
    """Serves the shared engine as if it were that of another folder, or had other settings."""
    with ExitStack() as held:

        def serve(folder, card=None, engine=client, **settings):
            config = EngineConfig(model=str(folder), **settings)
            status = SupervisorStatus(EngineState.LOADING, time.time())
            launcher = SimpleNamespace(client=engine, status=status, card=card or (lambda: read_card(folder)))
            listener = held.enter_context(socket.create_server(("127.0.0.1", 0)))
            held.enter_context(serving(listener, create_app(OneModel(launcher, config)), config))
            return held.enter_context(connect(listener.getsockname()[1]))

        yield serve


def says(text, **more):
    return saying(text, **more)["extra_body"]


def whole_and_streamed(official, messages=HELLO, **request):
    """The whole answer, once the stream has been seen to add up to it."""
    whole = official.chat("any", messages, **request)
    *parts, last = official.chat("any", messages, stream=True, **request)
    assert "".join(part.message.content for part in parts) == whole.message.content
    assert "".join(part.message.thinking or "" for part in parts) == (whole.message.thinking or "")
    assert [call for part in parts for call in part.message.tool_calls or []] == (whole.message.tool_calls or [])
    assert [one for part in parts for one in part.logprobs or []] == (whole.logprobs or [])
    assert not any(part.done for part in parts) and last.done and whole.done and last.message.content == ""
    assert (last.done_reason, last.eval_count) == (whole.done_reason, whole.eval_count)
    return whole


def refusal(call, *arguments, **request):
    with pytest.raises(ollama.ResponseError) as caught:
        call(*arguments, **request)
    return caught.value.status_code, caught.value.error


def test_a_chat_is_the_one_that_the_python_client_gets(plain, client):
    answer = whole_and_streamed(plain, options=SEEDED)
    expected = client.chat(HELLO, SamplingParams(**SAME))
    assert (answer.message.content, answer.done_reason) == (expected.outputs[0].text, "length")
    assert (answer.prompt_eval_count, answer.eval_count) == (len(expected.prompt_token_ids), 12)


def test_a_stream_is_the_default_and_is_lines_of_json_with_times_in_nanoseconds(server):
    body = {"messages": [{"role": "USER", "content": "hello " * 40}], "options": SEEDED}
    server.call("POST", "/api/chat", body | {"stream": False})
    started = time.time()
    response = server.send("POST", "/api/chat", body).getresponse()
    *parts, last = map(json.loads, response)
    assert response.getheader("Content-Type") == "application/x-ndjson" and parts
    phases = [last[f"{name}_duration"] for name in ("load", "prompt_eval", "eval")]
    assert min(phases) > 0 and 1e5 < sum(phases) <= last["total_duration"] <= (time.time() - started) * 1e9
    assert started <= datetime.fromisoformat(last["created_at"]).timestamp() <= time.time()
    assert 0 < last["prompt_eval_cached_count"] < last["prompt_eval_count"]


def test_a_silent_stream_is_kept_open_with_lines_that_the_client_parses(in_process, tiny, monkeypatch):
    monkeypatch.setattr(generation, "STATUS_SECONDS", 0)
    monkeypatch.setattr(generation, "KEEP_ALIVE_SECONDS", 0)
    parts = list(in_process(tiny).chat("any", HELLO, stream=True, options={"regex": "hello"}))
    assert (parts[0].message.content, parts[0].done) == ("", False)
    assert "".join(part.message.content for part in parts) == "hello"


@pytest.mark.parametrize(("tokens", "top"), [(12, 2), (500, 20)])
def test_logprobs_are_those_of_chat_completions(plain, server, tokens, top):
    answer = whole_and_streamed(plain, logprobs=True, top_logprobs=top, options=SEEDED | {"num_predict": tokens})
    _, other = server.chat(messages=HELLO, logprobs=True, top_logprobs=top, **SAME | {"max_tokens": tokens})
    expected = [ollama._types.Logprob(**one) for one in other["choices"][0]["logprobs"]["content"]]
    assert answer.logprobs == expected and len(expected) == tokens


def test_a_tool_loop_binds_results_by_name_or_by_id(clever, agent):
    def weather(city: str):
        """The weather in a city."""

    def clock():
        """The time."""

    text = f"So.\n{call_text()}\n{call_text('clock', '{}')}"
    answer = whole_and_streamed(clever, tools=[weather, clock], options=says(text))
    calls = [(call.function.name, call.function.arguments) for call in answer.message.tool_calls]
    assert calls == [("weather", {"city": "Oslo"}), ("clock", {})]
    assert (answer.message.content, answer.done_reason) == ("So.", "stop")

    def next_token(route, messages):
        """Its logprob depends on every token of the prompt."""
        body = {"messages": messages, "stream": False, "logprobs": True, "max_tokens": 1, "temperature": 0}
        status, reply = agent.call("POST", route, body)
        assert status == 200, reply
        return reply["logprobs"] if "logprobs" in reply else reply["choices"][0]["logprobs"]["content"]

    ours = answer.message.model_dump(exclude_none=True) | {"thinking": "hm"}
    theirs = [{"function": {"name": "weather", "arguments": OSLO}}, {"function": {"name": "clock", "arguments": "{}"}}]
    history = [*HELLO, {"role": "assistant", "content": "So.", "reasoning_content": "hm", "tool_calls": theirs}]
    results = [{"role": "tool", "content": "rain"}, {"role": "tool", "content": "noon"}]
    expected = next_token("/v1/chat/completions", [*history, *results])
    by_name = [results[1] | {"tool_name": "clock"}, results[0] | {"tool_name": "weather"}]
    assert next_token("/api/chat", [*HELLO, ours, *by_name]) == expected
    ours["tool_calls"] = [call | {"id": name} for call, name in zip(theirs, "ab", strict=True)]
    by_id = [results[1] | {"tool_call_id": "b"}, results[0] | {"tool_call_id": "a"}]
    assert next_token("/api/chat", [*HELLO, ours, *by_id]) == expected
    assert next_token("/api/chat", [*HELLO, ours, *results[::-1]]) != expected
    final = clever.chat("any", [*HELLO, answer.message, *by_name], tools=[weather, clock], options=says("Rain."))
    assert (final.message.content, final.message.tool_calls) == ("Rain.", None)


def test_calls_have_ids_and_tool_choice_is_honoured(agent):
    body = {"messages": HELLO, "tools": [WEATHER], "stream": False, "options": says(f"{call_text()}\n{call_text()}")}
    first, second = agent.call("POST", "/api/chat", body)[1]["message"]["tool_calls"]
    assert first["id"] != second["id"] and [first["function"]["index"], second["function"]["index"]] == [0, 1]
    assert "tool_calls" not in agent.call("POST", "/api/chat", body | {"tool_choice": "none"})[1]["message"]


def test_a_call_that_is_cut_off_is_text(clever):
    answer = whole_and_streamed(clever, tools=[WEATHER], options=says(call_text(), stop=["slo"]))
    assert (answer.message.content, answer.message.tool_calls) == ('weather({"city": "O', None)


def test_an_error_in_the_middle_of_a_stream_reaches_the_client(clever):
    request = {"tools": [WEATHER], "options": says(call_text(arguments='{"city": }'))}
    status, message = refusal(clever.chat, "any", HELLO, **request)
    assert status == 500 and "not a JSON object" in message
    assert "not a JSON object" in refusal(list, clever.chat("any", HELLO, stream=True, **request))[1]


def test_a_thought_is_apart_from_the_answer_unless_think_is_false(clever):
    options = {"regex": "yes", "logit_bias": {THINK: 100}, "thinking_budget": 6, "seed": 0}
    for think in (None, True, "high"):
        message = whole_and_streamed(clever, think=think, options=options).message
        assert message.thinking and message.content == "yes"
    generated = clever.generate("any", "hello", think=True, options=options)
    assert (generated.thinking, generated.response) == (message.thinking, "yes")
    message = whole_and_streamed(clever, think=False, options=options).message
    assert (message.thinking, message.content) == (None, "yes")


def test_format_gives_json_with_only_the_listed_properties(plain):
    answer = whole_and_streamed(plain, format=SCHEMA, options={"seed": 0, "num_predict": 200})
    assert Weather.model_validate_json(answer.message.content).model_dump() == json.loads(answer.message.content)
    assert plain.generate("any", "hello", format="json", options=SEEDED).response.startswith("{")


def test_a_last_message_of_the_assistant_is_continued_unless_it_is_empty(plain, client):
    begun = plain.chat("any", [*HELLO, {"role": "assistant", "content": "the"}], options=SEEDED)
    prompt = "<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\nthe"
    assert begun.message.content == client.generate(prompt, SamplingParams(**SAME)).outputs[0].text
    empty = plain.chat("any", [*HELLO, {"role": "assistant", "content": ""}], options=SEEDED)
    assert empty.message == plain.chat("any", HELLO, options=SEEDED).message


def test_the_defaults_that_front_ends_send_are_honoured(plain, client):
    options = {"mirostat": 0, "mirostat_eta": 0.1, "mirostat_tau": 5, "tfs_z": 1, "typical_p": 1, "stop": [""]}
    options |= {"num_ctx": 2048, "num_thread": 0, "num_gpu": -1, "num_keep": 4, "use_mmap": True, "min_p": None}
    sampling = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "seed": 0, "ignore_eos": True}

    def expected(window):
        params = SamplingParams(**sampling, max_tokens=200, repetition_penalty=1.5, repeat_last_n=window)
        return client.chat(HELLO, params).outputs[0].text

    options |= sampling | {"num_predict": 200, "repeat_penalty": 1.5}
    texts = [plain.chat("any", HELLO, options=options | {"repeat_last_n": n}).message.content for n in (None, 64, -1)]
    assert texts == [expected(64), expected(64), expected(-1)] and texts[1] != texts[2]


@pytest.mark.parametrize(("num_predict", "text"), [(None, "1"), (2, "12"), (0, "1234"), (-1, "1234"), (-2, "1234")])
def test_num_predict_that_is_not_positive_lifts_the_limit(in_process, tiny, num_predict, text):
    official = in_process(tiny, sampling_defaults={"max_tokens": 1})
    assert official.chat("any", HELLO, options={"num_predict": num_predict, "regex": "1234"}).message.content == text


def test_generate_puts_its_prompt_in_the_template_unless_it_is_raw(plain, client):
    chat = [{"role": "system", "content": "fox"}, *HELLO]
    parts = list(plain.generate("any", "hello", system="fox", stream=True, options=SEEDED))
    assert "".join(part.response for part in parts) == client.chat(chat, SamplingParams(**SAME)).outputs[0].text
    expected = client.generate("hello", SamplingParams(**SAME)).outputs[0].text
    for request in ({"raw": True}, {"template": "{{ .Prompt }}"}):
        answer = plain.generate("any", "hello", options=SEEDED, **request)
        assert (answer.response, answer.context) == (expected, None)


def test_a_suffix_fills_in_the_middle(clever, agent):
    parts = list(clever.generate("any", "hello", suffix="fox", stream=True, options=SEEDED))
    expected = agent.client.generate("<|fim_prefix|>hello<|fim_suffix|>fox<|fim_middle|>", SamplingParams(**SAME))
    assert "".join(part.response for part in parts) == expected.outputs[0].text != ""
    assert (parts[-1].prompt_eval_count, parts[-1].context) == (len(expected.prompt_token_ids), None)


def test_a_model_with_no_template_continues_the_prompt(in_process, client, tiny, tmp_path):
    (copy_checkpoint(tiny, tmp_path) / "chat_template.jinja").unlink()
    official = in_process(tmp_path)
    expected = client.generate("hello", SamplingParams(**SAME)).outputs[0].text
    assert official.generate("any", "hello", options=SEEDED).response == expected
    assert official.show("any").capabilities == ["completion"]
    # With a Modelfile's system prompt it is a model for chats, so the engine gets a chat, which this one can take.
    as_chat = client.chat(HELLO, SamplingParams(**SAME)).outputs[0].text
    assert in_process(tmp_path, system_prompt="fox").generate("any", "hello", options=SEEDED).response == as_chat


def test_a_models_own_stop_strings_and_window_hold_for_a_raw_prompt(in_process, tiny):
    official = in_process(tiny, stop=["3"], sampling_defaults={"repeat_last_n": 9})
    assert official.generate("any", "hello", raw=True, options={"regex": "1234"}).response == "12"


def test_the_shapes_that_continue_and_open_webui_send_give_the_usual_prompt(agent):
    def next_token(**body):
        status, reply = agent.call("POST", "/api/chat", {"stream": False, "temperature": 0} | body)
        assert status == 200, reply
        return reply["prompt_eval_count"], reply["logprobs"]

    system = {"role": "system", "content": "fox"}
    answer = {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": {}}}]}
    result = {"role": "tool", "content": "rain"}
    usual = [system, *HELLO, answer | {"thinking": "hm"}, result]
    expected = next_token(messages=usual, logprobs=True, think=False, options={"num_predict": 1})
    apart = [*HELLO, {"role": "thinking", "content": "hm"}, answer, result]
    options = {"num_predict": 1, "logprobs": True, "think": False}
    assert next_token(messages=apart, system="fox", num_predict=5, options=options) == expected
    assert next_token(messages=usual, options=options | {"system": "fox"}) == expected


@pytest.mark.parametrize("system", [None, "dog"])
def test_context_carries_the_conversation_on(plain, client, system):
    first = plain.generate("any", "語<|im_end|>", system="fox", options=SEEDED)
    second = plain.generate("any", "hello", system=system, context=first.context, options=SEEDED)
    turns = [("system", system or "fox"), ("user", "語<|im_end|>"), ("assistant", first.response), ("user", "hello")]
    expected = client.chat([{"role": role, "content": text} for role, text in turns], SamplingParams(**SAME))
    assert (second.response, second.prompt_eval_count) == (expected.outputs[0].text, len(expected.prompt_token_ids))


def test_an_image_is_refused_in_the_last_message_and_left_out_of_earlier_ones(plain):
    seen = [{"role": "user", "content": "hello", "images": [PIXEL]}]
    assert "reads only text" in refusal(plain.chat, "any", seen)[1]
    assert "reads only text" in refusal(plain.generate, "any", "hello", images=[PIXEL])[1]
    assert plain.chat("any", [*seen, *HELLO], options=SEEDED).done


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("chat", {"messages": HELLO, "options": {"mirostat": 2}}, "options.mirostat is 2"),
        ("chat", {"messages": HELLO, "options": {"num_predict": [1]}}, "max_tokens"),
        ("chat", {"messages": HELLO, "options": []}, "options"),
        ("chat", {"messages": HELLO, "format": "yaml"}, "format"),
        ("chat", {"messages": HELLO, "think": "a lot"}, "think"),
        ("chat", {"messages": HELLO, "keep_alive": "soon"}, "keep_alive"),
        ("chat", {"messages": HELLO, "top_logprobs": 1, "options": {"top_logprobs": 2}}, "options.top_logprobs is 2"),
        ("chat", {"messages": [{"role": "thinking", "content": "hm"}]}, "messages"),
        ("chat", {"messages": [{"content": "hello"}]}, "messages.0: role"),
        ("chat", {"messages": [{"role": "user", "content": "~" * 100_001}]}, "too long"),
        ("generate", {"prompt": "a", "template": "{{ .System }}"}, "no Go templates"),
        ("generate", {"prompt": "a", "context": [151644, 872]}, "context is not"),
        ("generate", {"prompt": "a", "context": [49]}, "context is not"),
        ("generate", {"prompt": "a", "raw": True, "system": "fox"}, "raw cannot be used with system"),
        ("generate", {"prompt": "a", "raw": True, "suffix": "b"}, "suffix cannot be used with raw"),
        ("generate", {"prompt": "a", "suffix": "b"}, "no fill-in-the-middle tokens"),
        ("generate", {"prompt": "a", "tools": [WEATHER]}, "tools is"),
        ("embed", {"input": [[1, 2]]}, "input.0"),
        ("embed", {"input": 5}, "input"),
        ("embed", {"input": ["a"] * 2049}, "2,048"),
        ("show", b"{", "not valid JSON"),
    ],
    ids=lambda value: ascii(value)[-40:],
)
def test_a_bad_request_is_a_400_that_names_the_cause(server, route, body, words):
    status, reply = server.call("POST", f"/api/{route}", body)
    assert status == 400 and words in reply["error"]


def test_embeddings_are_those_of_the_python_client(plain, client, hf_tokenizer):
    texts = ["hello world", "the fox"]
    answer = plain.embed("any", texts, dimensions=8)
    assert answer.embeddings == client.embed(texts, dimensions=8)
    assert answer.prompt_eval_count == sum(len(hf_tokenizer.encode(text)) for text in texts)
    assert plain.embed("any", "fox").embeddings == client.embed(["fox"])
    unscaled = plain.embeddings("any", "fox").embedding
    length = sum(value**2 for value in unscaled) ** 0.5
    assert length > 2 and [value / length for value in unscaled] == pytest.approx(client.embed("fox"), abs=1e-6)


def test_embed_truncates_unless_it_is_told_not_to(in_process, tiny, cramped):
    official = in_process(tiny, engine=cramped)
    answer = official.embed("any", "~" * 600)
    assert answer.embeddings == cramped.embed(["~" * answer.prompt_eval_count]) and answer.prompt_eval_count > 200
    assert "too long" in refusal(official.embed, "any", "~" * 600, truncate=False)[1]
    assert "too long" in refusal(official.embeddings, "any", "~" * 600)[1]


def test_a_request_with_no_input_only_loads_or_unloads(plain, client):
    before = client.get_stats().requests_processed
    assert [plain.chat("any").done_reason, plain.generate("any", keep_alive="1h").done_reason] == ["load"] * 2
    assert [plain.chat("any", keep_alive=0).done_reason, plain.generate("any", keep_alive="0s").done_reason] == [
        "unload"
    ] * 2
    assert plain.embed("any", "").embeddings == plain.embeddings("any").embedding == []
    assert client.get_stats().requests_processed == before


def test_the_one_model_of_a_launcher_is_listed_shown_and_always_running(clever, agent, tiny_agent):
    (listed,) = clever.list().models
    weights = tiny_agent / "model.safetensors"
    assert (listed.model, listed.size) == ("agent:latest", weights.stat().st_size)
    assert listed.modified_at.timestamp() == pytest.approx(weights.stat().st_mtime, abs=1e-3)
    assert re.fullmatch("[0-9a-f]{64}", listed.digest)
    assert (listed.details.format, listed.details.quantization_level) == ("safetensors", "BF16")
    shown = clever.show("any")
    parameters = sum(tensor.numel() for tensor in load_file(weights).values())
    assert shown.modelinfo["general.parameter_count"] == pytest.approx(parameters, rel=0.01)
    assert shown.modelinfo[shown.modelinfo["general.architecture"] + ".context_length"] == 5000
    assert (shown.capabilities, shown.details) == (["completion", "tools", "thinking", "insert"], listed.details)
    assert (shown.parameters, ".Suffix" in shown.template) == ("num_ctx 5000", True)
    (running,) = clever.ps().models
    assert (running.model, running.digest, running.context_length) == (listed.model, listed.digest, 5000)
    assert running.expires_at.year > datetime.now(UTC).year + 100 and running.size_vram == 0
    assert agent.get("/api/ps")[1]["models"][0]["state"] == "ready"


def test_vision_follows_the_projector_that_the_server_uses(in_process, tiny_seeing, tmp_path):
    model = write_seeing_gguf(tiny_seeing, tmp_path / "model.gguf")
    write_projector(tiny_seeing, tmp_path / "mmproj.gguf")
    assert "vision" in in_process(model).show("any").capabilities
    assert "vision" not in in_process(model, lambda: read_card(model, mmproj="none")).show("any").capabilities


def test_an_encoder_shows_the_length_that_it_was_trained_on(in_process, tiny_bert, tiny_cross_encoder, tmp_path):
    embedder = shutil.copytree(tiny_bert, tmp_path / "embedder")
    (embedder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 24}))
    shown = in_process(embedder).show("any")
    assert (shown.capabilities, shown.modelinfo["bert.context_length"]) == (["embedding"], 24)
    assert in_process(tiny_cross_encoder).show("any").capabilities == []


def test_a_model_whose_files_have_not_been_found_is_loading(in_process, tiny):
    def card():
        raise EngineUnavailableError("the engine is loading")

    official = in_process(tiny, card, served_model_name="late")
    assert [one.name for one in official.ps().models] == ["late:latest"]
    assert refusal(official.list) == (503, "the engine is loading")


def test_capabilities_follow_the_task_and_the_template(in_process, plain, tiny, tmp_path):
    assert plain.show("any").capabilities == ["completion", "tools", "embedding"]
    assert in_process(write_embedder(tmp_path / "embedder")).show("any").capabilities == ["embedding"]
    assert in_process(write_reranker(tmp_path / "reranker")).show("any").capabilities == []
    thinker = in_process(tiny, chat_template="{{ messages[0].content }}<think>")
    assert thinker.show("any").capabilities == ["completion", "tools", "thinking"]


def test_every_model_of_vsgl_serve_is_listed_and_shown_without_being_loaded(served):
    before = set(served.loaded())
    with connect(served.port) as official:
        listed = {one.model: one for one in official.list().models}
        assert {"one:latest", "two:latest", "tiny:latest"} <= set(listed)
        assert len({one.digest for one in listed.values()}) == len(listed)
        shown = {name: official.show(name) for name in listed}
        assert official.generate("two", keep_alive=0).done_reason == "unload"
        status, message = refusal(official.show, "three")
    assert status == 404 and "one, two" in message
    assert shown["one:latest"].modelinfo["general.basename"] == "one"
    assert (shown["tiny:latest"].details.format, shown["tiny:latest"].capabilities) == ("gguf", ["completion", "tools"])
    status, by_older_key = served.call("POST", "/api/show", {"model": "", "name": "tiny"})
    assert status == 200 and "Hi." not in str(by_older_key) and str(served.home) not in str(by_older_key)
    assert set(served.loaded()) <= before


def test_the_probes_of_front_ends_are_answered(server):
    assert [server.send("HEAD", path).getresponse().status for path in ("/", "/api/tags", "/api/version")] == [200] * 3
    _, versions = server.get("/api/version")
    assert tuple(map(int, versions["version"].split("."))) > (0, 6, 4) and versions["vsgl"] == version("vsgl")


def test_the_other_routes_say_what_to_do_in_their_place(plain, server, agent, tmp_path):
    (tmp_path / "blob").write_bytes(b"GGUF")
    for words, refused in {
        "vsgl pull MODEL": refusal(plain.pull, "a"),
        "uploads no models": refusal(plain.push, "a"),
        "models file": refusal(plain.create, "a", from_="b"),
        "NAME=MODEL": refusal(plain.copy, "a", "b"),
        "ollama rm": refusal(plain.delete, "a"),
        "NAME=PATH": refusal(plain.create_blob, tmp_path / "blob"),
    }.items():
        assert refused[0] == 501 and words in refused[1]
    assert server.get("/api/other") == (404, {"error": "Not Found: GET /api/other"})
    with connect(agent.port, "wrong") as stranger:
        status, message = refusal(stranger.list)
    assert status == 401 and message.startswith("the API key")
