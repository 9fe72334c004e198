"""Other trainers, each a script that runs in its own environment. Nothing here imports `trainer`."""
