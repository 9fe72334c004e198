"""The reference log-probabilities of pairs, computed before the first step so that no second model is held.

Each batch is scored exactly as its step or evaluation will run it, so that the rounding of policy and reference
cancels while their weights are the same.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from trainer.config import Config
from trainer.data import Corpus, Steps
from trainer.data.sample import Record
from trainer.data.steps import eval_batches
from trainer.learner.learner import Learner
from trainer.training.reference_scores import DamagedScores, Pairs, ReferenceScores, Scores
from trainer.training.task import Task

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 60


def build_task(
    learner: Learner,
    corpus: Corpus,
    steps: Steps | None,
    kept: Path | None = None,
    interrupted: Callable[[], bool] = lambda: False,
) -> Task | None:
    """The objective's task, or None if interrupted. Unless `is_scored`, the learner must have its starting weights.

    What was computed is stored in `kept`, whose name must identify the data and those weights.
    """
    config, first, task = learner.config, learner.world.rank == 0, Task(learner)
    if not task.objective.reference:
        return task
    splits, known = {"train": corpus.train, "eval": corpus.eval}, None
    try:
        known = ReferenceScores.read(kept) if kept and first else None
    except DamagedScores as damage:
        log.warning("%s It is scored again.", damage)
    known = learner.world.gather(known)[0] or ReferenceScores(
        by_pair={name: np.full((len(split), 2), np.nan) for name, split in splits.items()},
        by_batch=None if config.precision == "fp32" else {},  # there, packing moves the loss by about 1e-6
    )

    batches = deque(known.missing(_batches(config, corpus, steps)))
    left = sum(len(indices) for _, indices in batches)
    if left:
        log.info("Scoring %d pairs under the reference model.", left)
    seconds = 60 * (config.checkpoint.every_minutes or math.inf)
    stopped, stored, told = bool(batches) and interrupted(), time.monotonic(), time.monotonic()
    while batches and not stopped:
        name, indices = batches.popleft()
        known.add(name, indices, answer_logprobs(task, [splits[name][i] for i in indices], name))
        left, stopped, now = left - len(indices), bool(batches) and interrupted(), time.monotonic()
        if kept and first and (stopped or not batches or now - stored > seconds):
            known.write(kept)
            stored = now
        if now - told > PROGRESS_SECONDS:
            log.info("%d pairs are left to score.", left)
            told = now
    return None if batches else Task(learner, known)


def answer_logprobs(task: Task, pairs: list[Record], split: str) -> Scores:
    """As a step or an evaluation on just these pairs computes them."""
    batch = task.pack(pairs, split).batch
    return batch.by_pair(task.learner.logprobs(batch, training=split == "train")).numpy()


def is_scored(config: Config, corpus: Corpus, steps: Steps, kept: Path) -> bool:
    """Whether `kept` is sound and holds the whole run's reference, so that `build_task` has nothing to score."""
    try:
        known = ReferenceScores.read(kept)
    except DamagedScores:
        return False
    return known is not None and not known.missing(_batches(config, corpus, steps))


def _batches(config: Config, corpus: Corpus, steps: Steps | None) -> Iterator[Pairs]:
    if steps:
        yield from (("train", steps.indices(step + 1).tolist()) for step in range(steps.total))
    yield from (("eval", list(indices)) for indices in eval_batches(config, corpus))
