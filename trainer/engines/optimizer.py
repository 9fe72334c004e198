"""Clipping and the update, on a rank's pieces. Every engine runs this same code."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.config.schema import OptimConfig
from trainer.engines.pieces import Piece
from trainer.engines.rules import AdamW, AdamW8bit, Sgd, State, is_decayed
from trainer.resources.environment import cores_per_rank

RULES = {"sgd": Sgd, "adamw": AdamW, "adamw8bit": AdamW8bit}
NORM_ELEMENTS = 2**24  # a CPU copies so many to fp64 at a time


@contextmanager
def host_threads(masters: dict[str, Piece], device: torch.device) -> Iterator[None]:
    """While a GPU's rank updates weights on the host, it gets its share of the node's cores.

    torchrun leaves each rank one thread. Any other number was somebody's choice, and stays.
    """
    if torch.get_num_threads() > 1 or next(iter(masters.values())).values.device.type == device.type:
        yield
        return
    torch.set_num_threads(cores_per_rank())
    try:
        yield
    finally:
        torch.set_num_threads(1)


class Optimizer:
    def __init__(
        self, config: OptimConfig, masters: dict[str, Piece], device: torch.device, replicas: int, offload: bool
    ) -> None:
        """`replicas` ranks hold each element. With `offload`, the moments stay in host memory."""
        self.config, self.device, self.replicas = config, device, replicas
        self.steps = 0
        self._rule = RULES[config.name](config, masters, offload)

    def state(self) -> State:
        """Each kind of moment by parameter, in fp32. After writing to it, call `restore`."""
        return self._rule.state()

    def restore(self, state: State, steps: int) -> None:
        self._rule.restore(state)
        self.steps = steps

    def step(self, masters: dict[str, Piece], grads: dict[str, Tensor], lr: float) -> float:
        """Returns the norm before clipping. If that is not finite, nothing changes, on any rank."""
        with torch.no_grad(), host_threads(masters, self.device):
            return self._step(masters, grads, lr)

    def _step(self, masters: dict[str, Piece], grads: dict[str, Tensor], lr: float) -> float:
        grads = {name: grad for name, grad in grads.items() if len(grad)}
        norm = self._norm(list(grads.values()))
        if not math.isfinite(norm):
            return norm
        self.steps += 1
        limit = self.config.max_grad_norm
        if grads and limit is not None and norm > limit:
            torch._foreach_mul_(list(grads.values()), limit / (norm + 1e-6))
        for decays in (True, False):
            if names := [name for name in grads if is_decayed(masters[name]) == decays]:
                weights = [masters[name].values for name in names]
                decay = self.config.weight_decay * decays
                self._rule.update(names, weights, [grads[name] for name in names], self.steps, lr, decay)
        return norm

    def _norm(self, grads: list[Tensor]) -> float:
        squares = torch.zeros((), dtype=torch.float64, device=self.device)
        if grads:
            # A CPU sums a long fp32 vector with a visible error.
            parts = grads if grads[0].is_cuda else [part for grad in grads for part in grad.split(NORM_ELEMENTS)]
            norms = torch._foreach_norm(parts, 2, dtype=None if grads[0].is_cuda else torch.float64)
            squares += torch.stack(norms).double().square().sum().to(self.device)
        dist.all_reduce(squares)
        return math.sqrt(squares.item() / self.replicas)
