"""SLURM jobs. `script` submits one, `job` is its batch step, and `node` starts the ranks of each node."""
