"""Gluon kernels for NVIDIA cards."""
