"""A checkpoint's tokenizer and chat template."""

from pathlib import Path
from typing import cast

from transformers import PreTrainedTokenizerFast  # Unlike AutoTokenizer, it does not import torch.

from vsgl.protocol.calls import Chat
from vsgl.protocol.errors import InvalidRequestError, ModelLoadError
from vsgl.tokenizer_proc.chat import plain_messages


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        if not (folder / "tokenizer.json").exists():
            raise ModelLoadError(f"{folder} has no tokenizer.json")
        try:
            self._wrapper = PreTrainedTokenizerFast.from_pretrained(folder)
        except Exception as error:  # The Rust library raises plain Exceptions.
            raise ModelLoadError(f"cannot load the tokenizer in {folder}: {error}") from None
        self._core = self._wrapper.backend_tokenizer
        self._core.no_truncation()
        self._core.no_padding()
        self.size: int = self._core.get_vocab_size()
        self.eos_id = cast(int | None, self._wrapper.eos_token_id)
        self.special_ids = {index for index, token in self._core.get_added_tokens_decoder().items() if token.special}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Only the batch call lets go of the GIL.
        return cast(list[int], self._core.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def decode(self, ids: list[int]) -> str:
        return cast(str, self._core.decode(ids, skip_special_tokens=False))

    def render(self, chat: Chat) -> str:
        if not self._wrapper.chat_template:
            raise InvalidRequestError("this model has no chat template; send a plain prompt")
        messages = plain_messages(chat.messages)
        if "chat_template" in chat.template_kwargs:
            raise InvalidRequestError("chat_template_kwargs cannot replace the model's chat_template")
        options = {"add_generation_prompt": True, **chat.template_kwargs, "tokenize": False}
        try:
            return cast(str, self._wrapper.apply_chat_template(messages, **options))
        except Exception as error:  # A template can raise anything.
            raise InvalidRequestError(f"the chat template refused these messages: {error}") from None
