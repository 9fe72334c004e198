"""Deals a step's examples to ranks and micro-batches.

Examples are put in prefix order and cut into runs of equal cost, which keeps trees together. Examples
are then moved or swapped between runs for as long as that reduces the most loaded one's cost. Every rank
works out the same answer by itself.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from trainer.packing.forest import Example, Forest, Ints, build_forest, common_prefix, count_prefixes, prefix_order

Floats = NDArray[np.float64]
Group = Sequence[Example]

GATHERED_PER_TOKEN = 8  # the most rows that attention may gather along paths, for each token of the budget
TOLERANCE = 0.01  # how far above the mean the most loaded run may stay
PARTNERS = 32  # how many of the cheapest are tried for a swap
FEW = 14  # members of two runs, up to which every division is tried
LAST_MEMBER = np.frexp(np.arange(1 << FEW))[1] - 1  # of each subset, by its number; -1 for the empty one
CANDIDATES = 48  # how many of a run's members are tried


@dataclass(frozen=True)
class Cost:
    """Work for a token, for a query-key pair, and for a target."""

    token: float = 1.0
    pair: float = 0.0
    target: float = 0.0

    def of(self, forest: Forest) -> float:
        pairs = int((forest.positions + 1).sum())
        return len(forest.tokens) * self.token + pairs * self.pair + len(forest.nodes) * self.target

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
        ordered = [groups[i] for i in self.order.tolist()]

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
        """[2, members + 1]: the tokens and work that each member adds to the rest of `run`, then zeros."""
        padded = np.concatenate([[-1], run, [len(self.order)]])
        before = padded[np.searchsorted(run, members, "left")]
        after = padded[np.searchsorted(run, members, "right") + 1]
        reused = np.maximum(self.shared(before, members), self.shared(members, after))
        added = np.zeros((2, len(members) + 1))
        added[:, :-1] = self.tokens[members] - reused, self.work[members] - self.cost.prefix(reused)
        return added

    def sizes(self, run: Ints) -> Floats:
        """[3, members]: the tokens, gathered rows and work that each member adds to those before it."""
        reused = self.shared(np.concatenate([[-1], run])[:-1], run)
        return np.stack([self.tokens[run] - reused, self.gathered[run], self.work[run] - self.cost.prefix(reused)])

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
        return [run for (run,) in self.even_out([[run] for run in runs], limits)]

    def even_out(self, bins: list[list[Ints]], limits: Sequence[float]) -> list[list[Ints]]:
        """Trade members between the runs of different bins, until the bins' total work is about equal."""
        tokens, _, work = np.array([[self.sizes(run).sum(axis=1) for run in runs] for runs in bins]).transpose(2, 0, 1)
        for _ in range(8 * len(bins)):
            totals = work.sum(axis=1)
            for heavy, light, i, j in _attempts(work):
                at, gap = ([heavy, light], [i, j]), totals[heavy] - totals[light]
                pair = self._best_swap(bins[heavy][i], bins[light][j], gap, limits[0] - tokens[at])
                if np.array_equal(pair[0], bins[heavy][i]):
                    continue
                sizes = np.array([self.sizes(run).sum(axis=1) for run in pair])
                after = totals[[heavy, light]] - work[at] + sizes[:, 2]
                if after.max() < totals[heavy] * (1 - TOLERANCE / 10) and (sizes[:, :2] <= limits).all():
                    bins[heavy][i], bins[light][j] = pair
                    tokens[at], _, work[at] = sizes.T
                    break
            else:
                break
        return bins

    def _best_swap(self, heavy: Ints, light: Ints, gap: float, room: Floats) -> tuple[Ints, Ints]:
        """Trade one member of `heavy` for one of `light`, or for nothing. room: [2], each one's spare tokens."""
        if len(heavy) + len(light) <= FEW:
            return self._best_division(heavy, light, gap, room)
        give, take = (run[:: len(run) // CANDIDATES + 1] for run in (heavy, light))
        both, n = np.concatenate([give, take]), len(give)
        on_heavy, on_light = self.added(heavy, both), self.added(light, both)
        heavy_tokens, heavy_work = on_heavy[:, None, n:] - on_heavy[:, :n, None]
        light_tokens, light_work = on_light[:, :n, None] - on_light[:, None, n:]
        worst = np.maximum(gap + heavy_work, light_work)
        worst[(heavy_tokens > room[0]) | (light_tokens > room[1])] = np.inf
        i, j = np.unravel_index(worst.argmin(), worst.shape)
        traded = np.append(take[j : j + 1], give[i])
        return np.setxor1d(heavy, traded, assume_unique=True), np.setxor1d(light, traded, assume_unique=True)

    def _best_division(self, heavy: Ints, light: Ints, gap: float, room: Floats) -> tuple[Ints, Ints]:
        """The same, over every way to divide the members. A subset's number has one bit for each member."""
        both = np.sort(np.concatenate([heavy, light]))
        before = np.append(both, -1)  # the last column is for a subset's first member
        reused = self.shared(np.where(before < both[:, None], before, -1), both[:, None])
        added = np.array([self.tokens[both, None] - reused, self.work[both, None] - self.cost.prefix(reused)])
        sizes = np.zeros((2, 1 << len(both)))
        for member in range(len(both)):
            count = 1 << member
            sizes[:, count : 2 * count] = sizes[:, :count] + added[:, member].take(LAST_MEMBER[:count], axis=1)
        now = (1 << both.searchsorted(heavy)).sum()
        (heavy_tokens, heavy_work), (light_tokens, light_work) = (x - x[:, now, None] for x in (sizes, sizes[:, ::-1]))
        worst = np.maximum(gap + heavy_work, light_work)
        worst[(heavy_tokens > room[0]) | (light_tokens > room[1])] = np.inf
        chosen = worst.argmin() >> np.arange(len(both)) & 1
        return both[chosen == 1], both[chosen == 0]


def _attempts(work: Floats) -> Iterator[tuple[int, int, int, int]]:
    """(a bin, a lighter one, a run of each), while the heaviest is over the tolerance. work: [bins, runs].

    Neighbours may hold parts of the same trees. If no move lightens the heaviest bin, they are lightened, to make room.
    """
    totals = work.sum(axis=1)
    order = totals.argsort(kind="stable").tolist()
    if totals[order[-1]] <= totals.mean() * (1 + TOLERANCE):
        return
    for heavy in (order[-1] + offset for offset in (0, -1, 1, -2, 2) if 0 <= order[-1] + offset < len(order)):
        lighter = order[: order.index(heavy)]
        neighbours = [each for each in (heavy - 1, heavy + 1) if each in lighter]
        others = lighter[: PARTNERS if heavy == order[-1] else 2]
        for light in dict.fromkeys([*lighter[:1], *neighbours, *others]):
            for i, j in product(np.flatnonzero(work[heavy])[:3], work[light].argsort(kind="stable")[:3]):
                yield heavy, light, int(i), int(j)


class _Cutter:
    """Cuts one run at any limits, from its running totals."""

    def __init__(self, step: _Step, run: Ints) -> None:
        self.run = run
        self.totals = step.sizes(run).cumsum(axis=1)
        # A part's first member repeats its prefix, so it counts in full.
        self.offsets = self.totals - np.stack([step.tokens[run], step.gathered[run], step.work[run]])

    def cut(self, limits: Sequence[float]) -> list[Ints]:
        """The fewest consecutive parts within limits on (tokens, gathered rows, work)."""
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
    synchronous: bool = False  # ranks wait for each other in every micro-batch, so each must be even too
    rows_per_token: float = GATHERED_PER_TOKEN
    least_saving: float = 0.0  # the share of a micro-batch's tokens that sharing must save, to repay its gathers

    def forest(self, examples: Sequence[Example]) -> Forest:
        """One micro-batch. Samples that share little, such as a chat header, stay apart if the budget has room."""
        share, total = self.mode == "tree", sum(len(example.tokens) for example in examples)
        if share and total <= self.tokens:
            _, repeats = count_prefixes(example.tokens for example in examples)
            share = int(repeats.sum()) >= self.least_saving * total
        return build_forest(examples, share)

    def fits(self, group: Group) -> bool:
        """Whether a group's examples can be kept in one micro-batch."""
        if len(group) == 1 or self.mode == "none":
            return len(group) == 1
        step = _Step([group], self.cost, self.mode == "tree")
        return bool(step.tokens[0] <= self.tokens and step.gathered[0] <= self.tokens * self.rows_per_token)

    def deal(self, groups: Sequence[Group], ranks: int, rank: int) -> list[list[int]]:
        """One rank's micro-batches, as indices of groups, most expensive first.

        Every rank gets the same number of them, so the last may be empty.
        """
        if not groups:
            return []
        step = _Step(groups, self.cost, self.mode == "tree")
        shares = step.split(np.arange(len(groups)), ranks, [np.inf, np.inf])
        if self.mode == "none":
            ours = shares[rank]
            runs = [ours[i : i + 1] for i in range(max(map(len, shares)))]
        else:
            limits = [self.tokens, self.tokens * self.rows_per_token]
            needed = [max(len(_Cutter(step, share).cut([*limits, np.inf])), 1) for share in shares]
            counts = [max(needed)] * ranks if self.synchronous else needed
            bins = [
                step.split(share, count, limits) + [share[:0]] * (max(needed) - count)
                for share, count in zip(shares, counts, strict=True)
            ]
            # Cutting a share repeats some prefixes, which unsettles the ranks' balance again.
            runs = step.even_out(bins, limits)[rank]
        runs.sort(key=lambda run: -step.sizes(run)[2].sum())
        return [step.order[run].tolist() for run in runs]
