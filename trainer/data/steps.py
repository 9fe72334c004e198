"""Which records make each step: a pure function of the data, its settings, the seed and the batch size."""

import numpy as np
from numpy.typing import NDArray

from trainer.config import Config
from trainer.data.corpus import Corpus
from trainer.data.sample import Record
from trainer.errors import UserError

Indices = NDArray[np.int64]

EVAL_STEPS = 4  # an evaluation packs this many steps' worth of records at a time


class Steps:
    def __init__(self, corpus: Corpus, config: Config) -> None:
        if not len(corpus.train):
            raise UserError("data.path is not set, so there is nothing to train on.")
        self._train, self._shuffle, self._seed = corpus.train, config.data.shuffle, config.train.seed
        self._batch = config.train.batch_size
        parts = corpus.train.parts
        self._sizes = [len(part.rows) for part in parts]
        # How many records each source gives to an epoch.
        self._quotas = [max(1, round(part.weight * len(part.rows))) if len(part.rows) else 0 for part in parts]
        self._groups = _number(corpus.train.column("prompt")) if config.data.group_by_prompt else None
        self._planned: tuple[int, Indices, Indices] | None = None
        self.epoch_records = sum(self._quotas)
        self.epoch_tokens = round(sum(part.weight * part.column("tokens").sum() for part in parts))  # on average
        self.per_epoch = -(-self.epoch_records // self._batch)
        self.total = config.train.max_steps or self.per_epoch * config.train.epochs

    def records(self, step: int) -> list[Record]:
        """The records of a step, counted from 1."""
        return [self._train[index] for index in self.indices(step).tolist()]

    def indices(self, step: int) -> Indices:
        if step < 1:
            raise IndexError(f"Steps are counted from 1, not {step}.")
        epoch, place = divmod(step - 1, self.per_epoch)
        if self._planned is None or self._planned[0] != epoch:
            self._planned = (epoch, *self._plan(epoch))
        _, order, cuts = self._planned
        return order[cuts[place] : cuts[place + 1]]

    def _plan(self, epoch: int) -> tuple[Indices, Indices]:
        """The epoch's records in order, and where its steps begin and end: [per_epoch + 1]."""
        draws = [self._draw(source, epoch) for source, quota in enumerate(self._quotas) if quota]
        order, repeats = (np.concatenate(column) for column in zip(*draws, strict=True))
        cuts = np.minimum(np.arange(self.per_epoch + 1) * self._batch, len(order))
        if self._groups is None:
            return order[self._permutation(len(order), epoch)], cuts
        # A record that a weight repeats is in another group each time.
        groups = _number(self._groups[order] + repeats * len(self._groups))
        groups = self._permutation(int(groups.max()) + 1, epoch)[groups]
        by_group = np.argsort(groups, kind="stable")
        order, groups = order[by_group], groups[by_group]
        # Each cut moves back to the start of its group. A group that overfills a step counts as several.
        into_group = (np.arange(len(order)) - np.searchsorted(groups, groups)) % self._batch
        cuts[:-1] -= into_group[cuts[:-1]]
        return order, cuts

    def _draw(self, source: int, epoch: int) -> tuple[Indices, Indices]:
        """A source's share of an epoch, and how often each of these records came before in that epoch.

        Epochs take successive stretches of endless passes over the source, so that with any weight no
        record is used again before all the others were.
        """
        size, quota, first = self._sizes[source], self._quotas[source], sum(self._sizes[:source])
        start = epoch * quota
        passes = range(start // size, (start + quota - 1) // size + 1)
        stream = np.concatenate([first + self._pass(source, first, number) for number in passes])
        places = np.arange(quota) + start % size
        return stream[places], places // size

    def _pass(self, source: int, first: int, number: int) -> Indices:
        size = self._sizes[source]
        if self._groups is None:
            return self._permutation(size, number, source + 1)
        groups = _number(self._groups[first : first + size])
        return self._permutation(int(groups.max()) + 1, number, source + 1)[groups].argsort(stable=True)

    def _permutation(self, size: int, number: int, stream: int = 0) -> Indices:
        if not self._shuffle:
            return np.arange(size)
        # Unlike Generator, RandomState promises the same numbers in every NumPy release.
        return np.random.RandomState(np.random.PCG64([number, stream, self._seed])).permutation(size)


def _number(keys: NDArray[np.integer]) -> Indices:
    """Equal keys get equal numbers, from 0 in the order of their first appearance."""
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[inverse]


def eval_batches(config: Config, corpus: Corpus) -> list[range]:
    """The held-out records that are packed together, by index."""
    indices, size = range(len(corpus.eval)), config.train.batch_size * EVAL_STEPS
    return [indices[start : start + size] for start in indices[::size]]
