"""One self-contained HTML page for one or more runs."""
