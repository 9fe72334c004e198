"""Small helpers that need no config and no PyTorch."""
