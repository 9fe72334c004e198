"""Synthetic worst-case micro-batches."""

from collections.abc import Sequence
from math import ceil

import numpy as np

from trainer.kernels.layout import FORK_ROWS
from trainer.learner.batch import Batch, Datum
from trainer.packing import Cost, Packer
from trainer.packing.balance import GATHERED_PER_TOKEN, Group
from trainer.planner.memory import MemoryModel
from trainer.planner.workload import Workload

BRANCHES = GATHERED_PER_TOKEN  # of each tree, so that any number of gathered rows can be reached


class _FirstAlone(Packer):
    def deal(self, groups: Sequence[Group], ranks: int, rank: int) -> list[list[int]]:
        return [[0], list(range(1, len(groups)))]


def largest_batch(model: MemoryModel, tokens: int, workload: Workload) -> Batch:
    """The same two micro-batches for every rank: the longest sample, then the fullest forest of a budget.

    Every token is a target. The second one runs on top of the first one's gradient, as in a real step.
    """
    load, vocabulary = model.load(tokens, workload), model.anatomy.vocabulary
    generator = np.random.default_rng(0)

    def draw(total: int, parts: int) -> list[np.ndarray]:
        # Reserved tokens are at either end. A NaN in such a row would outlast the trial, in the gradient.
        tokens = generator.integers(vocabulary // 32, vocabulary - vocabulary // 32, size=total)
        return np.array_split(tokens, parts) if total else []

    # A recurrence replays a short trunk in each branch, and forks from a long one.
    most = load.tokens - ceil(load.tokens / 100)  # the branches need some
    shared, short = (min((rows - load.tokens) // (BRANCHES - 1), most) for rows in (load.rows, load.replayed))
    trunks = draw(short, ceil(short * BRANCHES / FORK_ROWS[model.cluster.device])) + draw(shared - short, 1)
    if trunks:
        branches = draw(load.tokens - shared, len(trunks) * BRANCHES)
        samples = [np.concatenate([trunks[number // BRANCHES], branch]) for number, branch in enumerate(branches)]
    else:
        samples = draw(load.tokens, load.paths)
    data = [Datum(sample, np.roll(sample, -1)) for sample in draw(load.longest, 1) + samples]
    return Batch(data, _FirstAlone("tree" if trunks else "flat", load.tokens, Cost()), vocabulary, 0, 1)
