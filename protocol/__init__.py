"""What crosses a socket, and the plumbing that carries it."""
