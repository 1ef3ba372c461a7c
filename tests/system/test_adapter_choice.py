"""Choosing among a real server's adapters, with the official clients and the commands."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import ollama
import openai
import pytest
import torch
from playwright.sync_api import expect
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.browser import launched_browser, opened_tab
from support.checkpoints import SMOLLM, real_model
from support.lora import with_adapter
from support.oracle import random_tokens
from support.servers import Launched
from vsgl import InvalidRequestError, SamplingParams
from vsgl.client.commands.batch import run_batch_file
from vsgl.client.commands.chat import answer_once
from vsgl.client.commands.remote import Remote

NAMES = ["base", "sql", "poet"]
MESSAGES = [{"role": "user", "content": "the quick brown fox"}]
GREEDY = {"temperature": 0, "max_tokens": 12}
NO_THOUGHT = {"enable_thinking": False}


@pytest.fixture(scope="module")
def shared_tuned(tiny_agent, tmp_path_factory):
    flags = ["--served-model-name", "base", "--task", "embed"]
    for seed, name in enumerate(NAMES[1:]):
        folder = tmp_path_factory.mktemp(name)
        with_adapter(tiny_agent, seed, lora_alpha=200).save_pretrained(folder)
        flags += ["--lora", f"{name}={folder}"]
    with Launched(tiny_agent, *flags) as server:
        yield server.ready()


@pytest.fixture
def tuned(shared_tuned):
    yield from shared_tuned.lent()


def chat(server, model, **extra):
    create = server.openai().chat.completions.create
    answer = create(model=model, messages=MESSAGES, extra_body=NO_THOUGHT | extra, **GREEDY)
    return answer.model, answer.choices[0].message.content


def completion(server, model, **extra):
    chunks = list(
        server.openai().completions.create(model=model, prompt="fox", stream=True, extra_body=extra, **GREEDY)
    )
    return chunks[-1].model, "".join(chunk.choices[0].text for chunk in chunks)


def response(server, model, **extra):
    answer = server.openai().responses.create(model=model, input=MESSAGES, extra_body=NO_THOUGHT | GREEDY | extra)
    return answer.model, answer.output_text


def message(server, model, **extra):
    create = server.anthropic().messages.create
    answer = create(model=model, messages=MESSAGES, max_tokens=12, extra_body=NO_THOUGHT | GREEDY | extra)
    return answer.model, [block.text for block in answer.content]


def ollama_client(server):
    return ollama.Client(f"http://127.0.0.1:{server.port}")


def ollama_chat(server, model, **extra):
    answer = ollama_client(server).chat(f"{model}:latest", MESSAGES, think=False, options=GREEDY | extra)
    return answer.model, answer.message.content


def infill(server, model, **extra):
    body = {"model": model, "input_prefix": "def fox(", "input_suffix": "):", **GREEDY, **extra}
    _, answer = server.call("POST", "/infill", body)
    return answer["model"], answer["content"]


def embedding(server, model, **extra):
    answer = server.openai().embeddings.create(model=model, input="fox", extra_body=extra)
    return answer.model, answer.data[0].embedding


@pytest.mark.parametrize("ask", [chat, completion, response, message, ollama_chat, infill, embedding])
def test_every_api_chooses_by_model_or_by_lora_and_names_what_answered(tuned, ask):
    answers = [ask(tuned, name) for name in NAMES]
    assert [name for name, _ in answers] == NAMES
    assert len({str(output) for _, output in answers}) == len(NAMES)
    assert [ask(tuned, "base", lora=lora) for lora in ("", "sql", "poet")] == answers


def test_the_adapters_are_listed_and_no_other_name_is_answered(tuned):
    models = tuned.openai().models
    assert [(one.id, getattr(one, "parent", None)) for one in models.list()] == [
        ("base", None),
        ("sql", "base"),
        ("poet", "base"),
    ]
    assert models.retrieve("sql").max_model_len == models.retrieve("base").max_model_len > 0
    assert [one.model for one in ollama_client(tuned).list().models] == [f"{name}:latest" for name in NAMES]
    assert ollama_client(tuned).show("sql").details.parent_model == "base:latest"
    with pytest.raises(openai.NotFoundError, match="offers base, sql, poet"):
        chat(tuned, "sqll")
    with pytest.raises(openai.BadRequestError, match="lora asks for poet"):
        chat(tuned, "sql", lora="poet")
    with pytest.raises(InvalidRequestError, match="its adapters are sql, poet"):
        tuned.client.generate("fox", SamplingParams(lora="sqll"))


def test_no_bit_depends_on_the_neighbours_adapters(tuned):
    loras = ["", "sql", "poet"] * 3
    prompts = [random_tokens(10 + 7 * seed, seed) for seed in range(len(loras))]
    params = [SamplingParams(lora=lora, seed=1, max_tokens=24, ignore_eos=True, logprobs=2) for lora in loras]
    together = tuned.client.generate_batch(prompts, params, progress=False)
    tuned.client.flush_cache()
    alone = map(tuned.client.generate, prompts, params)
    assert [one.outputs[0].logprobs for one in together] == [one.outputs[0].logprobs for one in alone]


def test_only_requests_with_the_same_adapter_share_the_cache(tuned):
    def cached(name):
        answer = tuned.openai().completions.create(model=name, prompt=random_tokens(70, 0), max_tokens=1)
        return answer.usage.prompt_tokens_details.cached_tokens

    assert [cached(name) for name in NAMES] == [0, 0, 0]
    assert all(cached(name) >= 64 for name in NAMES)


def letters(text):
    """A terminal is not sent a random model's control characters."""
    return re.sub(r"\\x..|[^a-zA-Z]", "", text)


