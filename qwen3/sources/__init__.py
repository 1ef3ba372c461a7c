"""One `TensorSource` for each format of checkpoints. `source.py` has their interface."""
