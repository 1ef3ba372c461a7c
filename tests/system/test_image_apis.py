"""Images on every API, through its official client. The Python client says what the answer should be."""

import base64
import json
import re
import subprocess

import anthropic
import ollama
import openai
import pytest

from support.servers import VSGL
from support.vision import image_part, picture, saved
from vsgl import SamplingParams
from vsgl.runtime.log_writer import CONTROLS

CAT = picture(40, 24, seed=1)
DOG = picture(40, 24, seed=2)
TOKENS = 8
GREEDY = SamplingParams(temperature=0, max_tokens=TOKENS)
QUESTION = "hello world"
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}


def user(content):
    return {"role": "user", "content": content}


class Chat:
    """Each API gives its own histories, and answers one with its text and the prompt's tokens."""

    def part(self, image):
        return image_part(image)

    def text(self, text):
        return {"type": "text", "text": text}

    def question(self, *images):
        return [user([*map(self.part, images), self.text(QUESTION)])]

    def result(self, image):
        content = [self.part(image), self.text("the fox")]
        return [user(QUESTION), *self.call_and_result(content)]

    def call_and_result(self, content):
        return [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "tool_call_id": "1", "content": content}]

    def ask(self, server, history):
        with server.openai() as official:
            answer = official.chat.completions.create(model="any", messages=history, temperature=0, max_tokens=TOKENS)
        return answer.choices[0].message.content, answer.usage.prompt_tokens


class Responses(Chat):
    def part(self, image):
        return {"type": "input_image", "image_url": image_part(image)["image_url"]["url"], "detail": "auto"}

    def text(self, text):
        return {"type": "input_text", "text": text}

    def call_and_result(self, content):
        call = {"type": "function_call", "call_id": "1", **CALL["function"]}
        return [call, {"type": "function_call_output", "call_id": "1", "output": content}]

    def ask(self, server, history):
        with server.openai() as official:
            answer = official.responses.create(model="any", input=history, temperature=0, max_output_tokens=TOKENS)
        return answer.output_text, answer.usage.input_tokens


class Messages(Chat):
    def part(self, image):
        source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(saved(image)).decode()}
        return {"type": "image", "source": source}

    def call_and_result(self, content):
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
        return [call, user([{"type": "tool_result", "tool_use_id": "1", "content": content}])]

    def ask(self, server, history):
        with server.anthropic() as official:
            request = {"model": "any", "messages": history}
            answer = official.messages.create(**request, max_tokens=TOKENS, extra_body={"temperature": 0})
            tokens = official.messages.count_tokens(**request).input_tokens
        assert tokens == answer.usage.input_tokens + answer.usage.cache_read_input_tokens
        return answer.content[0].text, tokens


class Ollama:
    options = {"temperature": 0, "num_predict": TOKENS}  # noqa: RUF012

    def question(self, *images):
        return [user(QUESTION) | {"images": list(map(saved, images))}]

    def result(self, image):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": {}}}]}
        return [user(QUESTION), call, {"role": "tool", "content": "the fox", "images": [saved(image)]}]

    def ask(self, server, history):
        with ollama.Client(f"127.0.0.1:{server.port}") as official:
            answer = official.chat("any", history, options=self.options)
        return answer.message.content, answer.prompt_eval_count


every_api = pytest.mark.parametrize(
    "api", [Chat(), Responses(), Messages(), Ollama()], ids=lambda api: type(api).__name__
)


def expected(server, history):
    output = server.client.chat(history, GREEDY)
    return output.outputs[0].content, len(output.prompt_token_ids)


@every_api
def test_pictures_in_a_question_arrive_in_their_order(seeing, api):
    answers = [api.ask(seeing, api.question(*images)) for images in ([CAT, DOG], [DOG, CAT])]
    assert answers == [expected(seeing, Chat().question(*images)) for images in ([CAT, DOG], [DOG, CAT])]
    assert answers[0] != answers[1]


@every_api
def test_a_picture_in_a_tools_result_arrives(seeing, api):
    answers = [api.ask(seeing, api.result(image)) for image in (CAT, DOG)]
    assert answers == [expected(seeing, Chat().result(image)) for image in (CAT, DOG)]
    assert answers[0] != answers[1]


