"""From the URL in a chat's image part to the pixels and the placeholders of a prompt: read, decode, resize."""
