"""Attention over a forest on a CPU, as batched matrix products. Shapes are those of varlen.py.

PyTorch's CPU flash kernel does not use the processor's bf16 products.

A bf16 product would round large scores too coarsely. So whatever is to be subtracted from a query's scores
rides along as two more features, and the difference is taken in the product's fp32 accumulator.
"""

import math
from collections.abc import Callable
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.kernels.cpu.tiling import Block, Group, Tiling
from trainer.kernels.layout import Layout
from trainer.kernels.rows import Sum
from trainer.kernels.varlen import Grads, Varlen

GUESS_BITS = 18  # weights that sum to within so many powers of two of 1 were not rounded too coarsely
LARGEST_LSE = 1024  # two bf16 features hold 16 bits, so beyond this a weight would be off by 1%


class Tiles:
    """Scores are [tiles x key heads, keys, queries]."""

    def __init__(self, layout: Layout, scale: float, window: int | None, exact: Callable[[], Varlen]) -> None:
        """`exact` makes the slower kernel that takes over where scores are too large for this arithmetic."""
        self.layout, self.scale, self.window, self.exact = layout, scale, window, exact

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        found = self._forward(q, k, v)
        return found if found and _is_moderate(found[1]) else self.exact().forward(q, k, v)

    def _forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor] | None:
        tiling = self._tiling(q, k)
        # A trained model's best key seldom scores far above both the query's own and the first token's.
        by_head = q.unflatten(1, (k.shape[1], -1))
        guess = torch.maximum(*((by_head * each[:, :, None]).sum(-1) for each in (k, k[tiling.roots_in_reach])))
        tiled, shift, k = tiling.tile(q), tiling.tile(guess.flatten(1).float()), _with_ones(k)
        queries, totals = _less(tiled, shift), torch.empty_like(shift)
        for group in tiling.groups:
            at = group.tiles
            mixed, total = self._mix(group, queries[at], k, v)
            if not _is_near_one(total):
                tops = [self._top(block, queries[at], k) for block in group.blocks]
                shift[at] += reduce(torch.maximum, tops)
                mixed, total = self._mix(group, _less(tiled[at], shift[at]), k, v)
                if not _is_near_one(total):
                    return None
            totals[at] = total
            torch.div(mixed, total[..., None], out=tiled[at])
        return tiling.untile(tiled), tiling.untile(totals.log_().add_(shift, alpha=self.scale)).T

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> Grads:
        if not _is_moderate(lse):
            return self.exact().backward(grad, q, k, v, out, lse)
        tiling = self._tiling(q, k)
        tiled, grads, means = tiling.tile(q), tiling.tile(grad), tiling.tile(grad.float().mul(out.float()).sum(-1))
        grads.flatten(0, 1)[tiling.fillers], means.flatten()[tiling.fillers] = 0, 0
        queries, centred = _less(tiled, tiling.tile(lse.T / self.scale)), _less(grads, means)
        k_ones, v_ones = _with_ones(k), _with_ones(v)
        dkv = k.new_zeros(len(k), 2, *k.shape[1:], dtype=torch.float32)
        for group in tiling.groups:
            at, dq = group.tiles, Sum()
            for block in group.blocks:
                weights = self._weights(block, queries[at], k_ones)
                by_scores = _product(_gather(v_ones, block), centred[at].mT, self.scale).mul_(weights)
                dq.add(torch.bmm(by_scores.mT, _gather(k, block)))
                rows = dkv.new_empty(*block.nodes.shape, *dkv.shape[1:])
                for place, each in enumerate((torch.bmm(by_scores, tiled[at]), torch.bmm(weights, grads[at]))):
                    rows[:, :, place] = each.unflatten(0, (len(rows), -1)).transpose(1, 2)
                dkv.flatten(1).index_add_(0, block.nodes.flatten(), rows.view(block.nodes.numel(), -1))
            tiled[at] = dq.value
        return tiling.untile(tiled), dkv[:, 0].to(k.dtype), dkv[:, 1].to(k.dtype)

    def _tiling(self, q: Tensor, k: Tensor) -> Tiling:
        key = self.window, q.shape[1], k.shape[1], q.itemsize
        return self.layout.remember(("tiles", *key), lambda: Tiling(self.layout, *key))

    def _weights(self, block: Block, queries: Tensor, k: Tensor) -> Tensor:
        weights = _product(_gather(k, block), queries.mT, self.scale / math.log(2)).exp2_()
        block.masked_part(weights).view(torch.int64).bitwise_and_(block.mask)  # much faster than arithmetic
        return weights

    def _mix(self, group: Group, queries: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """The weighted sum of the values, and the sum of the weights."""
        mixed, total = Sum(), Sum()
        for block in group.blocks:
            weights = self._weights(block, queries, k)
            total.add(weights.sum(1))
            mixed.add(torch.bmm(weights.mT, _gather(v, block)))
        return mixed.value, total.value

    def _top(self, block: Block, queries: Tensor, k: Tensor) -> Tensor:
        scores = torch.bmm(_gather(k, block), queries.mT)
        block.masked_part(scores).masked_fill_(block.mask.view(scores.dtype) == 0, -math.inf)
        return scores.amax(1)


def _is_near_one(total: Tensor) -> bool:
    return bool(total.log2().abs().max() < GUESS_BITS)


def _is_moderate(lse: Tensor) -> bool:
    return bool(lse.abs().max() < LARGEST_LSE)


def _with_ones(x: Tensor) -> Tensor:
    return F.pad(x, (0, 2), value=1.0)


def _less(x: Tensor, amount: Tensor) -> Tensor:
    """`x`, such that its product with `_with_ones(y)` is x . y - amount. amount: [...], in fp32."""
    rounded = amount.neg().to(x.dtype)
    return torch.cat([x, torch.stack([rounded, (-amount - rounded).to(x.dtype)], -1)], -1)


def _gather(x: Tensor, block: Block) -> Tensor:
    """[nodes, key heads, dim] -> [tiles x key heads, keys, dim]"""
    return x.flatten(0, 1).index_select(0, block.rows).view(-1, block.nodes.shape[1], x.shape[2])


def _product(a: Tensor, b: Tensor, factor: float) -> Tensor:
    return a.new_empty(*a.shape[:2], b.shape[2]).baddbmm_(a, b, beta=0, alpha=factor)
