"""Each module here is one objective: `objective=dpo` is the class `Dpo` in dpo.py.

The config loads them by name, so they import PyTorch only inside their methods.
"""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

    from trainer.config.schema import ObjectiveConfig
    from trainer.data.sample import Record
    from trainer.learner.learner import Output
    from trainer.learner.losses import Targets


class Objective(ABC):
    """A step's loss is the sum of its records' losses, divided by the sum of their counts."""

    pairs: ClassVar[bool] = False  # records are preference pairs
    reference: ClassVar[bool] = False  # pairs are scored by the starting weights first, and dropout is off
    additive: ClassVar[bool] = False  # the loss is a sum over targets, so a record may span micro-batches
    perplexity: ClassVar[bool] = False  # the loss is a mean negative log-probability
    lr: ClassVar[float | None] = None  # the default, in place of the adapter's

    def __init__(self, config: ObjectiveConfig) -> None:
        assert self.pairs or not self.reference, "Only an objective on pairs can have a reference."
        self.config = config

    def weights(self, record: Record) -> list[NDArray]:
        """For each sample, [length]. A token of weight 0 is not scored."""
        return [sample.trained for sample in record.samples]

    def count(self, record: Record) -> int:
        return sum(int(sample.trained.sum()) for sample in record.samples)

    @abstractmethod
    def loss(self, logprobs: Tensor, targets: Targets) -> Tensor:
        """[targets] -> [records]"""

    def metrics(self, output: Output) -> dict[str, float]:
        """Sums, which are divided by the loss's denominator."""
        return {}