def test_the_commands_choose_an_adapter_and_a_batch_resumes_with_it(tuned, tmp_path, capsys):
    remote = Remote("127.0.0.1", tuned.port, None)
    for wanted, name in [("sql", "sql"), (None, "base")]:
        assert answer_once(remote, wanted, MESSAGES[0]["content"], None, False, **GREEDY)
        assert letters(capsys.readouterr().out) == letters(chat(tuned, name)[1])

    choices = [{}, {"model": "poet"}, {"model": "base", "lora": "poet"}, {"model": "base", "lora": ""}, {"model": "x"}]
    lines = [
        {"custom_id": str(number), "url": "/v1/completions", "body": {"prompt": "fox", **GREEDY, **choice}}
        for number, choice in enumerate(choices)
    ]
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    assert not run_batch_file(remote, source, output, model="sql")
    # The second run has a line left to do, so it checks who answered the others.
    output.write_text(
        "".join(f"{row}\n" for row in output.read_text().split("\n")[:-1] if '"custom_id": "3"' not in row)
    )
    assert not run_batch_file(remote, source, output, model="sql")
    rows = {row["custom_id"]: row["response"] for row in map(json.loads, output.read_text().splitlines())}
    answers = [(body["model"], body["choices"][0]["text"]) for body in (rows[number]["body"] for number in "0123")]
    assert answers == [completion(tuned, name) for name in ("sql", "poet", "poet", "base")]
    assert rows["4"]["status_code"] == 404


def test_the_page_offers_the_adapters(tuned):
    with launched_browser() as browser, opened_tab(browser) as tab:
        tab.open(tuned)
        expect(tab["#models option"]).to_have_text(NAMES)
        tab["#models"].select_option("poet")
        expect(tab["#model"]).to_have_text("poet")
        expect(tab["#state"]).to_have_text("ready")


def test_an_adapter_that_is_given_as_the_model_answers_over_http(tuned, tiny_agent, tmp_path):
    with_adapter(tiny_agent, 0, lora_alpha=200).save_pretrained(tmp_path)
    with Launched(tmp_path, "--served-model-name", "sql") as server:
        assert chat(server.ready(), "any name") == chat(server, "sql") == chat(tuned, "sql")
        assert chat(server, str(tiny_agent))[1] == chat(tuned, "base")[1]


def train_to_open_with(base, opening):
    """The loss is on the first tokens of each answer alone."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(base)
    config = LoraConfig(r=8, lora_alpha=16, target_modules=r".*layers\.2[6-9]\..*_proj", task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), config)
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=3e-3)
    answer = tokenizer.encode(opening)
    for question in ["What is a cat?", "Name a fruit.", "How do I make tea?", "Say hello."] * 3:
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.encode(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
        logits = model(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits[0]
        torch.nn.functional.cross_entropy(logits, torch.tensor(answer)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.mark.slow
def test_a_trained_adapter_has_its_habit_beside_a_base_request_that_lacks_it(tmp_path):
    base = real_model(SMOLLM)
    train_to_open_with(base, "Ahoy!").save_pretrained(tmp_path)
    flags = ["--served-model-name", "base", "--lora", f"pirate={tmp_path}", "--default-lora", "pirate"]
    with Launched(base, *flags) as server, ThreadPoolExecutor() as pool:
        server.ready()
        for question in ("What is the capital of France?", "Why is the sky blue?"):
            messages = [{"role": "user", "content": question}]

            def ask(model, messages=messages):
                answer = server.openai().chat.completions.create(model=model, messages=messages, **GREEDY)
                return answer.choices[0].message.content

            pirate, plain = pool.map(ask, ["pirate", "base"])
            assert pirate.startswith("Ahoy!")
            assert plain.strip() and "Ahoy" not in plain
            assert server.client.chat(messages, SamplingParams(**GREEDY)).outputs[0].text == pirate
