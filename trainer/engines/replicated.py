"""`ddp`: every rank holds the whole model, and gradients are reduced once a step."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.engines.base import Engine, Setup
from trainer.engines.optimizer import Optimizer
from trainer.engines.pieces import Piece, materialize, move_buffers, whole

BUCKET = 2**22  # elements


class TrainedState:
    """The fp32 weights, gradient sums and optimizer of what is trained. It holds nothing of the frozen base."""

    def __init__(self, setup: Setup) -> None:
        world, config = setup.world, setup.config
        self.masters = {}
        for name, parameter in _trained(setup).items():
            # In fp32 a weight is its own master, except LoRA's, whose place another adapter may take.
            self.masters[name] = whole(parameter.to(torch.float32, copy="lora_" in name))
            self.masters[name].load(setup.weights, name)
        sizes = [len(piece.values) for piece in self.masters.values()]
        self.flat_grad = torch.zeros(sum(sizes), device=world.device)
        self.grads = dict(zip(self.masters, self.flat_grad.split(sizes), strict=True))
        offload = config.parallel.offload != "none"
        self.optimizer = Optimizer(config.optim, self.masters, world.device, world.size, offload)


class ReplicatedEngine(Engine):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        move_buffers(self.scorer, self.world.device)
        self._trained, self._sums = _trained(setup), _Sums()
        for name, parameter in self.scorer.lm.named_parameters():
            materialize(parameter, self.world.device)
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(partial(self._sums.collect, name))
            else:
                whole(parameter).load(setup.weights, name)
        self.use(TrainedState(setup))

    def use(self, state: TrainedState) -> None:
        """Put a LoRA adapter of the same shapes on the base. The one before it keeps its whole state."""
        self.state, self.optimizer, self._sums.totals = state, state.optimizer, state.grads
        self.refresh()

    def backward(self, loss: Tensor, last: bool) -> None:
        loss.backward()
        self._sums.flush()

    def step(self, lr: float) -> float:
        dist.all_reduce(self.state.flat_grad, group=self.world.data.group)
        norm = self.optimizer.step(self.state.masters, self.state.grads, lr)
        self.state.flat_grad.zero_()
        self.refresh()
        return norm

    def masters(self) -> dict[str, Piece]:
        return self.state.masters

    def refresh(self) -> None:
        compute = [parameter.detach().view(-1) for parameter in self._trained.values()]
        torch._foreach_copy_(compute, [piece.values for piece in self.state.masters.values()])


def _trained(setup: Setup) -> dict[str, torch.nn.Parameter]:
    return {name: parameter for name, parameter in setup.scorer.lm.named_parameters() if parameter.requires_grad}


class _Sums:
    """Adds each finished gradient to its sum. LoRA's hundreds of small ones wait, to share a kernel launch.

    The parameters' hooks hold it, so it must not hold them: the garbage collector does not see that cycle.
    """

    def __init__(self) -> None:
        self.totals: dict[str, Tensor] = {}
        self._waiting: list[tuple[Tensor, Tensor]] = []  # (sum, term)
        self._elements = 0

    def collect(self, name: str, parameter: Any) -> None:
        total, term, parameter.grad = self.totals[name], parameter.grad.flatten(), None
        if "lora_" not in name:
            total += term
            return
        self._waiting.append((total, term))
        self._elements += len(total)
        if self._elements >= BUCKET:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            totals, terms = zip(*self._waiting, strict=True)
            # Only tensors of one type are added in one launch.
            torch._foreach_add_(totals, torch.cat(terms).float().split([len(total) for total in totals]))
        self._waiting, self._elements = [], 0
