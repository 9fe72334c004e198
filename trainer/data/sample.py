"""What the data layer hands to training."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Sample:
    """One sequence as the model sees it.

    tokens: [length]. trained: [length], true where the token is a target, predicted from the tokens
    before it. The first token is never a target, and at least one is.
    """

    tokens: NDArray[np.int32]
    trained: NDArray[np.bool_]


@dataclass(frozen=True)
class Record:
    """One row of the data, the unit that `train.batch_size` counts.

    A chat has one sample for each turn that cannot be merged into the next. A preference pair has exactly
    two: the chosen answer, then the rejected one.
    """

    samples: list[Sample]
    source: str  # its source's name in a mix
    origin: str  # "file:line", for messages
    index: int  # its place in its split, the same in every epoch
