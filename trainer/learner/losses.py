"""Target log-probabilities -> loss. A loss returns one sum for each group; the caller owns the denominator."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

PPO_CLIP = 0.2


@dataclass(frozen=True)
class Targets:
    """What is known about each target. Every tensor is [targets]."""

    weights: Tensor
    advantages: Tensor
    logprobs: Tensor  # under the sampling or reference model
    group: Tensor  # which sum it belongs to
    groups: int

    def map(self, change: Callable[[Tensor], Tensor]) -> Targets:
        columns = self.weights, self.advantages, self.logprobs, self.group
        weights, advantages, logprobs, group = map(change, columns)
        return Targets(weights, advantages, logprobs, group, self.groups)

    def select(self, index: Tensor) -> Targets:
        return self.map(lambda column: column[index])

    def sums(self, values: Tensor) -> Tensor:
        """[targets] -> [groups], weighted."""
        return values.new_zeros(self.groups).index_add(0, self.group, values * self.weights)


Loss = Callable[[Tensor, Targets], Tensor]


def cross_entropy(logprobs: Tensor, targets: Targets) -> Tensor:
    return -targets.sums(logprobs)


def importance_sampling(logprobs: Tensor, targets: Targets) -> Tensor:
    return -targets.sums((logprobs - targets.logprobs).exp() * targets.advantages)


def ppo(logprobs: Tensor, targets: Targets) -> Tensor:
    ratio = (logprobs - targets.logprobs).exp()
    clipped = ratio.clamp(1 - PPO_CLIP, 1 + PPO_CLIP)
    return -targets.sums(torch.minimum(ratio * targets.advantages, clipped * targets.advantages))


# name -> (loss, the fields that each Datum must have)
LOSSES: dict[str, tuple[Loss, tuple[str, ...]]] = {
    "cross_entropy": (cross_entropy, ()),
    "importance_sampling": (importance_sampling, ("logprobs", "advantages")),
    "ppo": (ppo, ("logprobs", "advantages")),
}
