"""The vector layer: SIMD types and instructions for numba, and which of them this CPU has."""
