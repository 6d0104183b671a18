"""The counterparts of `aiter.ops.flydsl`."""
