"""`--system-prompt`, against what transformers renders for the same messages."""

import pytest

from support.stand_ins import MODEL
from vsgl import InvalidRequestError
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.protocol.calls import Chat, Generate, Tokenize
from vsgl.runtime.config import EngineConfig
from vsgl.tokenizer_proc.inputs.processor import InputProcessor

SERVERS = {"role": "system", "content": "Be brief."}
OWN = {"role": "system", "content": "Be kind."}
HELLO = {"role": "user", "content": "hello"}


@pytest.fixture(scope="module")
def inputs(tiny):
    return InputProcessor(Checkpoint(tiny), EngineConfig(system_prompt=SERVERS["content"]))


@pytest.mark.parametrize(
    ("sent", "rendered"),
    [
        ([HELLO], [SERVERS, HELLO]),
        ([OWN, HELLO], [OWN, HELLO]),
        ([OWN | {"role": "developer"}, HELLO], [OWN, HELLO]),
        ([HELLO, OWN, HELLO], [HELLO, OWN, HELLO]),
    ],
)
def test_only_a_chat_with_no_system_message_gets_the_servers(inputs, hf_tokenizer, sent, rendered):
    expected = hf_tokenizer.encode(
        hf_tokenizer.apply_chat_template(rendered, add_generation_prompt=True, tokenize=False)
    )
    assert list(inputs.process(Generate("", Chat(sent)), MODEL).ids) == expected
    assert inputs.tokenize(Tokenize(Chat(sent)), MODEL).token_ids == expected


def test_a_plain_prompt_gets_none_and_an_empty_chat_is_still_refused(inputs):
    assert inputs.process(Generate("", "hello"), MODEL).text == "hello"
    with pytest.raises(InvalidRequestError, match="messages"):
        inputs.process(Generate("", Chat([])), MODEL)
