"""Problem and device in, one plan out."""
