"""What each number format means, in plain PyTorch."""
