"""A linear layer whose two large products run in FP8, each operand scaled by its largest magnitude."""

from typing import Any

import torch
from torch import Tensor

ALIGNMENT = 16  # FP8 products need both of the weight's sizes to be multiples of this


def _cast(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    limit = torch.finfo(dtype).max
    scale = x.abs().amax().float().clamp(min=1e-30) / limit
    return (x.float() / scale).clamp(-limit, limit).to(dtype).contiguous(), scale


def _product(a: Tensor, b: Tensor, a_dtype: torch.dtype) -> Tensor:
    """a @ b.T"""
    (a8, a_scale), (b8, b_scale) = _cast(a, a_dtype), _cast(b, torch.float8_e4m3fn)
    return torch._scaled_mm(a8, b8.T, a_scale, b_scale, out_dtype=a.dtype)


class Fp8Linear(torch.autograd.Function):
    """x: [rows, in]. weight: [out, in]. A trained weight's own gradient stays in the compute type."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return _product(x, weight, torch.float8_e4m3fn)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        return _product(grad, weight.T, torch.float8_e5m2), None if x is None else grad.T @ x
