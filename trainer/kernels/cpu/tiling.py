"""A forest cut into tiles for attention on a CPU.

Consecutive nodes form a tile, whose keys are its own nodes and its first node's ancestors. Tiles with about as
many keys form a group, and a group's keys are taken a block at a time, so that its scores stay in the cache.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trainer.kernels.layout import Layout
from trainer.kernels.rows import Ints

KEY_STEP = 32  # a tile's keys are padded to a multiple of this
BLOCK_PAIRS = 2**18  # query-key pairs that are scored at a time, for each head
PADDING_PAIRS = 2**13  # padding that costs about as much as another group's calls


def tile_size(keys: float) -> int:
    """Nodes in a tile, given how many keys a typical one sees."""
    return 256 if keys > 1024 else 64


@dataclass(frozen=True)
class Block:
    nodes: Tensor  # [tiles, keys]
    rows: Tensor  # [tiles, key heads, keys], flattened: the same, among the rows of [nodes x key heads, dim]
    first_masked: int  # the keys before it are seen by all queries
    mask: Tensor  # [tiles, 1, keys from there on, queries], all bits set where the key is seen; viewed as int64

    def masked_part(self, scores: Tensor) -> Tensor:
        """[tiles x key heads, keys, queries] -> a view that lines up with the mask."""
        return scores.unflatten(0, (len(self.nodes), -1))[:, :, self.first_masked :]


@dataclass(frozen=True)
class Group:
    tiles: slice  # of [tiles x key heads]
    blocks: list[Block]


class Tiling:
    """Queries are laid out as [tiles x key heads, queries, dim], with the tiles in order of their key counts."""

    def __init__(self, layout: Layout, window: int | None, heads: int, key_heads: int, itemsize: int) -> None:
        depths, nodes = layout.depths, layout.size
        self._depths, self._ends, self._reach = depths, layout.subtree_ends, window or nodes
        self._heads, self._key_heads, self._bits = heads, key_heads, np.dtype(f"int{8 * itemsize}")
        self._size = size = tile_size(min(depths.mean(), self._reach))
        tiles = []
        for start in range(0, nodes, size):
            own = np.arange(start, min(start + size, nodes))
            tiles.append(np.concatenate([layout.ancestors(start)[max(depths[own].min() - self._reach + 1, 0) :], own]))
        order = np.argsort([-len(keys) for keys in tiles], kind="stable")
        slots = order[:, None] * size + np.arange(size)
        queries = np.minimum(slots, nodes - 1)  # the last tile is filled up with its last node

        self.groups = []
        for start, stop, count in _stretches([len(tiles[i]) for i in order], size):
            keys = np.stack(
                [np.pad(tiles[i], (0, count - len(tiles[i])), constant_values=-1) for i in order[start:stop]]
            )
            parts = np.split(keys, range(BLOCK_PAIRS // size, count, BLOCK_PAIRS // size), axis=1)
            blocks = [self._block(part, queries[start:stop]) for part in parts]
            self.groups.append(Group(slice(start * key_heads, stop * key_heads), blocks))

        sources = (queries[:, None] * heads + np.arange(heads)[:, None]).flatten()
        is_real = np.repeat(slots[:, None] < nodes, heads, axis=1).flatten()
        self._sources, self.fillers = torch.from_numpy(sources), torch.from_numpy(np.flatnonzero(~is_real))
        self._places = torch.from_numpy(np.flatnonzero(is_real)[sources[is_real].argsort()])
        roots = np.maximum.accumulate(np.where(depths == 0, np.arange(nodes), 0))
        self.roots_in_reach = torch.from_numpy(np.where(depths < self._reach, roots, np.arange(nodes)))

    def tile(self, x: Tensor) -> Tensor:
        """[nodes, heads, ...] -> [tiles x key heads, queries, ...]"""
        rows = x.flatten(0, 1).index_select(0, self._sources)
        return rows.unflatten(0, (-1, self._heads // self._key_heads * self._size))

    def untile(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self._places).unflatten(0, (-1, self._heads))

    def _block(self, nodes: Ints, queries: Ints) -> Block:
        """nodes: [tiles, keys], with -1 for padding. queries: [tiles, size]."""

        def seen(keys: Ints, first: Ints, last: Ints, deepest: Ints) -> np.ndarray:
            in_reach = self._depths[keys] > deepest - self._reach
            return (keys >= 0) & (keys <= first) & (self._ends[keys] > last) & in_reach

        depths, ours = self._depths[queries], queries[:, None]
        by_all = seen(nodes, queries[:, :1], queries[:, -1:], depths.max(1, keepdims=True)).all(0)
        first = int(np.append(by_all, False).argmin())
        mask = -seen(nodes[:, first:, None], ours, ours, depths[:, None]).astype(self._bits)
        mask = np.tile(mask[:, None], self._heads // self._key_heads).view(np.int64)
        nodes = nodes.clip(0)
        rows = nodes[:, None] * self._key_heads + np.arange(self._key_heads)[:, None]
        return Block(torch.from_numpy(nodes), torch.from_numpy(rows.flatten()), first, torch.from_numpy(mask))


def _stretches(counts: list[int], size: int) -> Iterator[tuple[int, int, int]]:
    """(start, stop, padded key count) for groups of tiles, whose key counts are in falling order."""
    start = 0
    while start < len(counts):
        count, stop = counts[start] + -counts[start] % KEY_STEP, start + 1
        while stop < len(counts) and (stop + 1 - start) * count * size <= BLOCK_PAIRS:
            if sum(count - each - -each % KEY_STEP for each in counts[start : stop + 1]) * size > PADDING_PAIRS:
                break
            stop += 1
        yield start, stop, count
        start = stop
