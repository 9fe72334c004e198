"""Gives a trainer that is built on Transformers' `Trainer` the job's steps, and times them.

Only the choice of rows is replaced. Collation, loss, backward pass, optimizer and logging are the trainer's own.
"""

import itertools
from collections.abc import Callable
from typing import Any

from peft.helpers import disable_input_dtype_casting
from transformers import TrainerCallback

from bench.peers.job import Job, Recorder, Row


class Timer(TrainerCallback):
    def __init__(self, job: Job) -> None:
        self.recorder = Recorder(job)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.recorder.begin()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            self.recorder.step(float(logs["loss"]), float(logs["grad_norm"]))


class Tokenized:
    """For a DPO trainer whose rows are tokenized already."""

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset


def train(trainer: Any, job: Job, collate: Callable[[list[Row]], Any]) -> None:
    """The trainer's data set must be `job.rows`. For DPO it has gained the reference's log-probabilities."""
    if trainer.accelerator.num_processes != job.ranks:
        raise RuntimeError(f"The trainer runs on {trainer.accelerator.num_processes} ranks, not on {job.ranks}.")
    rows, steps, done = iter(trainer.train_dataset), iter(job.steps), 0

    def get_batch_samples(_: Any, __: int, device: Any) -> tuple[list[Any], Any]:
        nonlocal done
        batches = [collate(list(itertools.islice(rows, len(micro)))) for micro in next(steps)[job.rank]]
        # Trainer updates when its running count of micro-batches is a multiple of this, and steps differ in size.
        done += len(batches)
        trainer.args.gradient_accumulation_steps = done
        return batches, trainer._get_num_items_in_batch(batches, device)

    # With no length to go by, Trainer takes an epoch for max_steps times this many micro-batches.
    trainer.args.gradient_accumulation_steps = len(job.rows)
    trainer.get_train_dataloader = lambda: iter(())
    trainer.get_batch_samples = get_batch_samples
    trainer.add_callback(Timer(job))
    with disable_input_dtype_casting(trainer.model):  # autocast would only undo PEFT's cast to fp32
        trainer.train()
