"""What each `objective` makes of records: the learner's input, the loss and its denominator."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from trainer.batch import Batch, Datum
from trainer.data.sample import Record, Sample
from trainer.learner import Learner, Output
from trainer.metrics import RowLoss
from trainer.objectives import Objective, cross_entropy, dpo
from trainer.reference_scores import ReferenceScores, Scores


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


class Dpo(Sft):
    """The mean over pairs of the DPO loss, against the weights that the run started from."""

    def __init__(self, learner: Learner, reference: ReferenceScores) -> None:
        super().__init__(learner)
        self.reference, self.beta = reference, learner.config.objective.beta
        self.objective = partial(dpo, beta=self.beta)

    def pack(self, records: Sequence[Record], split: str) -> Work:
        scores = self.reference.of(split, [record.index for record in records])
        return Work(records, _pack_pairs(self.learner, records, scores), [1] * len(records))

    def sums(self, output: Output) -> dict[str, float]:
        gains = (output.flat - output.batch.targets.logprobs).double().split(output.batch.counts)
        chosen, rejected = self.beta * np.array([float(gain.sum()) for gain in gains]).reshape(-1, 2).T
        return {
            "rewards/chosen": float(chosen.sum()),
            "rewards/rejected": float(rejected.sum()),
            "rewards/margins": float((chosen - rejected).sum()),
            "rewards/accuracies": float((chosen > rejected).sum()),
        }


def answer_logprobs(learner: Learner, pairs: Sequence[Record], training: bool) -> Scores:
    """As a step on just these pairs computes them, or else an evaluation."""
    batch = _pack_pairs(learner, pairs, np.zeros((len(pairs), 2)))
    answers = learner.logprobs(batch, training).double().split(batch.counts)
    return np.array([float(answer.sum()) for answer in answers]).reshape(-1, 2)


def _pack_pairs(learner: Learner, pairs: Sequence[Record], reference: Scores) -> Batch:
    data = [
        datum_of(sample, sign, logprob)
        for pair, scores in zip(pairs, reference, strict=True)
        for sample, sign, logprob in zip(pair.samples, (1, -1), scores, strict=True)
    ]
    return learner.pack(data, [2] * len(pairs), coupled=True)
