"""Kernels that multiply with `mma.sync`, and load weights from memory straight into registers."""
