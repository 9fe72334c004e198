"""What a run's folder holds, by name. It imports nothing heavy, so that a login node can ask."""

import re
from pathlib import Path

REFERENCE = "reference-{}.npz"  # DPO's log-probabilities


def checkpoint_path(run_dir: Path, step: int, kind: str = "checkpoint") -> Path:
    return run_dir / f"{kind}-{step}"


def checkpoint_paths(run_dir: Path, kind: str = "checkpoint") -> dict[int, Path]:
    """A run's checkpoints, or its snapshots, by step, newest first."""
    matches = (re.fullmatch(f"{kind}-([0-9]+)", path.name) for path in run_dir.glob(f"{kind}-*"))
    return dict(sorted(((int(match[1]), run_dir / match[0]) for match in matches if match), reverse=True))
