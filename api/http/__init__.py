"""The HTTP server: its connections, its guards, and bodies and errors in JSON."""
