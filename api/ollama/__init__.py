"""Ollama's API. `request` reads a chat or a prompt and `answer` writes the reply, while `routes` ties all together."""
