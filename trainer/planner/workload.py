"""What the planner knows of the data."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from trainer.packing.balance import GATHERED_PER_TOKEN
from trainer.packing.forest import count_prefixes

WINDOW = 4096  # distinct tokens in the stretches of a step whose gathered rows are counted
UNSEEN = 1.25  # how many more rows than in the steps looked at another step may repeat


@dataclass(frozen=True)
class Workload:
    """What is known of the data before the first step."""

    longest: int  # tokens in the longest sample
    step_tokens: int | None = None  # in a typical step, over all ranks
    run_tokens: int | None = None  # in the whole run
    typical: int | None = None  # tokens in a sample, on average
    trained: float = 1.0  # the share of tokens that are targets
    shared: float = 0.0  # the share of a step's tokens that repeat another sample's prefix
    rows_per_token: float = 1.0  # rows that the mixers gather for each distinct token, in the worst micro-batch
    trains: bool = True  # false if no large backward pass will come, so that none is tried

    @property
    def sample_tokens(self) -> int:
        return min(self.typical or self.longest, self.longest)

    @property
    def prefix(self) -> float:
        """Tokens that are computed twice where a tree is split, on average."""
        return self.shared * self.sample_tokens

    def cut(self, tokens: int) -> Workload:
        """Without the samples that are longer."""
        return replace(self, longest=min(self.longest, tokens))

    def with_sharing(self, steps: Iterable[Sequence[NDArray[np.int32]]]) -> Workload:
        """Measure the sharing in some steps, each given as its samples' tokens."""
        tokens, repeated, worst = 0, 0, 1.0
        for samples in steps:
            lengths, repeats = count_prefixes(samples)
            tokens, repeated = tokens + int(lengths.sum()), repeated + int(repeats.sum())
            worst = max(worst, _most_rows_per_token(lengths, repeats))
        rows = min(1 + (worst - 1) * UNSEEN, GATHERED_PER_TOKEN)
        return replace(self, shared=repeated / tokens, rows_per_token=rows)


def _most_rows_per_token(lengths: NDArray[np.int64], repeats: NDArray[np.int64]) -> float:
    """Over the stretches of samples that reach WINDOW distinct tokens; a stretch's first sample counts whole."""
    rows, distinct = lengths.cumsum(), (lengths - repeats).cumsum()
    before = distinct - lengths
    last = np.maximum(distinct.searchsorted(before + WINDOW), np.arange(len(lengths))).clip(max=len(lengths) - 1)
    stretches = (distinct[last] - before).clip(min=min(WINDOW, int(distinct[-1])))
    return float(((rows[last] - rows + lengths) / stretches).max())
