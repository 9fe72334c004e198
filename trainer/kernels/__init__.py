"""One function per operation, each with a fast path and a PyTorch reference."""
