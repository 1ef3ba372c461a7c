"""A model's thought, between `<think>` and `</think>`: the tags, the streaming parser and the grammar."""

from typing import Literal

from llguidance import regex_to_lark

from vsgl.tokenizer_proc.grammars import lark

THINK = "<think>"
END_THINK = "</think>"
# A thought is any text without the closing tag. If the model could spell that tag in ordinary tokens, the parser
# would see the thought end while the grammar still allowed any text.
THOUGHT_RULE = rf"THOUGHT: /(?s:.*)/ & ~/(?s:.*){regex_to_lark(END_THINK)}(?s:.*)/"


def thought_grammar(prompt: str, is_chat: bool, tag_ids: dict[str, int]) -> str:
    """The grammar of what may come before a constrained answer. It refers to `THOUGHT_RULE`."""
    if THINK not in tag_ids or END_THINK not in tag_ids:
        return ""
    rest_of_thought = rf'THOUGHT {lark.tag(END_THINK, tag_ids)} "\n\n"'
    if opens_thought(prompt):
        return rest_of_thought
    # A template turns thinking off by ending the prompt with an empty thought.
    if is_chat and not _ends_with(prompt, END_THINK):
        return f"({lark.tag(THINK, tag_ids)} {rest_of_thought})?"
    return ""


class ReasoningParser:
    """Splits streamed text into the thought and the answer, with the same result wherever the stream is cut.

    A thought comes first or not at all, so the same tags later in the answer are plain text.
    """

    def __init__(self, prompt: str) -> None:
        is_open = opens_thought(prompt)
        self.state: Literal["start", "thought", "answer"] = "thought" if is_open else "start"
        self.held = ""  # This text may turn out to be part of a tag.
        self.after_tag = is_open  # The newlines that follow a tag are layout, and are dropped.

    def push(self, piece: str, last: bool) -> tuple[str, str]:
        """Returns the text that is now known to be thought, and the text that is now known to be answer."""
        text = self.held + piece
        self.held = ""
        if self.state == "start":
            text = self._read_start(text, last)
        if self.state != "thought":
            return "", self._drop_layout(text)
        thought, rest, closed = cut_before(END_THINK, self._drop_layout(text), last)
        if not closed:
            self.held = rest
            return thought, ""
        self.state = "answer"
        self.after_tag = True
        return thought, self._drop_layout(rest.lstrip().removeprefix(END_THINK))

    def _read_start(self, text: str, last: bool) -> str:
        """Decide whether the output opens with a thought, and return the text that is left to parse."""
        head = text.lstrip()
        if head.startswith(THINK):
            self.state = "thought"
            self.after_tag = True
            return head.removeprefix(THINK)
        if THINK.startswith(head) and not last:
            self.held = text
            return ""
        self.state = "answer"
        return text

    def _drop_layout(self, text: str) -> str:
        if self.after_tag:
            text = text.lstrip("\n")
            self.after_tag = not text
        return text


class AnswerAfterThought:
    """Splits streamed text where the answer begins, and changes none of it. Stop strings apply only from there."""

    def __init__(self, prompt: str) -> None:
        self.parser = ReasoningParser(prompt)
        self.undecided = ""  # The output may yet prove to open with a thought.

    def split(self, piece: str, last: bool) -> list[tuple[str, bool]]:
        _, answer = self.parser.push(piece, last)
        text = self.undecided + piece
        if self.parser.state == "start":
            self.undecided = text
            return []
        self.undecided = ""
        return [(text.removesuffix(answer), False), (answer, True)]


def cut_before(tag: str, text: str, last: bool) -> tuple[str, str, bool]:
    """Split streamed text in front of a tag. Returns (before, rest, whether the tag was found).

    `before` is safe to release. Whitespace in front of the tag goes with `rest`. So does an end of the text that more
    text could turn into such whitespace or into the tag, unless this is the `last` of the stream.
    """
    end = text.find(tag)
    found = end >= 0
    if not found:
        if last:
            return text, "", False
        end = text.rfind(tag[0])
        if end < 0 or not tag.startswith(text[end:]):
            end = len(text)
    before = text[:end].rstrip()
    return before, text[len(before) :], found


def opens_thought(prompt: str) -> bool:
    """Some templates write the opening tag themselves, and a client may begin the thought.

    Here and in the parsers, `prompt` is the prompt's last turn, since a tag in an earlier one is only text.
    """
    return _ends_with(prompt, THINK) or f"\n{THINK}" in f"\n{prompt}".rpartition(END_THINK)[2]


def _ends_with(prompt: str, tag: str) -> bool:
    return prompt.rstrip().endswith(tag)
