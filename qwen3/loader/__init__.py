"""Building one rank's decoder from a `ModelSpec`, with a file for each part of a layer. Start at `decoder`."""