def test_a_picture_in_a_custom_tools_output_arrives(seeing):
    api = Responses()
    call = {"type": "custom_tool_call", "call_id": "1", "name": "look", "input": "up"}
    output = {"type": "custom_tool_call_output", "call_id": "1", "output": [api.part(CAT)]}
    as_function = CALL | {"function": {"name": "look", "arguments": json.dumps({"input": "up"})}}
    chat = [{"role": "assistant", "tool_calls": [as_function]}, {"role": "tool", "content": [image_part(CAT)]}]
    assert api.ask(seeing, [user(QUESTION), call, output]) == expected(seeing, [user(QUESTION), *chat])


def test_detail_means_the_same_on_both_of_openais_apis(seeing):
    large = picture(200, 200)
    low = Responses().ask(seeing, [user([Responses().part(large) | {"detail": "low"}])])
    assert low == expected(seeing, [user([image_part(large, detail="low")])])
    assert low[1] < len(seeing.client.tokenize([user([image_part(large)])]))


def test_ollama_generates_from_a_picture_and_its_context_stays_small(seeing):
    with ollama.Client(f"127.0.0.1:{seeing.port}") as official:
        assert "vision" in official.show("any").capabilities
        first = official.generate("any", QUESTION, images=[saved(CAT)], options=Ollama.options)
        alone = official.generate("any", images=[saved(CAT)], options=Ollama.options)
        second = official.generate("any", "more", context=first.context, options=Ollama.options)
    assert (first.response, first.prompt_eval_count) == expected(seeing, Chat().question(CAT))
    assert (alone.response, alone.prompt_eval_count) == expected(seeing, [user([image_part(CAT)])])
    told = user(f"[The image here is no longer shown.]\n{QUESTION}")
    history = [told, {"role": "assistant", "content": first.response}, user("more")]
    assert (second.response, second.prompt_eval_count) == expected(seeing, history)


def test_a_url_is_refused_unless_its_host_is_allowed(seeing):
    url = f"http://127.0.0.1:{seeing.port}/cat.png"
    with pytest.raises(openai.BadRequestError, match="--allowed-media-domains"):
        Responses().ask(seeing, [user([{"type": "input_image", "image_url": url}])])
    with pytest.raises(anthropic.BadRequestError, match="--allowed-media-domains"):
        Messages().ask(seeing, [user([{"type": "image", "source": {"type": "url", "url": url}}])])


def test_a_stored_file_is_refused_by_name(seeing):
    with pytest.raises(openai.BadRequestError, match="the file in the last user message"):
        Responses().ask(seeing, [user([{"type": "input_image", "image_url": None, "file_id": "file-1"}])])
    with pytest.raises(anthropic.BadRequestError, match="the file in the last user message"):
        Messages().ask(seeing, [user([{"type": "image", "source": {"type": "file", "file_id": "file_1"}}])])


def test_vsgl_chat_attaches_pictures_and_goes_on_after_one_that_is_refused(seeing, tmp_path):
    CAT.save(tmp_path / "my cat.png")
    DOG.save(tmp_path / "dog.png")
    (tmp_path / "cut.png").write_bytes(saved(CAT)[:100])
    refused = ["/image cut.png", "look", "/image", "/image gone.png", "/image dog.png", "/clear"]
    lines = [*refused, r"/image my\ cat.png", "/image 'dog.png'", QUESTION, "and dog.png?"]
    command = [VSGL, "chat", "--port", str(seeing.port), "--temperature", "0", "--max-tokens", str(TOKENS)]
    typed = "\n".join(["/image cut.png", "look", QUESTION, *lines])
    result = subprocess.run([*command, "--image", "dog.png"], input=typed, cwd=tmp_path, capture_output=True, text=True)
    first = expected(seeing, Chat().question(CAT, DOG))
    later = [*Chat().question(CAT, DOG), {"role": "assistant", "content": first[0]}, user("and dog.png?")]
    answers = [expected(seeing, [user(QUESTION)]), first, expected(seeing, later)]
    assert result.stdout == "".join(CONTROLS.sub("", text) + "\n" for text, _ in answers)
    assert re.findall(r"of (\d+) prompt tokens", result.stderr) == [str(tokens) for _, tokens in answers]
    assert result.returncode == 1 and result.stderr.count("vsgl: error") == 4
    for words in ("no longer attached", "needs a path", "cannot read gone.png", "only the name dog.png is sent"):
        assert words in result.stderr
