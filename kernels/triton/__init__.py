"""The `triton` backend, for CUDA: cuBLAS through torch for dense products, and our own kernels for the rest.

No kernel makes the host wait for the GPU, so a decode step can be captured in a CUDA graph. For tests on a CPU, the
kernels run in Triton's interpreter. `TRITON_INTERPRET=1` must then be set before they are imported.
"""
