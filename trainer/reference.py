"""DPO's reference log-probabilities, computed before the first step so that no second model is held."""

import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np

from trainer.cache import replacing
from trainer.data import Corpus, Steps
from trainer.learner import Learner
from trainer.tasks import Dpo, Sft, answer_logprobs

log = logging.getLogger(__name__)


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

    trained = {record.index for step in range(steps.total) for record in steps.records(step + 1)} if steps else ()
    used = {"train": sorted(trained), "eval": range(len(corpus.eval))}
    size = learner.config.train.batch_size
    missing = {name: [i for i in used[name] if np.isnan(known[name][i, 0])] for name in splits}
    chunks = [(name, rows[i : i + size]) for name, rows in missing.items() for i in range(0, len(rows), size)]
    if chunks:
        log.info("Scoring %d pairs under the reference model.", sum(map(len, missing.values())))
    before = len(chunks)
    while chunks and not interrupted():
        name, rows = chunks.pop(0)
        known[name][rows] = answer_logprobs(learner, [splits[name][i] for i in rows])
    if kept and learner.world.rank == 0 and len(chunks) < before:  # SLURM's job takes a newer file for progress
        with replacing(kept) as file:
            np.savez(file, **known)
    return None if chunks else Dpo(learner, known)
