"""Attention over a forest on a CPU, as batched matrix products. Shapes are those of varlen.py.

PyTorch's CPU flash kernel does not use the processor's bf16 products. Here consecutive nodes form a tile,
whose keys are its own nodes and its first node's ancestors; tiles with equally many keys go together.

A bf16 product would round large scores too coarsely. So whatever is to be subtracted from a row of scores
rides along as two more features, and the difference is taken in the product's fp32 accumulator.
"""

from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.kernels.layout import Layout
from trainer.kernels.varlen import Grads

KEY_STEP = 32  # a tile's keys are padded to a multiple of this
GROUP_PAIRS = 2**18  # query-key pairs that are scored at a time, for each head


@dataclass(frozen=True)
class _Group:
    tiles: Tensor  # [tiles]
    keys: Tensor  # [tiles, keys], nodes
    first_masked: int  # the keys before it are seen by all queries
    mask: Tensor  # [tiles, 1, keys from there on, 1, queries], to be added


def _plan(layout: Layout, window: int | None, dtype: torch.dtype) -> tuple[int, list[_Group]]:
    """The tile size, and the groups."""
    depths, ends, last = layout.depths, layout.subtree_ends, layout.size - 1
    reach = window or layout.size
    size = 256 if min(depths.mean(), reach) > 1024 else 64
    tiles = []
    for start in range(0, layout.size, size):
        own, history = np.arange(start, min(start + size, last + 1)), layout.ancestors(start)
        keys = np.concatenate([history[max(depths[own].min() - reach + 1, 0) :], own])
        tiles.append(np.pad(keys, (0, -len(keys) % KEY_STEP), constant_values=-1))

    groups = []
    for count, alike in groupby(sorted(range(len(tiles)), key=lambda i: len(tiles[i])), lambda i: len(tiles[i])):
        members = np.array(list(alike))
        for chosen in np.array_split(members, min(len(members), -(-len(members) * count * size // GROUP_PAIRS))):
            keys = np.stack([tiles[i] for i in chosen])[:, :, None]
            queries = np.minimum(chosen[:, None, None] * size + np.arange(size), last)
            hidden = (keys < 0) | (keys > queries) | (ends[keys] <= queries) | (depths[keys] <= depths[queries] - reach)
            first = int(hidden.any(axis=(0, 2)).argmax())
            mask = torch.from_numpy(np.where(hidden[:, None, first:, None], -np.inf, 0)).to(dtype)
            groups.append(_Group(torch.from_numpy(chosen), torch.from_numpy(keys[..., 0].clip(0)), first, mask))
    return size, groups


class Tiles:
    """Inside, queries are [tiles, key heads, group x size, dim], and scores [tiles x key heads, keys, group x size]."""

    def __init__(self, layout: Layout, scale: float, window: int | None) -> None:
        self.layout, self.scale, self.window = layout, scale, window

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        size, groups = self._plan(q.dtype)
        queries, kv = _tile(q, size, k.shape[1], extra=2), _with_ones(k, v)
        out, lse = torch.empty_like(queries), queries.new_empty(queries.shape[:-1], dtype=torch.float32)
        for group in groups:
            ours, (keys, values) = queries[group.tiles].flatten(0, 1), _gather(kv, group)
            scores = self._scores(keys, ours, group, size)
            top = scores.amax(1)
            ours[..., -2] = -top / self.scale
            weights = self._scores(keys, ours, group, size, scores).exp_()
            mixed = (values.mT @ weights).mT  # the ones among the values sum the weights
            out[group.tiles] = mixed.unflatten(0, (len(group.tiles), -1))
            lse[group.tiles] = (ours[..., -2].float() * -self.scale).unflatten(0, (len(group.tiles), -1))
        lse += out[..., -1].float().log()
        return _untile(out[..., :-2] / out[..., -1:], size, len(q)), _untile(lse[..., None], size, len(q))[..., 0].T

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> Grads:
        size, groups = self._plan(q.dtype)
        heads, dim = k.shape[1:]
        queries = _tile(q, size, heads, extra=2)
        grads = _tile(grad, size, heads, extra=2)
        _subtract(queries, _tile(lse.T[..., None] / self.scale, size, heads, fill=1e4 / self.scale))
        _subtract(grads, _tile((grad.float() * out).sum(-1, keepdim=True), size, heads))
        kv = _with_ones(k, v)
        dq, dkv = torch.empty_like(queries[..., :dim]), k.new_zeros(len(k), 2, heads, dim, dtype=torch.float32)
        for group in groups:
            count = len(group.tiles)
            ours, slopes = queries[group.tiles].flatten(0, 1), grads[group.tiles].flatten(0, 1)
            keys, values = _gather(kv, group)
            weights = self._scores(keys, ours, group, size).exp_()
            by_scores = (values @ slopes.mT).mul_(weights)
            dq[group.tiles] = (keys.mT @ by_scores).mT[..., :dim].unflatten(0, (count, -1))
            parts = dkv.new_empty(*group.keys.shape, *dkv.shape[1:])
            for slot, part in enumerate((by_scores @ ours[..., :dim], weights @ slopes[..., :dim])):
                parts[:, :, slot] = part.unflatten(0, (count, -1)).transpose(1, 2)
            dkv.index_add_(0, group.keys.flatten(), parts.flatten(0, 1))
        return _untile(dq.mul_(self.scale), size, len(q)), (dkv[:, 0] * self.scale).to(k.dtype), dkv[:, 1].to(k.dtype)

    def _plan(self, dtype: torch.dtype) -> tuple[int, list[_Group]]:
        return self.layout.remember(("tiles", self.window, dtype), lambda: _plan(self.layout, self.window, dtype))

    def _scores(self, keys: Tensor, queries: Tensor, group: _Group, size: int, out: Tensor | None = None) -> Tensor:
        out = keys.new_empty(*keys.shape[:2], queries.shape[1]) if out is None else out
        out.baddbmm_(keys, queries.mT, beta=0, alpha=self.scale)
        out.view(len(group.tiles), -1, out.shape[1], out.shape[2] // size, size)[:, :, group.first_masked :] += (
            group.mask
        )
        return out


def _tile(x: Tensor, size: int, key_heads: int, extra: int = 0, fill: float = 0.0) -> Tensor:
    """[nodes, heads, dim] -> [tiles, key heads, group x size, dim + extra]"""
    x = F.pad(x, (0, extra, 0, 0, 0, -len(x) % size), value=fill)
    return x.unflatten(0, (-1, size)).transpose(1, 2).reshape(len(x) // size, key_heads, -1, x.shape[2])


def _untile(x: Tensor, size: int, nodes: int) -> Tensor:
    return x.reshape(len(x), -1, size, x.shape[3]).transpose(1, 2).flatten(0, 1)[:nodes]


def _with_ones(k: Tensor, v: Tensor) -> Tensor:
    """[2, key heads, nodes, dim + 2]"""
    both = k.new_ones(2, k.shape[1], len(k), k.shape[2] + 2)
    both[0, ..., :-2], both[1, ..., :-2] = k.transpose(0, 1), v.transpose(0, 1)
    return both


def _gather(kv: Tensor, group: _Group) -> Tensor:
    """[2, tiles x key heads, keys, dim + 2]"""
    _, heads, nodes, dim = kv.shape
    rows = group.keys[:, None] + torch.arange(0, 2 * heads * nodes, nodes).view(2, 1, heads, 1)
    return kv.view(-1, dim).index_select(0, rows.flatten()).view(2, -1, group.keys.shape[1], dim)


def _subtract(rows: Tensor, amount: Tensor) -> None:
    """Write minus `amount` into the two extra features, as a rounded part and what that leaves."""
    rows[..., -2:-1] = -amount
    rows[..., -1:] = -amount - rows[..., -2:-1]
