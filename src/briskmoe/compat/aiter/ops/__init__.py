"""The counterparts of `aiter.ops`."""
