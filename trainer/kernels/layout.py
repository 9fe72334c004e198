"""A forest's shape, in the forms that the kernels take."""

import itertools
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from trainer.kernels.rows import Bounds, Gather, Ints, Runs, upload

# Forking from the recurrent state costs a round of kernel launches; replaying fewer rows than this is cheaper.
FORK_ROWS = {"cuda": 4096, "cpu": 256}


@dataclass(frozen=True)
class Kernels:
    """The implementation of each operation."""

    attention: str = "reference"
    delta: str = "reference"


@dataclass(frozen=True)
class Wave:
    """Sequences of a recurrence that run together. `sources`: [sequences], each one's start among the last wave's."""

    bounds: Bounds
    sources: Tensor | None


@dataclass(frozen=True)
class Recurrence:
    """How a recurrence behind a convolution covers a forest. "Rows" are its waves' sequences, laid end to end."""

    windows: Runs  # each sequence, after the ancestors that its convolution reads
    trim: Gather  # those -> rows
    gather: Gather  # nodes -> rows
    waves: list[Wave]
    nodes: Gather  # rows -> nodes


class Layout:
    """Compiled code sees a layout only as `handle`, so its graph does not depend on the forest's shape."""

    _live: ClassVar[weakref.WeakValueDictionary[int, Layout]] = weakref.WeakValueDictionary()
    _ids = itertools.count()

    def __init__(self, parents: Ints, device: torch.device, kernels: Kernels) -> None:
        """parents: [nodes], in depth-first order; -1 at a root."""
        self.parents, self.device, self.kernels = parents, device, kernels
        self.size = len(parents)
        self._remembered: dict[Hashable, Any] = {}
        number = next(self._ids)
        self._live[number] = self
        self.handle = torch.tensor(number, device="cpu")

    @classmethod
    def of(cls, handle: Tensor) -> Layout:
        return cls._live[int(handle)]

    @cached_property
    def _starts(self) -> Ints:
        """The nodes that do not continue the node before them."""
        return np.flatnonzero((self.parents != np.arange(self.size) - 1) | (self.parents < 0))

    def _paths(self, starts: Ints) -> list[Ints]:
        """Cut the nodes at `starts`, and give each stretch's path from its root."""
        paths: list[Ints] = []
        for start, stop in itertools.pairwise([*starts, self.size]):
            parent = self.parents[start]
            history = starts[:0] if parent < 0 else paths[starts.searchsorted(parent, "right") - 1]
            paths.append(np.concatenate([history[: history.searchsorted(parent, "right")], np.arange(start, stop)]))
        return paths

    @cached_property
    def _branches(self) -> list[Ints]:
        return self._paths(self._starts)

    def remember[T](self, key: Hashable, make: Callable[[], T]) -> T:
        """Work something out once for all layers."""
        if key not in self._remembered:
            self._remembered[key] = make()
        return self._remembered[key]

    def runs(self, history: int | None) -> Runs:
        """Every node once as a new row, in order, after at most `history` of its branch's ancestors."""

        def make() -> Runs:
            new = np.diff(self._starts, append=self.size).tolist()
            reach = self.size if history is None else history
            paths = [path[-(n + reach) :] for path, n in zip(self._branches, new, strict=True)]
            return Runs(paths, new, self.size, self.device)

        return self.remember(("runs", history), make)

    def ancestors(self, node: int) -> Ints:
        path = self._branches[self._starts.searchsorted(node, "right") - 1]
        return path[: path.searchsorted(node)]

    @cached_property
    def depths(self) -> Ints:
        """[nodes]"""
        firsts = np.array([len(self.ancestors(start)) for start in self._starts])
        return np.arange(self.size) + np.repeat(firsts - self._starts, np.diff(self._starts, append=self.size))

    @cached_property
    def subtree_ends(self) -> Ints:
        """[nodes], the first node after each one's descendants."""
        starts, stops, ends = np.array(self._chains).T
        return np.repeat(ends, stops - starts)

    @cached_property
    def _chains(self) -> list[tuple[int, int, int]]:
        """(start, stop, end) for each stretch without a fork: nodes stop..end descend from all of it."""
        starts = np.union1d(self._starts, self.parents[self._starts] + 1)
        stops = [*starts[1:].tolist(), self.size]
        ends = stops.copy()
        above = starts.searchsorted(self.parents[starts], "right") - 1
        for chain in reversed(range(len(starts))):
            if above[chain] >= 0:
                ends[above[chain]] = max(ends[above[chain]], ends[chain])
        return list(zip(starts.tolist(), stops, ends, strict=True))

    def recurrence(self, history: int) -> Recurrence:
        """For a convolution that reads `history` earlier nodes.

        Branches start from the state saved at a fork where that saves enough rows, and replay their
        history from the last such fork otherwise.
        """
        return self.remember(("recurrence", history), lambda: self._recurrence(history))

    def _recurrence(self, history: int) -> Recurrence:
        forks = self._state_forks()
        starts = np.union1d(self._starts, forks + 1)
        members: list[list[tuple[Ints, int, int, int]]] = []
        place = {}  # last node of a sequence -> its index in its wave
        for start, path in zip(starts, self._paths(starts), strict=True):
            saved = np.flatnonzero(np.isin(path[:-1], forks))
            if len(saved) == len(members):
                members.append([])
            wave = members[len(saved)]
            place[path[-1]] = len(wave)
            first, source = (int(saved[-1]) + 1, place[path[saved[-1]]]) if len(saved) else (0, 0)
            wave.append((path[max(first - history, 0) :], len(path) - first, int(path[-1] + 1 - start), source))

        waves: list[Wave] = []
        for wave in members:
            _, lengths, _, sources = map(list, zip(*wave, strict=True))
            waves.append(Wave(Bounds(lengths, self.device), upload(np.array(sources), self.device) if waves else None))
        paths, lengths, new, _ = map(list, zip(*itertools.chain(*members), strict=True))
        read, kept, own = np.concatenate(paths), _tails(list(map(len, paths)), lengths), _tails(lengths, new)
        rows = read[kept]
        return Recurrence(
            windows=Runs(paths, lengths, self.size, self.device),
            trim=Gather(kept, len(read), self.device),
            gather=Gather(rows, self.size, self.device),
            waves=waves,
            nodes=Gather(own[rows[own].argsort()], len(rows), self.device),
        )

    def _state_forks(self) -> Ints:
        forks = []
        above = [(self.size, 0)]  # (end, rows since the last saved state) of the chains being descended
        for start, stop, end in self._chains:
            while above[-1][0] <= start:
                above.pop()
            replayed = above[-1][1] + stop - start
            branches = self._starts.searchsorted(end) - self._starts.searchsorted(stop)
            if replayed * branches >= FORK_ROWS[self.device.type]:
                forks.append(stop - 1)
                replayed = 0
            above.append((end, replayed))
        return np.array(forks, np.int64)


def _tails(lengths: list[int], counts: list[int]) -> Ints:
    """The places of the last `counts` rows of sequences laid end to end."""
    return np.concatenate([np.arange(stop - n, stop) for stop, n in zip(np.cumsum(lengths), counts, strict=True)])
