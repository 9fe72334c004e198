"""Rows of a tensor, gathered and laid end to end as sequences, which is how variable-length kernels take them."""

import itertools
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int64]


def upload(array: NDArray[np.generic], device: torch.device) -> Tensor:
    """Copy to the device without waiting for its queue."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class Bounds:
    """Where sequences laid end to end start and stop."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths = lengths
        self.longest = max(lengths)
        offsets = np.cumsum([0, *lengths], dtype=np.int32)
        self.spans = list(itertools.pairwise(offsets.tolist()))
        self.host = torch.from_numpy(offsets)
        self.device = upload(offsets, device)
        self._chunks: dict[int, Tensor] = {}

    def chunks(self, size: int) -> Tensor:
        """[chunks, 2]: with each sequence cut into chunks of `size` rows, a chunk's sequence and its place there."""
        if size not in self._chunks:
            pairs = [(number, at) for number, length in enumerate(self.lengths) for at in range(-(-length // size))]
            self._chunks[size] = upload(np.array(pairs, np.int32), self.device.device)
        return self._chunks[size]


class Gather:
    """Picks `rows` out of `size`. It copies nothing if they are all of them, in order."""

    def __init__(self, rows: Ints, size: int, device: torch.device) -> None:
        self._rows, self._size, self._device = rows, size, device
        self._index = None if np.array_equal(rows, np.arange(size)) else upload(rows, device)

    def __call__(self, x: Tensor) -> Tensor:
        """[size, ...] -> [rows, ...]"""
        return x if self._index is None else _Gather.apply(x, self)

    def transpose(self, x: Tensor) -> Tensor:
        """[rows, ...] -> [size, ...], the sum over each row's copies.

        A shared prefix may have hundreds. embedding_bag sums them in fp32, in one pass and in a fixed order.
        """
        if self._index is None:
            return x
        order, offsets = self._copies
        return F.embedding_bag(order, x.flatten(1), offsets, mode="sum").unflatten(1, x.shape[1:])

    @cached_property
    def _copies(self) -> tuple[Tensor, Tensor]:
        order = self._rows.argsort(kind="stable")
        offsets = self._rows[order].searchsorted(np.arange(self._size))
        return upload(order, self._device), upload(offsets, self._device)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gather: Gather) -> Tensor:
        ctx.gather = gather
        assert gather._index is not None
        return x.index_select(0, gather._index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.gather.transpose(grad), None


class Runs:
    """Paths laid end to end: each is some rows of history, then `new` rows."""

    def __init__(self, paths: list[Ints], new: list[int], nodes: int, device: torch.device) -> None:
        self.bounds = Bounds([len(path) for path in paths], device)
        self.new = Bounds(new, device)
        self.gather = Gather(np.concatenate(paths), nodes, device)


class Sum:
    """Kept in fp32 from the second term on. May modify its inputs in place."""

    value: Tensor

    def add(self, term: Tensor) -> None:
        self.value = self.value.float().add_(term) if hasattr(self, "value") else term
