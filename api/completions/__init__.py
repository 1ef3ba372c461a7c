"""OpenAI's `/v1/chat/completions` and `/v1/completions`, with `/tokenize` and `/detokenize`."""
