"""Helpers that the tests share. Nothing here is imported by the library."""
