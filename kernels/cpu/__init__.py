"""The `cpu` backend: numba kernels that keep weights as narrow as the checkpoint has them, and run a step as one call.

The kernels are batch-invariant: every sum runs in an order that its position alone fixes. So a token's result has the
same bits whatever else is in the batch, however its prompt was chunked, and on any number of threads.

There are three layers, and each imports only those before it:

    vector/   a SIMD vector for numba, and the instructions that this CPU has for it
    plan/     recording a step's operations, and running them on all the threads
    ops/      the operations, of which the GEMMs and attention are built on `microkernel.py`

`backend.py` puts them behind the kernel interface. docs/internals/kernels.md is a guide to all the files.
"""
