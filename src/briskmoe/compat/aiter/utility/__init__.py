"""The counterparts of `aiter.utility`."""
