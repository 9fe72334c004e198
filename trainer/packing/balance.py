"""Deals a step's examples to ranks and micro-batches.

Examples are put in prefix order and cut into runs of equal cost, which keeps trees together. Examples
are then moved or swapped between runs for as long as that relieves the dearest one. Every rank works out
the same answer by itself.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from trainer.packing.forest import Example, Ints, common_prefix, prefix_order

Floats = NDArray[np.float64]
Group = Sequence[Example]

GATHERED_PER_TOKEN = 8  # rows that attention may gather along paths, for each token of the budget
TOLERANCE = 0.01  # how far above the mean the dearest run may stay
PARTNERS = 16  # how many cheaper runs are tried for a swap
CANDIDATES = 48  # how many of a run's members are tried


@dataclass(frozen=True)
class Cost:
    """Work for a token, for a query-key pair, and for a target."""

    token: float = 1.0
    pair: float = 0.0
    target: float = 0.0

    def prefix(self, length: Any) -> Any:
        """The work for a sequence's first `length` tokens."""
        return length * (self.token + self.pair * (length + 1) / 2)


class _Step:
    """Groups in prefix order, measured so that any subset's size is cheap to find.

    A subset ("run") is an ascending array of places in that order. Groups are taken to share through their
    first example only, so a size is exact for single examples and an upper bound otherwise.
    """

    def __init__(self, groups: Sequence[Group], cost: Cost, share: bool) -> None:
        self.cost = cost
        self.order = np.array(prefix_order([group[0] for group in groups]))
        ordered = [groups[i] for i in self.order]

        def shared(a: Example, b: Example) -> int:
            return common_prefix(a.tokens, b.tokens) if share else 0

        def measure(group: Group) -> tuple[int, int, float]:
            lengths = [len(example.tokens) for example in group]
            repeats = [shared(a, b) for a, b in pairwise(group)]
            work = sum(map(cost.prefix, lengths)) - sum(map(cost.prefix, repeats))
            return (
                sum(lengths) - sum(repeats),
                sum(lengths),
                work + cost.target * sum(len(e.at) for e in group),
            )

        self.tokens, self.gathered, self.work = np.array([measure(group) for group in ordered]).T

        # Two groups share the least of what the neighbours between them share: a range minimum.
        levels = [np.array([shared(a[0], b[0]) for a, b in pairwise(ordered)] + [0])]
        while (width := 1 << (len(levels) - 1)) < len(ordered):
            levels.append(np.minimum(levels[-1], np.roll(levels[-1], -width)))
        self._minima = np.stack(levels)

    def shared(self, before: Ints, after: Ints) -> Ints:
        """Tokens shared by the groups at before < after; none where either is out of range."""
        valid = (before >= 0) & (after < len(self.order))
        before, after = before * valid, np.where(valid, after, 1)
        level = np.log2(after - before).astype(np.int64)
        return np.minimum(self._minima[level, before], self._minima[level, after - (1 << level)]) * valid

    def added(self, run: Ints, members: Ints) -> Floats:
        """What each of `members` costs on top of the rest of `run`."""
        padded = np.concatenate([[-1], run, [len(self.order)]])
        before = padded[np.searchsorted(run, members, "left")]
        after = padded[np.searchsorted(run, members, "right") + 1]
        reused = np.maximum(self.shared(before, members), self.shared(members, after))
        return self.work[members] - self.cost.prefix(reused)

    def sizes(self, run: Ints) -> Floats:
        """[3, members]: the tokens, gathered rows and work that each member adds to those before it."""
        reused = self.shared(np.concatenate([[-1], run])[:-1], run)
        return np.stack([self.tokens[run] - reused, self.gathered[run], self.work[run] - self.cost.prefix(reused)])

    def cut(self, run: Ints, limits: Sequence[float]) -> list[Ints]:
        """The fewest consecutive parts within limits on (tokens, gathered rows, work)."""
        return _Cutter(self, run).cut(limits)

    def split(self, run: Ints, parts: int, limits: Sequence[float]) -> list[Ints]:
        """`parts` runs of about equal work, within limits on (tokens, gathered rows). Some may be empty."""
        if parts == 1 or len(run) == 0:
            return [run] + [run[:0]] * (parts - 1)
        cutter = _Cutter(self, run)
        low, high = 0.0, float(self.work[run].sum()) + 1
        while high - low > high * TOLERANCE / 2:
            middle = (low + high) / 2
            if middle >= self.work[run].max() and len(cutter.cut([*limits, middle])) <= parts:
                high = middle
            else:
                low = middle
        runs = cutter.cut([*limits, high])
        runs += [run[:0]] * (parts - len(runs))
        self._even_out(runs, limits)
        return runs

    def _even_out(self, runs: list[Ints], limits: Sequence[float]) -> None:
        work = np.array([self.sizes(run)[2].sum() for run in runs])
        for _ in range(8 * len(runs)):
            *cheaper, dear = work.argsort(kind="stable")
            if work[dear] <= work.mean() * (1 + TOLERANCE):
                return
            for cheap in cheaper[:PARTNERS]:
                pair = self._best_swap(runs[dear], runs[cheap], work[dear] - work[cheap])
                totals = np.array([self.sizes(run).sum(axis=1) for run in pair])
                if totals[:, 2].max() < work[dear] * (1 - TOLERANCE / 10) and (totals[:, :2] <= limits).all():
                    runs[dear], runs[cheap] = pair
                    work[[dear, cheap]] = totals[:, 2]
                    break
            else:
                return

    def _best_swap(self, dear: Ints, cheap: Ints, gap: float) -> tuple[Ints, Ints]:
        """Trade one member of `dear` for one of `cheap`, or for nothing."""
        give, take = (run[:: len(run) // CANDIDATES + 1] for run in (dear, cheap))
        both = np.concatenate([give, take])
        on_dear, on_cheap = np.append(self.added(dear, both), 0), np.append(self.added(cheap, both), 0)
        n = len(give)
        worst = np.maximum(gap - on_dear[:n, None] + on_dear[n:], on_cheap[:n, None] - on_cheap[n:])
        i, j = np.unravel_index(worst.argmin(), worst.shape)
        traded = np.append(take[j : j + 1], give[i])
        return np.setxor1d(dear, traded, assume_unique=True), np.setxor1d(cheap, traded, assume_unique=True)


class _Cutter:
    """Cuts one run at any limits, from its running totals."""

    def __init__(self, step: _Step, run: Ints) -> None:
        self.run = run
        self.totals = step.sizes(run).cumsum(axis=1)
        # A part's first member repeats its prefix, so it counts in full.
        self.offsets = self.totals - np.stack([step.tokens[run], step.gathered[run], step.work[run]])

    def cut(self, limits: Sequence[float]) -> list[Ints]:
        parts, start = [], 0
        while start < len(self.run):
            ends = (
                totals.searchsorted(offsets[start] + limit, "right")
                for totals, offsets, limit in zip(self.totals, self.offsets, limits, strict=True)
            )
            stop = max(start + 1, int(min(ends)))
            parts.append(self.run[start:stop])
            start = stop
        return parts


@dataclass(frozen=True)
class Packer:
    mode: Literal["tree", "flat", "none"]
    tokens: int  # a micro-batch's budget; a longer example runs alone
    cost: Cost

    def fits(self, group: Group) -> bool:
        """Whether a group's examples can be kept in one micro-batch."""
        if len(group) == 1 or self.mode == "none":
            return len(group) == 1
        step = _Step([group], self.cost, self.mode == "tree")
        return bool(step.tokens[0] <= self.tokens and step.gathered[0] <= self.tokens * GATHERED_PER_TOKEN)

    def deal(self, groups: Sequence[Group], ranks: int, rank: int) -> list[list[int]]:
        """One rank's micro-batches, as indices of groups, dearest first.

        Every rank gets the same number of them, so the last may be empty.
        """
        if not groups:
            return []
        step = _Step(groups, self.cost, self.mode == "tree")
        limits = [-np.inf, 0] if self.mode == "none" else [self.tokens, self.tokens * GATHERED_PER_TOKEN]
        shares = step.split(np.arange(len(groups)), ranks, [np.inf, np.inf])
        count = max(len(step.cut(share, [*limits, np.inf])) for share in shares)
        runs = step.split(shares[rank], count, limits)
        runs.sort(key=lambda run: -step.sizes(run)[2].sum())
        return [step.order[run].tolist() for run in runs]
