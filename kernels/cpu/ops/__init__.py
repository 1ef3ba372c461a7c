"""The operations that a step is made of."""
