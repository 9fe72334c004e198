"""An objective joined to a learner: records in, packed work out."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trainer.data import Steps
from trainer.data.sample import Record, Sample
from trainer.learner.batch import Batch, Datum
from trainer.learner.learner import Learner, Output
from trainer.metrics import RowLoss
from trainer.training.reference_scores import ReferenceScores


@dataclass(frozen=True)
class Work:
    """Records, packed. `counts` are their shares of the denominator."""

    records: Sequence[Record]
    batch: Batch
    counts: list[int]

    def rows(self, output: Output) -> list[RowLoss]:
        parts = zip(self.records, output.losses.tolist(), self.counts, strict=True)
        return [RowLoss(record.origin, record.source, loss, count) for record, loss, count in parts]


StepSource = Callable[[int], Work]  # from a step's number


def datum_of(sample: Sample, weights: NDArray | None = None, logprob: float | None = None) -> Datum:
    weights = (sample.trained if weights is None else weights)[1:].astype(np.float32)
    # Only an answer's total matters, so it is spread evenly over its targets.
    logprobs = None if logprob is None else np.full(len(weights), logprob / np.count_nonzero(weights))
    return Datum(sample.tokens[:-1], sample.tokens[1:], weights, logprobs=logprobs)


class Task:
    def __init__(self, learner: Learner, reference: ReferenceScores | None = None) -> None:
        self.learner, self.objective, self.reference = learner, learner.config.objective.build(), reference

    def pack(self, records: Sequence[Record], split: str) -> Work:
        samples = [sample for record in records for sample in record.samples]
        weights = [each for record in records for each in self.objective.weights(record)]
        scores = [self.reference.of(split, [record.index for record in records]).flat] if self.reference else []
        data = list(map(datum_of, samples, weights, *scores, strict=True))
        batch = self.learner.pack(data, [len(each.samples) for each in records], coupled=not self.objective.additive)
        return Work(records, batch, list(map(self.objective.count, records)))

    def stored_steps(self, steps: Steps) -> StepSource:
        """Each step is packed while the one before it runs."""
        packer = ThreadPoolExecutor(1, "packer")
        ahead: dict[int, Future[Work]] = {}

        def pack(step: int) -> Work:
            return self.pack(steps.records(step), "train")

        def take(step: int) -> Work:
            work = ahead.pop(step).result() if step in ahead else pack(step)
            ahead[step + 1] = packer.submit(pack, step + 1)
            return work

        return take
