"""Chats: from messages to a prompt (`messages`, `template`), and from the output's text to events (`output_parser`).

Each convention that a model writes in has one file, with its tags, its parser and its grammar: `reasoning` for
thoughts, and `tool_calls_hermes`, `tool_calls_xml` and `tool_calls_llama` for the three formats of tool calls. Those
three share `streaming` and `functions`. `history` and `tool_prompt` make up for what a template cannot show.
"""
