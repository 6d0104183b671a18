"""Kernels and device functions that serve every GPU and layout."""
