"""What takes the place of a GPU, its driver or an engine. Each refuses what the real one refuses."""
