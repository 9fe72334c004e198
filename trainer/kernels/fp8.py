"""Linear layers whose matmuls run in FP8 (e4m3), with a scale for each token and for each row of the weight.

The matmul itself is unscaled, which every FP8 card runs on cuBLAS, and the compiler folds the scales into the next
element-wise kernel. The backward pass moves the weight's scales onto the gradient, so both passes multiply by the
same codes. codes: [out, in], e4m3 values as bytes. scales: [out].
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from trainer.kernels.nf4 import Reader

ALIGNMENT = 16  # FP8 matmuls need both of the weight's sizes to be multiples of this
E4M3, LARGEST = torch.float8_e4m3fn, 448.0


def _scales(*parts: Tensor) -> Tensor:
    """[rows], for the parts side by side. In fp32: a fused kernel would use a bf16 scale before it is rounded."""
    return reduce(torch.maximum, (part.float().abs().amax(1) for part in parts)).clamp(min=1e-30) / LARGEST


def _cast(x: Tensor, scales: Tensor) -> Tensor:
    return (x.float() * scales.float().reciprocal()[:, None]).clamp(-LARGEST, LARGEST).to(E4M3).contiguous()


def quantize(weight: Tensor, scale_type: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    scales = _scales(weight).to(scale_type)
    return _cast(weight, scales).view(torch.uint8), scales


def read_codes(original: Reader, width: int, start: int, stop: int) -> Tensor:
    """A row is quantized by itself, so a rank can produce its shard from its own part of the file."""
    first, last = start - start % width, stop + -stop % width
    rows = original(first, last).view(-1, width)
    return quantize(rows, rows.dtype)[0].flatten()[start - first : stop - first]


def read_scales(original: Reader, width: int, start: int, stop: int) -> Tensor:
    """They are stored in the compute type, which the codes allow for."""
    return _scales(original(start * width, stop * width).view(-1, width))


def _matmul(left: Tensor, codes: Tensor, fast: bool) -> Tensor:
    """left @ codes.T. `fast` lets Hopper accumulate with fewer bits."""
    one, right = torch.ones((), device=left.device), codes.contiguous().view(E4M3).T
    return torch._scaled_mm(left, right, one, one, out_dtype=torch.bfloat16, use_fast_accum=fast).float()


def _rounded(product: Tensor, extra: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The scales have moved the product off bf16's grid, so a small `extra` is not rounded away."""
    return (product if extra is None else product + extra.float()).to(dtype)


def project(
    x: Tensor, codes: Sequence[Tensor], scales: Sequence[Tensor], extras: Sequence[Tensor | None]
) -> tuple[Tensor, ...]:
    """x @ weight.T + extra, for each weight."""
    rows = _scales(x)
    left = _cast(x, rows)
    return tuple(
        _rounded(_matmul(left, weight, fast=True) * rows[:, None] * scale, extra, x.dtype)
        for weight, scale, extra in zip(codes, scales, extras, strict=True)
    )


def project_back(
    grads: Sequence[Tensor], codes: Sequence[Tensor], scales: Sequence[Tensor], extra: Tensor | None
) -> Tensor:
    """`extra`, plus grad @ weight summed over the weights, in one matmul."""
    scaled = [grad.float() * scale for grad, scale in zip(grads, scales, strict=True)]
    rows = _scales(*scaled)
    left, right = torch.cat([_cast(part, rows) for part in scaled], 1), torch.cat([weight.T for weight in codes], 1)
    return _rounded(_matmul(left, right, fast=False) * rows[:, None], extra, grads[0].dtype)


class Fp8Linear(torch.autograd.Function):
    """x: [rows, in]. With no scales, the weight is quantized at each use, and its gradient is in the compute type."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight, scales)
        codes, scales = quantize(weight) if scales is None else (weight, scales)
        return project(x, [codes], [scales], [bias])[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scales = ctx.saved_tensors
        codes, scales = quantize(weight) if scales is None else (weight, scales)
        by_bias = grad.sum(0) if ctx.needs_input_grad[3] else None
        return project_back([grad], [codes], [scales], None), None if x is None else grad.T @ x, None, by_bias
