"""Loss curves in FP8 and in bf16, from SmolLM2's real weights, on the same steps. It runs on a CPU too.

python -m bench.fp8 data.path=cot.jsonl train.batch_size=8 train.max_steps=40
"""

import sys
from collections.abc import Sequence

import numpy as np

from trainer.config import load_config
from trainer.data import Steps, load_corpus
from trainer.learner.learner import Learner
from trainer.resources.environment import configure
from trainer.training.step import Run, workload
from trainer.training.task import Task

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def losses(overrides: Sequence[str]) -> list[float]:
    config = load_config(overrides)
    corpus = load_corpus(config)
    steps = Steps(corpus, config)
    task = Task(Learner(config, workload=workload(corpus, steps)))
    run = Run(task, task.stored_steps(steps), corpus, steps)
    return [run.step(step + 1).loss for step in range(steps.total)]


def main() -> None:
    overrides = [f"model.path={MODEL}", *sys.argv[1:]]
    configure(load_config(overrides))
    bf16, fp8 = (np.array(losses([*overrides, f"precision={precision}"])) for precision in ("bf16", "fp8"))
    print("step   bf16    fp8")
    for step, pair in enumerate(zip(bf16, fp8, strict=True), 1):
        print(f"{step:4} {pair[0]:.4f} {pair[1]:.4f}")
    gaps = fp8 / bf16 - 1
    print(f"FP8 against bf16: {gaps.mean():+.2%} on average, {abs(gaps).max():.2%} at most.")


if __name__ == "__main__":
    main()
