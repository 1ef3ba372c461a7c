"""Open requests. `request` has what the frontend needs of any of them, and each kind has a file beside it."""
