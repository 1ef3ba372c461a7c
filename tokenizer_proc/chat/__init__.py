"""Chats: from messages to a prompt (`messages`, `template`), and from the output's text to events.

A `ChatFormat` is how a model marks its thought, its answer and its calls, and each has a `format_*` file. Most models
write tags in their text, which `output_parser` reads. Each such convention has one file, with its tags, its parser and
its grammar: `reasoning` for thoughts, and a `tool_calls_*` file for each format of calls. Gemma 4 and gpt-oss write
special tokens instead, which `markers` keeps apart from text. All share `streaming`, `functions` and `call_grammar`.
`history`, `tool_results` and `tool_prompt` make up for what a template cannot show.
"""
