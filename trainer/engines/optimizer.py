"""Clipping and the update, on a rank's pieces. Every engine runs this same code."""

import math
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.adamw import adamw

from trainer.config.schema import OptimConfig
from trainer.engines.pieces import Piece

MOMENTS = ("exp_avg", "exp_avg_sq")
STREAM_ELEMENTS = 2**26  # how much offloaded state visits the device at a time


class Optimizer:
    def __init__(
        self,
        config: OptimConfig,
        masters: dict[str, Piece],
        device: torch.device,
        replicas: int,
        offload: bool,
    ) -> None:
        """`replicas` ranks hold each element. With `offload`, the moments stay in host memory."""
        self.config, self.device, self.replicas, self.offload = config, device, replicas, offload
        self.steps = 0
        self.moments = {
            kind: {name: replace(piece, values=self._zeros(piece.values)) for name, piece in masters.items()}
            for kind in (MOMENTS if config.name != "sgd" else ())
        }

    def _zeros(self, like: Tensor) -> Tensor:
        return torch.zeros(len(like), pin_memory=like.is_cuda) if self.offload else torch.zeros_like(like)

    @torch.no_grad()
    def step(self, masters: dict[str, Piece], grads: dict[str, Tensor], lr: float) -> float:
        """Returns the norm before clipping. If that is not finite, nothing changes, on any rank."""
        grads = {name: grad for name, grad in grads.items() if len(grad)}
        norm = self._norm(list(grads.values()))
        if not math.isfinite(norm):
            return norm
        self.steps += 1
        limit = self.config.max_grad_norm
        if grads and limit is not None and norm > limit:
            torch._foreach_mul_(list(grads.values()), limit / (norm + 1e-6))
        # As in Transformers' Trainer, biases and norm weights do not decay.
        for decays in (True, False):
            if names := [name for name in grads if (len(masters[name].shape) > 1) == decays]:
                state = [[kind[name].values for name in names] for kind in self.moments.values()]
                tensors = [masters[name].values for name in names], [grads[name] for name in names], *state
                self._update(tensors, lr, self.config.weight_decay * decays)
        return norm

    def _norm(self, grads: list[Tensor]) -> float:
        squares = torch.zeros((), dtype=torch.float64, device=self.device)
        if grads:
            # A CPU sums a long fp32 vector with a visible error.
            norms = torch._foreach_norm(grads, 2, dtype=None if grads[0].is_cuda else torch.float64)
            squares += torch.stack(norms).double().square().sum().to(self.device)
        dist.all_reduce(squares)
        return math.sqrt(squares.item() / self.replicas)

    def _update(self, tensors: tuple[list[Tensor], ...], lr: float, decay: float) -> None:
        """tensors: weights, gradients, then each moment."""
        if self.config.name == "sgd":
            weights, grads = tensors
            torch._foreach_mul_(weights, 1 - lr * decay)
            torch._foreach_add_(weights, grads, alpha=-lr)
        elif not self.offload:
            self._adamw(tensors, lr, decay)
        else:
            for piece in zip(*tensors, strict=True):
                for weight, grad, *kept in zip(*(x.split(STREAM_ELEMENTS) for x in piece), strict=True):
                    visiting = [x.to(weight.device, non_blocking=True, copy=True) for x in kept]
                    self._adamw(tuple([x] for x in (weight, grad, *visiting)), lr, decay)
                    torch._foreach_copy_(kept, visiting)

    def _adamw(self, tensors: tuple[list[Tensor], ...], lr: float, decay: float) -> None:
        weights, grads, means, squares = tensors
        done = list(torch.full((len(weights),), self.steps - 1.0, device=weights[0].device))
        beta1, beta2 = self.config.betas
        adamw(
            weights,
            grads,
            means,
            squares,
            [],
            done,
            fused=True,
            amsgrad=False,
            beta1=beta1,
            beta2=beta2,
            lr=lr,
            weight_decay=decay,
            eps=self.config.eps,
            maximize=False,
        )
