"""The seam between the learner and an engine."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.config import Config
from trainer.distributed.job import World
from trainer.engines.optimizer import Optimizer
from trainer.engines.pieces import Piece
from trainer.model.scorer import DeviceForest, Scorer, Scores
from trainer.model.weights import Weights


@dataclass(frozen=True)
class Setup:
    name: str
    scorer: Scorer  # on the meta device
    weights: Weights
    dtype: torch.dtype  # for compute
    config: Config
    world: World


class Engine(ABC):
    """Every method is collective. Gradients add up, over calls and over ranks, in fp32, until `step`."""

    optimizer: Optimizer

    def __init__(self, setup: Setup) -> None:
        self.name, self.scorer, self.world = setup.name, setup.scorer, setup.world

    def forward(self, forest: DeviceForest) -> Scores:
        return self.scorer(forest)

    @abstractmethod
    def backward(self, loss: Tensor, last: bool) -> None:
        """`last` is false while more micro-batches are certain to come before the next step."""

    @abstractmethod
    def step(self, lr: float) -> float:
        """Update and clear the gradients. Returns their norm; if it is not finite, the update is skipped."""

    @abstractmethod
    def masters(self) -> dict[str, Piece]:
        """This rank's piece of each trainable parameter, in fp32."""

    @abstractmethod
    def refresh(self) -> None:
        """Make the compute weights follow the masters, after these were written to."""
