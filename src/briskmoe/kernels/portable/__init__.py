"""Triton kernels that run on every supported GPU, and in the interpreter."""
