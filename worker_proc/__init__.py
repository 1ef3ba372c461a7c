"""The worker process: running one step."""
