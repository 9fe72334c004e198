"""LoRA over frozen weights, for several projections of one input."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.kernels import fp8


@torch.library.custom_op("espalier::sum_of_products", mutates_args=())
def sum_of_products(lefts: list[Tensor], rights: list[Tensor], bias: Tensor | None) -> Tensor:
    """Each product is added in its own fp32 accumulator, and in place, which the compiler would not do.

    The smallest comes first: added to a rounded bf16 result, it could be rounded away.
    """
    pairs = zip(lefts, rights, strict=True)
    out = torch.mm(*next(pairs)) if bias is None else torch.addmm(bias, *next(pairs))
    for left, right in pairs:
        out.addmm_(left, right)
    return out


@sum_of_products.register_fake
def _(lefts: list[Tensor], rights: list[Tensor], bias: Tensor | None) -> Tensor:
    return lefts[0].new_empty(lefts[0].shape[0], rights[0].shape[1])


class FusedLora(torch.autograd.Function):
    """x: [rows, in]. dropped: what the adapter reads instead of it, if anything.

    parts, for each projection in turn: weight [out, in], its scales if all weights are in FP8, bias or None,
    A [rank, in] and B [out, rank].
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, dropped: Tensor | None, scale: float, *parts: Any) -> tuple[Tensor, ...]:
        weights, scales, biases, downs, ups = (parts[first::5] for first in range(5))
        read = x if dropped is None else dropped
        lows = read @ torch.cat(downs).T * scale
        ctx.save_for_backward(read, lows, *weights, *scales, *downs, *ups)
        ctx.scale, ctx.drops = scale, dropped is not None
        each = list(zip(lows.chunk(len(ups), 1), ups, weights, biases, strict=True))
        if scales[0] is not None:
            return fp8.project(x, weights, scales, [F.linear(low, up, bias) for low, up, _, bias in each])
        return tuple(sum_of_products([low, x], [up.T, weight.T], bias) for low, up, weight, bias in each)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        read, lows, *saved = ctx.saved_tensors
        count = len(grads)
        weights, scales, downs, ups = (saved[kind * count : (kind + 1) * count] for kind in range(4))
        by_lows = torch.cat([grad @ up for grad, up in zip(grads, ups, strict=True)], 1) * ctx.scale
        by_read = by_lows @ torch.cat(downs) if ctx.drops or scales[0] is not None else None
        if scales[0] is not None:
            by_x = fp8.project_back(grads, weights, scales, None if ctx.drops else by_read)
        elif ctx.drops:
            by_x = sum_of_products(list(grads), weights, None)
        else:
            by_x = sum_of_products([by_lows, *grads], [torch.cat(downs), *weights], None)
        each = zip((by_lows.T @ read).chunk(count), grads, lows.chunk(count, 1), strict=True)
        by_parts = (part for by_down, grad, low in each for part in (None, None, None, by_down, grad.T @ low))
        return by_x, by_read if ctx.drops else None, None, *by_parts
