"""The decoder, its weights and its kernels."""
