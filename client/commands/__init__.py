"""`vsgl chat`, `vsgl status`, `vsgl ps` and `vsgl batch`: HTTP clients of a running server."""
