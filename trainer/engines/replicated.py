"""`ddp`: every rank holds the whole model, and gradients are reduced once a step."""

from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.engines.base import Engine, Setup
from trainer.engines.optimizer import Optimizer
from trainer.engines.pieces import Piece, materialize, move_buffers, whole

BUCKET = 2**22  # elements


class ReplicatedEngine(Engine):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        device = self.world.device
        move_buffers(self.scorer, device)
        self._trained, self._masters = {}, {}
        for name, parameter in self.scorer.lm.named_parameters():
            materialize(parameter, device)
            if parameter.requires_grad:
                self._trained[name] = parameter
                self._masters[name] = whole(parameter.float())  # under fp32, the parameter itself
            (self._masters.get(name) or whole(parameter)).load(setup.weights, name)
        self.refresh()

        sizes = [parameter.numel() for parameter in self._trained.values()]
        self._flat_grad = torch.zeros(sum(sizes), device=device)
        self._grads = dict(zip(self._trained, self._flat_grad.split(sizes), strict=True))
        self._bucket = _Bucket()
        for name, parameter in self._trained.items():
            hook = self._bucket.collect if "lora_" in name else _accumulate
            parameter.register_post_accumulate_grad_hook(partial(hook, self._grads[name]))
        offload = setup.config.parallel.offload != "none"
        self.optimizer = Optimizer(setup.config.optim, self._masters, device, self.world.size, offload)

    def backward(self, loss: Tensor, last: bool) -> None:
        loss.backward()
        self._bucket.flush()

    def step(self, lr: float) -> float:
        dist.all_reduce(self._flat_grad, group=self.world.data.group)
        norm = self.optimizer.step(self._masters, self._grads, lr)
        self._flat_grad.zero_()
        self.refresh()
        return norm

    def masters(self) -> dict[str, Piece]:
        return self._masters

    def refresh(self) -> None:
        compute = [parameter.detach().view(-1) for parameter in self._trained.values()]
        torch._foreach_copy_(compute, [piece.values for piece in self._masters.values()])


class _Bucket:
    """An adapter has hundreds of small gradients, which would each take a kernel launch to add to their sums."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Tensor, Tensor]] = []  # (sum, term)
        self._elements = 0

    def collect(self, total: Tensor, parameter: Tensor) -> None:
        self._waiting.append((total, _take(parameter)))
        self._elements += len(total)
        if self._elements >= BUCKET:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            totals, terms = zip(*self._waiting, strict=True)
            # Only tensors of one type are added in one launch.
            torch._foreach_add_(totals, torch.cat(terms).float().split([len(total) for total in totals]))
        self._waiting, self._elements = [], 0


def _take(parameter: Tensor) -> Tensor:
    grad, parameter.grad = parameter.grad, None
    assert grad is not None
    return grad.flatten()


def _accumulate(total: Tensor, parameter: Tensor) -> None:
    total += _take(parameter)
