"""The one view of sharded state. Every engine gives a rank one unbroken stretch of each flattened parameter."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.model.weights import Weights

READ_ELEMENTS = 2**22


@dataclass(frozen=True)
class Piece:
    """values: [length], a live view of the elements from `start` on. It may be empty."""

    shape: torch.Size  # of the whole parameter
    start: int
    values: Tensor

    def load(self, weights: Weights, name: str) -> None:
        for low in range(0, len(self.values), READ_ELEMENTS):
            part = self.values[low : low + READ_ELEMENTS]
            part.copy_(weights.read(name, self.start + low, self.start + low + len(part)))


def whole(tensor: Tensor) -> Piece:
    return Piece(tensor.shape, 0, tensor.detach().view(-1))


def materialize(parameter: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> None:
    """Give a meta parameter new storage and keep its identity, so that tied weights stay tied."""
    empty = torch.empty_like(parameter, device=device, dtype=dtype)
    torch.utils.swap_tensors(parameter, torch.nn.Parameter(empty, parameter.requires_grad))


def move_buffers(module: torch.nn.Module, device: torch.device) -> None:
    for each in module.modules():
        for name, buffer in each.named_buffers(recurse=False):
            setattr(each, name, buffer.to(device))
