"""LoRA over frozen weights, for several projections of one input."""

from typing import Any

import torch
from torch import Tensor

from trainer.kernels.widening import as_factor, is_widened

WIDENED_ROWS = 2048  # at a time: larger fp32 copies would be paged in anew for each product


@torch.library.custom_op("espalier::sum_of_products", mutates_args=())
def sum_of_products(lefts: list[Tensor], rights: list[Tensor], bias: Tensor | None) -> Tensor:
    """Each product is added in its own fp32 accumulator, and in place, which the compiler would not do.

    The smallest comes first: added to a rounded bf16 result, it could be rounded away.
    """
    if len(lefts[0]) > WIDENED_ROWS and is_widened(lefts[0]):
        parts = zip(*(left.split(WIDENED_ROWS) for left in lefts), strict=True)
        return torch.cat([sum_of_products(list(part), rights, bias) for part in parts])
    pairs = zip(map(as_factor, lefts), map(as_factor, rights), strict=True)
    out = torch.mm(*next(pairs)) if bias is None else torch.addmm(as_factor(bias), *next(pairs))
    for left, right in pairs:
        out.addmm_(left, right)
    return out.to(lefts[0].dtype)


@sum_of_products.register_fake
def _(lefts: list[Tensor], rights: list[Tensor], bias: Tensor | None) -> Tensor:
    return lefts[0].new_empty(lefts[0].shape[0], rights[0].shape[1])


class FusedLora(torch.autograd.Function):
    """x: [rows, in]. dropped: what the adapter reads instead of it, if anything.

    parts, for each projection in turn: weight [out, in], bias or None, A [rank, in] and B [out, rank].
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, dropped: Tensor | None, scale: float, *parts: Any) -> tuple[Tensor, ...]:
        weights, biases, downs, ups = (parts[first::4] for first in range(4))
        read = x if dropped is None else dropped
        lows = read @ torch.cat(downs).T * scale
        ctx.save_for_backward(read, lows, *weights, *downs, *ups)
        ctx.scale, ctx.drops = scale, dropped is not None
        each = zip(lows.chunk(len(ups), 1), ups, weights, biases, strict=True)
        return tuple(sum_of_products([low, x], [up.T, weight.T], bias) for low, up, weight, bias in each)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        read, lows, *saved = ctx.saved_tensors
        count = len(grads)
        weights, downs, ups = saved[:count], saved[count:-count], saved[-count:]
        by_lows = torch.cat([grad @ up for grad, up in zip(grads, ups, strict=True)], 1) * ctx.scale
        if ctx.drops:
            by_inputs = sum_of_products(list(grads), weights, None), by_lows @ torch.cat(downs)
        else:
            by_inputs = sum_of_products([by_lows, *grads], [torch.cat(downs), *weights], None), None
        each = zip((by_lows.T @ read).chunk(count), grads, lows.chunk(count, 1), strict=True)
        return *by_inputs, None, *(part for by_down, grad, low in each for part in (None, None, by_down, grad.T @ low))
