"""The tokenizer process: text, and the life of a request."""
