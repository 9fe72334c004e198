"""DPO's reference log-probabilities, computed before the first step so that no second model is held."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

import numpy as np

from trainer.cache import replacing
from trainer.data import Corpus, Steps
from trainer.learner import Learner
from trainer.tasks import Dpo, Sft, answer_logprobs

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 60


def build_task(
    learner: Learner,
    corpus: Corpus,
    steps: Steps | None,
    kept: Path | None = None,
    interrupted: Callable[[], bool] = lambda: False,
) -> Sft | None:
    """The objective's task, or None if interrupted. Call it while the learner has its starting weights.

    What was computed is stored in `kept`, whose name must identify the data and those weights.
    """
    if learner.config.objective.name == "sft":
        return Sft(learner)
    splits = {"train": corpus.train, "eval": corpus.eval}
    known = dict(np.load(kept)) if kept and kept.exists() and learner.world.rank == 0 else None
    known = learner.world.gather(known)[0] or {name: np.full((len(s), 2), np.nan) for name, s in splits.items()}

    trained = np.zeros(len(corpus.train), bool)
    if steps:
        for step in range(steps.total):
            trained[steps.indices(step + 1)] = True
    used, size = {"train": trained, "eval": True}, learner.config.train.batch_size
    missing = {name: np.flatnonzero(used[name] & np.isnan(known[name][:, 0])).tolist() for name in splits}
    chunks = deque((name, rows[i : i + size]) for name, rows in missing.items() for i in range(0, len(rows), size))
    left = sum(map(len, missing.values()))
    if left:
        log.info("Scoring %d pairs under the reference model.", left)
    seconds = 60 * (learner.config.checkpoint.every_minutes or math.inf)
    stopped, stored, told = bool(chunks) and interrupted(), time.monotonic(), time.monotonic()
    while chunks and not stopped:
        name, rows = chunks.popleft()
        known[name][rows] = answer_logprobs(learner, [splits[name][i] for i in rows])
        left, stopped, now = left - len(rows), bool(chunks) and interrupted(), time.monotonic()
        if kept and learner.world.rank == 0 and (stopped or not chunks or now - stored > seconds):
            with replacing(kept) as file:
                np.savez(file, **known)
            stored = now
        if now - told > PROGRESS_SECONDS:
            log.info("%d pairs are left to score.", left)
            told = now
    return None if chunks else Dpo(learner, known)
