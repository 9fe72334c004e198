"""Direct preference optimization."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from trainer.data.sample import Record
from trainer.learner.batch import Batch
from trainer.learner.learner import Learner, Output
from trainer.learner.losses import Targets
from trainer.objectives.reference_scores import ReferenceScores, Scores
from trainer.objectives.sft import Sft, Work, datum_of


def dpo(logprobs: Tensor, targets: Targets, beta: float) -> Tensor:
    """A group is a pair, with weight 1 on the chosen answer and -1 on the rejected one."""
    return -F.logsigmoid(beta * targets.sums(logprobs - targets.logprobs))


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
