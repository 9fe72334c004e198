"""What only a CPU runs."""
