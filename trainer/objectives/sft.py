"""Supervised fine-tuning: the mean over targets of the negative log-probability."""

from typing import TYPE_CHECKING

from trainer.objectives import Objective

if TYPE_CHECKING:
    from trainer.objectives import Targets, Tensor


class Sft(Objective):
    additive = perplexity = True

    def loss(self, logprobs: Tensor, targets: Targets) -> Tensor:
        return -targets.sums(logprobs)
