"""Direct preference optimization: the mean over pairs, against the weights that the run started from."""

from typing import TYPE_CHECKING

from trainer.objectives import Objective

if TYPE_CHECKING:
    from trainer.objectives import NDArray, Output, Record, Targets, Tensor


class Dpo(Objective):
    pairs = reference = True
    lr = 5e-6

    def weights(self, record: Record) -> list[NDArray]:
        chosen, rejected = record.samples
        return [chosen.trained, -1 * rejected.trained]

    def count(self, record: Record) -> int:
        return 1

    def loss(self, logprobs: Tensor, targets: Targets) -> Tensor:
        from torch.nn.functional import logsigmoid

        return -logsigmoid(self.config.beta * targets.sums(logprobs - targets.logprobs))

    def metrics(self, output: Output) -> dict[str, float]:
        chosen, rejected = self.config.beta * output.batch.by_pair(output.flat - output.batch.targets.logprobs).T
        return {
            "rewards/chosen": float(chosen.sum()),
            "rewards/rejected": float(rejected.sum()),
            "rewards/margins": float((chosen - rejected).sum()),
            "rewards/accuracies": float((chosen > rejected).sum()),
        }
