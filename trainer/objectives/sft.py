"""Supervised fine-tuning, whose packing and counting other objectives adapt."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainer.data.sample import Record, Sample
from trainer.learner.batch import Batch, Datum
from trainer.learner.learner import Learner, Output
from trainer.learner.losses import Objective, cross_entropy
from trainer.metrics import RowLoss


@dataclass(frozen=True)
class Work:
    """Records, packed. `counts` are their shares of the denominator."""

    records: Sequence[Record]
    batch: Batch
    counts: list[int]

    def rows(self, output: Output) -> list[RowLoss]:
        parts = zip(self.records, output.losses.tolist(), self.counts, strict=True)
        return [RowLoss(record.origin, record.source, loss, count) for record, loss, count in parts]


def datum_of(sample: Sample, sign: float = 1.0, logprob: float | None = None) -> Datum:
    weights = sample.trained[1:] * np.float32(sign)
    # Only an answer's total matters, so it is spread evenly over its targets.
    logprobs = None if logprob is None else np.full(len(weights), logprob / np.count_nonzero(weights))
    return Datum(sample.tokens[:-1], sample.tokens[1:], weights, logprobs=logprobs)


class Sft:
    """The mean over targets of the negative log-probability."""

    def __init__(self, learner: Learner) -> None:
        self.learner = learner
        self.objective: Objective = cross_entropy

    def pack(self, records: Sequence[Record], split: str) -> Work:
        data = [datum_of(sample) for record in records for sample in record.samples]
        batch = self.learner.pack(data, [len(record.samples) for record in records])
        return Work(records, batch, np.bincount(batch.targets.group.numpy()).tolist())

    def sums(self, output: Output) -> dict[str, float]:
        """Further metrics, as sums that share the loss's denominator."""
        return {}
