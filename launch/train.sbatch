#!/bin/bash
# sbatch --nodes=2 --gpus-per-node=8 --cpus-per-task=64 --time=8:00:00 launch/train.sbatch +exp=qwen9b_cot
# Options before the script's name replace the lines below. See docs/slurm.md.
#SBATCH --job-name=espalier
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --export=ALL
#SBATCH --open-mode=append
#SBATCH --requeue

# The environment that was active at submission, else the checkout's own.
command -v trainer >/dev/null || PATH="$PWD/.venv/bin:$PATH"
exec python3 -P -m trainer.slurm "$@"
