"""One reader for each format of weights."""
