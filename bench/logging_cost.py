"""What all logging costs, as a share of a step: memory meter, console, findings, files, report and wandb.

    python bench/logging_cost.py --like outputs/demo
    python bench/logging_cost.py --step-seconds 2 --ranks 8 --steps 5000

Made-up records go through the real tracker and the real offline wandb client. The verdict charges training
with the CPU time of every thread in its process, start-up and the last report included, although only the
first line is spent in the loop itself.
"""

import argparse
import json
import logging
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

from trainer.config import Config
from trainer.metrics import RankStats, RowLoss, RunInfo, StepRecord, Tracker
from trainer.training.meters import MemoryMeter, profiled

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CHECKPOINT_SECONDS = 30 * 60


def run_steps(config: Config, info: RunInfo, seconds: float) -> tuple[dict, float, float]:
    """The last state; then per step, wall time in the loop and CPU time in all threads."""
    rows = [RowLoss(f"data.jsonl:{row}", "data", 500.0, 500) for row in range(config.train.batch_size)]
    ranks = [RankStats(0.01, 0.9 * seconds, 0.02, 0.03, 2**33, 2**35, 2**35, 2**36)] * info.world_size
    meter = MemoryMeter(torch.device(DEVICE))
    cpu = time.process_time()
    with Tracker(config, info) as tracker:
        start = time.perf_counter()
        for step in range(1, info.total_steps + 1):
            with profiled(config, step, torch.device(DEVICE)):
                meter.read()
            loss = random.gauss(1, 0.05)
            tracker.step(StepRecord(step, loss, 0.5, 1e-4, False, rows, 9000, 40000, 30000, 1e15, seconds, ranks))
        in_loop = time.perf_counter() - start
        state = tracker.state_dict()
    return state, in_loop / info.total_steps, (time.process_time() - cpu) / info.total_steps


def checkpoint(config: Config, info: RunInfo, state: dict) -> tuple[float, float]:
    """At the run's full length: wall time in the loop, and CPU time with the files and the report."""
    config.wandb.mode = "disabled"
    with Tracker(config, info, state) as tracker:
        start, cpu = time.perf_counter(), time.process_time()
        state = tracker.state_dict()
        tracker.saved(0.0, 0.0)
        in_loop = time.perf_counter() - start
        json.dumps(state)
    return in_loop, time.process_time() - cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    step = parser.add_mutually_exclusive_group(required=True)
    step.add_argument("--like", type=Path, help="a run folder, whose median step is the yardstick")
    step.add_argument("--step-seconds", type=float)
    parser.add_argument("--ranks", type=int, help="default: that run's, or 1")
    parser.add_argument("--steps", type=int, default=2000)
    arguments = parser.parse_args()
    real = json.loads((arguments.like / "training_metrics.json").read_bytes()) if arguments.like else {}
    seconds = arguments.step_seconds or statistics.median(real["step_seconds"])
    ranks, steps = arguments.ranks or real.get("world_size", 1), arguments.steps

    logging.basicConfig(level=logging.INFO, format="%(message)s")
    info = RunInfo(steps, steps, ranks, "cuda", "NVIDIA H100 80GB HBM3", 80 * 2**30, "fsdp", {}, {}, {})
    with tempfile.TemporaryDirectory() as folder:
        sections = {"run": {"dir": folder}, "wandb": {"mode": "offline", "timeout_seconds": 3600}}
        config = Config.model_validate(sections | {"train": {"batch_size": max(32, 8 * ranks)}})
        state, step_in_loop, step_cpu = run_steps(config, info, seconds)
        save_in_loop, save_cpu = checkpoint(config, info, state)

    share = step_cpu / seconds + save_cpu / CHECKPOINT_SECONDS
    print(f"{steps:,} steps of {seconds:.3g} s on {ranks} ranks")
    print(f"in the loop:  {step_in_loop * 1e3:.3f} ms a step, {save_in_loop * 1e3:.1f} ms a checkpoint")
    print(f"all threads:  {step_cpu * 1e3:.3f} ms a step, {save_cpu:.2f} s a checkpoint")
    print(f"all logging:  {share:.3%} of a step, with a checkpoint every 30 minutes (the limit is 1%)")
    sys.exit(share >= 0.01)


if __name__ == "__main__":
    main()
