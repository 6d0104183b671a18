"""What is right: a float64 layer, and what other libraries compute or call."""
