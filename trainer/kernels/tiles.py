"""Attention over a forest on a CPU, as batched matrix products. Shapes are those of varlen.py.

PyTorch's CPU flash kernel does not use the processor's bf16 products. Here consecutive nodes form a tile,
whose keys are its own nodes and its first node's ancestors; tiles with about as many keys go together.

A bf16 product would round large scores too coarsely. So whatever is to be subtracted from a row of scores
rides along as two more features, and the difference is taken in the product's fp32 accumulator.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trainer.kernels.layout import Layout
from trainer.kernels.varlen import Grads

KEY_STEP = 32  # a tile's keys are padded to a multiple of this
GROUP_PAIRS = 2**18  # query-key pairs that are scored at a time, for each head
PADDING_PAIRS = 2**14  # padding that costs about as much as another group's calls


@dataclass(frozen=True)
class _Group:
    tiles: slice  # of the plan's order
    rows: Tensor  # [2, tiles, key heads, keys], flattened: where its keys and values are in `_with_ones`
    keys: int
    first_masked: int  # the keys before it are seen by all queries
    mask: Tensor  # [tiles, 1, keys from there on, 1, size], to be added


def _group(counts: list[int], size: int) -> Iterator[tuple[int, int, int]]:
    """(start, stop, padded key count) for stretches of tiles, whose key counts are in falling order."""
    start = 0
    while start < len(counts):
        count, stop = counts[start] + -counts[start] % KEY_STEP, start + 1
        while stop < len(counts) and (stop + 1 - start) * count * size <= GROUP_PAIRS:
            if sum(count - each for each in counts[start : stop + 1]) * size > PADDING_PAIRS:
                break
            stop += 1
        yield start, stop, count
        start = stop


class _Plan:
    """Queries are laid out as [tiles, key heads, group x size, dim], with the tiles in order of their key counts."""

    def __init__(self, layout: Layout, window: int | None, heads: int, key_heads: int, dtype: torch.dtype) -> None:
        depths, ends, nodes = layout.depths, layout.subtree_ends, layout.size
        reach = window or nodes
        self.size = size = 256 if min(depths.mean(), reach) > 1024 else 64
        self.heads, self.key_heads = heads, key_heads
        tiles = []
        for start in range(0, nodes, size):
            own, history = np.arange(start, min(start + size, nodes)), layout.ancestors(start)
            keys = np.concatenate([history[max(depths[own].min() - reach + 1, 0) :], own])
            tiles.append(keys)
        order = np.argsort([-len(keys) for keys in tiles], kind="stable")
        slots = order[:, None] * size + np.arange(size)
        queries = np.minimum(slots, nodes - 1)  # the last tile is filled up with its last node

        self.groups = []
        for start, stop, count in _group([len(tiles[i]) for i in order], size):
            padded = [np.pad(tiles[i], (0, count - len(tiles[i])), constant_values=-1) for i in order[start:stop]]
            keys, ours = np.stack(padded)[:, :, None], queries[start:stop, None]
            hidden = (keys < 0) | (keys > ours) | (ends[keys] <= ours) | (depths[keys] <= depths[ours] - reach)
            first = int(hidden.any(axis=(0, 2)).argmax())
            mask = torch.from_numpy(np.where(hidden[:, None, first:, None], -np.inf, 0)).to(dtype)
            rows = torch.from_numpy(keys.clip(0).mT + nodes * np.arange(2 * key_heads).reshape(2, 1, key_heads, 1))
            self.groups.append(_Group(slice(start * key_heads, stop * key_heads), rows.flatten(), count, first, mask))

        sources = (queries[:, None] * heads + np.arange(heads)[:, None]).flatten()
        is_real = np.repeat(slots[:, None] < nodes, heads, axis=1).flatten()
        self._sources, self.fillers = torch.from_numpy(sources), torch.from_numpy(np.flatnonzero(~is_real))
        self._places = torch.from_numpy(np.flatnonzero(is_real)[sources[is_real].argsort()])

    def tile(self, x: Tensor, subtract: Tensor | None = None) -> Tensor:
        """[nodes, heads, dim] -> [tiles x key heads, group x size, dim + 2]. subtract: [nodes, heads], in fp32."""
        extra = x.new_zeros(*x.shape[:2], 2)
        if subtract is not None:  # as a rounded part, and what that leaves
            extra[..., 0] = -subtract
            extra[..., 1] = -subtract - extra[..., 0]
        rows = torch.cat([x, extra], 2).flatten(0, 1).index_select(0, self._sources)
        return rows.view(-1, self.heads // self.key_heads * self.size, rows.shape[1])

    def untile(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self._places).unflatten(0, (-1, self.heads))


class Tiles:
    """Scores are [tiles x key heads, keys, group x size]."""

    def __init__(self, layout: Layout, scale: float, window: int | None) -> None:
        self.layout, self.scale, self.window = layout, scale, window

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        plan = self._plan(q, k)
        queries, kv = plan.tile(q), _with_ones(k, v)
        mixed = torch.empty_like(queries)
        for group in plan.groups:
            ours, (keys, values) = queries[group.tiles], _gather(kv, group)
            scores = self._scores(keys, ours, group)
            ours[..., -2] = scores.amax(1).div_(-self.scale)
            # The ones among the values sum the weights.
            torch.bmm(self._scores(keys, ours, group, scores).exp_().mT, values, out=mixed[group.tiles])
        lse = mixed[..., -1].float().log().sub_(queries[..., -2], alpha=self.scale)
        mixed = plan.untile(mixed)
        return mixed[..., :-2] / mixed[..., -1:], plan.untile(lse).T

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> Grads:
        plan = self._plan(q, k)
        queries, kv = plan.tile(q, lse.T / self.scale), _with_ones(k, v)
        grads = plan.tile(grad, (grad.float() * out).sum(-1))
        grads.flatten(0, 1)[plan.fillers] = 0
        dq, dkv = torch.empty_like(queries), torch.zeros_like(kv, dtype=torch.float32)
        for group in plan.groups:
            ours, slopes, gathered = queries[group.tiles], grads[group.tiles], _gather(kv, group)
            keys, values = gathered
            weights = self._scores(keys, ours, group).exp_()
            by_scores = (values @ slopes.mT).mul_(weights)
            dq[group.tiles].baddbmm_(by_scores.mT, keys, beta=0, alpha=self.scale)
            # The gathered rows are not needed any more, and take their own gradients.
            keys.baddbmm_(by_scores, ours, beta=0, alpha=self.scale)
            torch.bmm(weights, slopes, out=values)
            dkv.flatten(0, 2).index_add_(0, group.rows, gathered.flatten(0, 2).float())
        dk, dv = (torch.empty_like(k).copy_(each[..., :-2].transpose(0, 1)) for each in dkv)
        return plan.untile(dq)[..., :-2], dk, dv

    def _plan(self, q: Tensor, k: Tensor) -> _Plan:
        key = self.window, q.shape[1], k.shape[1], q.dtype
        return self.layout.remember(("tiles", *key), lambda: _Plan(self.layout, *key))

    def _scores(self, keys: Tensor, queries: Tensor, group: _Group, out: Tensor | None = None) -> Tensor:
        out = keys.new_empty(*keys.shape[:2], queries.shape[1]) if out is None else out
        out.baddbmm_(keys, queries.mT, beta=0, alpha=self.scale)
        tiles, size = len(group.mask), group.mask.shape[-1]
        out.view(tiles, len(out) // tiles, group.keys, -1, size)[:, :, group.first_masked :].add_(group.mask)
        return out


def _with_ones(k: Tensor, v: Tensor) -> Tensor:
    """[2, key heads, nodes, dim + 2]"""
    both = k.new_ones(2, k.shape[1], len(k), k.shape[2] + 2)
    both[0, ..., :-2], both[1, ..., :-2] = k.transpose(0, 1), v.transpose(0, 1)
    return both


def _gather(kv: Tensor, group: _Group) -> Tensor:
    """[2, tiles x key heads, keys, dim + 2]"""
    return kv.flatten(0, 2).index_select(0, group.rows).view(2, -1, group.keys, kv.shape[-1])
