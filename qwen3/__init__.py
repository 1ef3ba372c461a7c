"""The decoder: the model, loading its weights, and splitting it between ranks. Start at `model`."""
