"""A micro-batch as a forest: every distinct prefix once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Example:
    """tokens: [length], the model's input. labels: [targets], scored after the tokens at `at`: [targets]."""

    tokens: NDArray[np.int32]
    at: Ints
    labels: Ints


@dataclass(frozen=True)
class Forest:
    """Nodes are in depth-first order, so a node's descendants follow it without a gap.

    tokens, positions, parents: [nodes]; a root's parent is -1.
    nodes, labels: [distinct targets]. slots: [targets], the distinct target behind each of the examples'
    targets, in the examples' order.
    """

    tokens: Ints
    positions: Ints
    parents: Ints
    nodes: Ints
    labels: Ints
    slots: Ints

    def rounded(self, multiple: int) -> Forest:
        """With one more tree, which has no target, so that the number of nodes is a multiple.

        It repeats a token that is in use, since an unused one's embedding may be NaN.
        """
        size, extra = len(self.tokens), np.arange(-len(self.tokens) % multiple)
        return replace(
            self,
            tokens=np.concatenate([self.tokens, np.full_like(extra, self.tokens[0])]),
            positions=np.concatenate([self.positions, extra]),
            parents=np.concatenate([self.parents, np.where(extra, size + extra - 1, -1)]),
        )


def common_prefix(a: NDArray[np.int32], b: NDArray[np.int32]) -> int:
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    return first if length and differs[first := int(differs.argmax())] else length


def count_prefixes(sequences: Iterable[NDArray[np.int32]]) -> tuple[Ints, Ints]:
    """In prefix order: each sequence's length, and how many of its tokens repeat the start of an earlier one."""
    ordered = sorted(sequences, key=np.ndarray.tobytes)
    repeats = [common_prefix(before, after) for before, after in pairwise(ordered)]
    return np.array([len(each) for each in ordered]), np.array([0, *repeats])


def prefix_order(examples: Sequence[Example]) -> list[int]:
    """An order in which each example follows the one it shares most with."""
    return sorted(range(len(examples)), key=lambda i: examples[i].tokens.tobytes())


def build_forest(examples: Sequence[Example], share: bool) -> Forest:
    tokens, positions, parents = [], [], []
    nodes: list[Ints] = [np.empty(0, np.int64)] * len(examples)
    previous, path, size = None, np.empty(0, np.int64), 0
    for i in prefix_order(examples):
        sequence = examples[i].tokens
        shared = common_prefix(previous, sequence) if share and previous is not None else 0
        new = len(sequence) - shared
        path = np.concatenate([path[:shared], np.arange(size, size + new)])
        tokens.append(sequence[shared:])
        positions.append(np.arange(shared, len(sequence)))
        parents.append(np.concatenate([[-1], path])[shared:-1])
        nodes[i] = path[examples[i].at]
        previous, size = sequence, size + new

    labels = np.concatenate([example.labels for example in examples])
    distinct, slots = np.unique(np.concatenate(nodes) << 32 | labels, return_inverse=True)
    return Forest(
        tokens=np.concatenate(tokens).astype(np.int64),
        positions=np.concatenate(positions),
        parents=np.concatenate(parents),
        nodes=distinct >> 32,
        labels=distinct & 0xFFFFFFFF,
        slots=slots,
    )
