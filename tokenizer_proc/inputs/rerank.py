"""How a reranker reads a query with a document.

An encoder reads them as a pair in its tokenizer's own template, and a classifier gives the score. A decoder is asked
a question about them, and the score is how likely it is to answer "yes". The query is tokenized once for all documents.
"""

from dataclasses import replace

from vsgl.protocol.calls import Rerank
from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.messages import ModelInfo, Pooling
from vsgl.tokenizer_proc.inputs.limits import check_ids, check_text_length
from vsgl.tokenizer_proc.inputs.truncation import COUNTED_PAST_CONTEXT, Encode, Truncation, naming
from vsgl.tokenizer_proc.tokenizer import PlainTokenizer, Tokenizer

# Qwen3-Reranker was trained on this prompt. The document comes last, so all of a query's documents share a prefix.
BEFORE_DOCUMENT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {instruction}\n<Query>: {query}\n<Document>:"
)
AFTER_DOCUMENT = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
DEFAULT_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
CLASSIFYING = Pooling(modes=("cls",), normalizes=False, full_attention=True)


class Pairs:
    """A request's inputs for an encoder."""

    def __init__(self, call: Rerank, tokenizer: Tokenizer, encode: Encode, has_types: bool, cut: Truncation) -> None:
        if call.instruction:
            raise InvalidRequestError(
                "instruction cannot be honoured, since this reranker reads only a query and a document; leave it out"
            )
        self.encode_text = encode
        self.cut = cut
        self.document_tokens = call.document_tokens
        sample = tokenizer.encode_pair("a", "b")
        first, second = ([at for at, text in enumerate(sample.sequence_ids) if text == own] for own in (0, 1))
        self.opening = sample.ids[: first[0]]
        self.middle = sample.ids[first[-1] + 1 : second[0]]
        self.closing = sample.ids[second[-1] + 1 :]
        # This many of the template's tokens come before the second token type starts.
        self.of_first_type = sample.type_ids.index(1) - len(first) if has_types and 1 in sample.type_ids else None
        with naming("the query"):
            self.query = cut.encode(encode, call.query, cut.limit and cut.limit + COUNTED_PAST_CONTEXT)

    def encode(self, text: str) -> tuple[list[int], Pooling]:
        room = self.cut.room(len(self.opening) + len(self.middle) + len(self.closing))
        # Enough of the document is read to tell whether it is longer than the query.
        wanted = room and max(room, len(self.query))
        query = self.query
        document = self.cut.encode(self.encode_text, text, _least(wanted, self.document_tokens))
        if room:
            query, document = self.cut.cut_pair(query, document, room)
        second_text = None if self.of_first_type is None else self.of_first_type + len(query)
        ids = [*self.opening, *query, *self.middle, *document, *self.closing]
        return ids, replace(CLASSIFYING, second_text=second_text)


class Questions:
    """A request's inputs for a decoder. Only the document is ever cut.

    Each text stays text, or a document could end the user's turn and answer "yes" for itself.
    """

    def __init__(
        self, call: Rerank, tokenizer: Tokenizer, plain: PlainTokenizer, model: ModelInfo, cut: Truncation
    ) -> None:
        self.plain = plain
        self.cut = cut
        self.document_tokens = call.document_tokens
        self.task = Pooling(labels=_labels(tokenizer, model))
        instruction = DEFAULT_INSTRUCTION if call.instruction is None else call.instruction
        with naming("the query"):
            check_text_length(instruction + call.query, model.context_length + COUNTED_PAST_CONTEXT, tokenizer, model)
        special = tokenizer.special_tokens
        question = BEFORE_DOCUMENT.format(instruction=special.escape(instruction), query=special.escape(call.query))
        self.opening = special.encode(question)
        self.closing = special.encode(AFTER_DOCUMENT)

    def encode(self, text: str) -> tuple[list[int], Pooling]:
        room = _least(self.cut.room(len(self.opening) + len(self.closing)), self.document_tokens)
        document = self.cut.encode(self.plain.encode_continuation, f" {text}", room)
        return [*self.opening, *document, *self.closing], self.task


def _least(*limits: int | None) -> int | None:
    return min(filter(None, limits), default=None)


def _labels(tokenizer: Tokenizer, model: ModelInfo) -> tuple[int, ...]:
    """Where the model's logits have "yes" and "no"."""
    if model.head == "yes_no":
        return 0, 1
    yes, no = (tokenizer.encode(word, add_special_tokens=False) for word in ("yes", "no"))
    if len(yes) != 1 or len(no) != 1:
        raise InvalidRequestError(
            'rerank needs a model that has one token for "yes" and one for "no", such as Qwen3-Reranker'
        )
    check_ids("the tokenizer", yes + no, model)
    return yes[0], no[0]
