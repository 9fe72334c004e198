"""A run, from top to bottom."""

import logging
import math

from trainer.config import Config, dump_config
from trainer.data import Steps, load_corpus
from trainer.distributed import Job
from trainer.errors import UserError
from trainer.hub import model_folder
from trainer.learner import Learner
from trainer.metrics import StepRecord, Tracker, profiled
from trainer.model.build import open_model
from trainer.reference import build_task
from trainer.run import Run, evaluate, workload

log = logging.getLogger(__name__)


def train(config: Config, job: Job) -> None:
    # No process group exists yet, so however long this takes, no collective can time out.
    corpus = load_corpus(config)
    steps = Steps(corpus, config)
    model = open_model(config, model_folder(config))
    world = job.connect()

    if world.rank == 0:
        config.run_dir.mkdir(parents=True, exist_ok=True)
        (config.run_dir / "config.yaml").write_text(dump_config(config))
    learner = Learner(config, world, workload(corpus, steps), model)
    log.info("\n".join(corpus.describe() + learner.describe()))
    task = build_task(learner, corpus, steps)
    assert task is not None
    run = Run(task, corpus, steps)

    with Tracker(config, run.info()) as tracker:
        for step in range(steps.total + 1):
            if step:
                with profiled(config, step, world.device):
                    record = run.step(step)
                tracker.step(record)
                if tracker.skipped_in_a_row >= config.train.max_skipped_steps:
                    raise UserError(_diverged(record, tracker.skipped_in_a_row))
            every = config.eval.every_steps or steps.total
            due = len(corpus.eval) and (step % every == 0 or step == steps.total)
            if due and (evaluation := evaluate(task, corpus, step)):
                tracker.evaluation(evaluation)
            if tracker.should_stop:
                break


def _diverged(record: StepRecord, count: int) -> str:
    rows = [row for row in record.rows if not math.isfinite(row.loss)] or record.rows
    named = ", ".join(row.origin for row in rows[:8]) + (f" and {len(rows) - 8} more" if len(rows) > 8 else "")
    return (
        f"The loss or gradient was not finite in {count} steps in a row, and they were skipped. "
        f"Rows of step {record.step}: {named}. Check these rows, or lower optim.lr."
    )
