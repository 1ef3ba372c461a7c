"""Chats: from messages to a prompt (`messages`, `template`), and from the output's text to events (`output_parser`).

Each convention that a model writes in has one file, with its tags, its parser and its grammar: `reasoning` for
thoughts, and a `tool_calls_*` file for each format of tool calls. Those share `streaming` and `functions`, and
`call_grammar` puts their grammars together. `history`, `tool_results` and `tool_prompt` make up for what a template
cannot show.
"""
