"""The training or the evaluation records, drawn from the stores of one or more sources."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from trainer.data.sample import Record
from trainer.data.store import RECORD, Store
from trainer.errors import UserError
from trainer.utils.terminal import printable


@dataclass(frozen=True)
class Part:
    """What a split takes from one source."""

    name: str
    weight: float
    store: Store
    rows: NDArray[np.int64]  # which of the store's records

    def column(self, name: str) -> NDArray[Any]:
        return self.store.records[name][self.rows]


class Split(Sequence[Record]):
    def __init__(self, parts: list[Part]) -> None:
        self.parts = parts
        self._starts = list(itertools.accumulate((len(part.rows) for part in parts), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: int) -> Record: ...
    @overload
    def __getitem__(self, index: slice) -> list[Record]: ...
    def __getitem__(self, index: int | slice) -> Record | list[Record]:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        number = bisect.bisect_right(self._starts, chosen) - 1
        part = self.parts[number]
        row = int(part.rows[chosen - self._starts[number]])
        return Record(part.store.samples(row), part.name, printable(part.store.origin(row)), chosen)

    def column(self, name: str) -> NDArray[Any]:
        """One field of `store.RECORD` for every record: [records]."""
        return np.concatenate([np.empty(0, RECORD[name]), *(part.column(name) for part in self.parts)])

    def hold_out(self, fraction: float) -> tuple[Split, Split]:
        """The records that stay, and those held out: whole prompts, in the order of their hashes.

        No seed has a say, so that runs on the same data are evaluated on the same records.
        """
        prompts, counts = np.unique(self.column("prompt"), return_counts=True)
        if len(prompts) < 2:
            raise UserError(
                "data.eval_fraction holds out whole prompts, and all the records have the same one. "
                "Set data.eval_fraction=0, or give data.eval_path."
            )
        last = prompts[np.abs(np.cumsum(counts[:-1]) - fraction * len(self)).argmin()]
        stay = [replace(part, rows=part.rows[part.column("prompt") > last]) for part in self.parts]
        held = [replace(part, rows=part.rows[part.column("prompt") <= last]) for part in self.parts]
        return Split(stay), Split(held)
