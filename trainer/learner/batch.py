"""The learner's input, and that input packed for one rank. Packing needs no device and no other rank."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import xxhash
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from trainer.errors import UserError
from trainer.learner.losses import Targets
from trainer.packing import Example, Forest, Packer

FILLER_TOKENS = 8


@dataclass(frozen=True)
class Datum:
    """One sequence. Every field has one entry for each input token.

    `targets[i]` is scored after `tokens[: i + 1]`. Weights default to 1 and may be negative; a position
    with weight 0 is not scored. `logprobs` are those of the model that sampled the targets.
    """

    tokens: ArrayLike
    targets: ArrayLike
    weights: ArrayLike | None = None
    advantages: ArrayLike | None = None
    logprobs: ArrayLike | None = None


@dataclass(frozen=True)
class MicroBatch:
    forest: Forest
    index: NDArray[np.int64]  # [targets], their places in the whole batch; empty for a filler


class Batch:
    """`data` in consecutive groups of `group_sizes`. A group has one loss; a `coupled` loss needs it whole."""

    def __init__(
        self,
        data: Sequence[Datum],
        packer: Packer,
        vocabulary: int,
        rank: int,
        ranks: int,
        group_sizes: Sequence[int] | None = None,
        coupled: bool = False,
    ) -> None:
        if not data:
            raise UserError("The batch is empty. Give at least one Datum.")
        self.data = [Datum(**{k: np.asarray(x) for k, x in vars(datum).items() if x is not None}) for datum in data]
        self.examples = [_example(datum, number, vocabulary) for number, datum in enumerate(self.data)]
        self.counts = [len(example.at) for example in self.examples]
        sizes = [1] * len(data) if group_sizes is None else group_sizes
        group = np.repeat(np.arange(len(sizes)), sizes)
        self.targets = Targets(
            weights=self._column("weights", 1.0),
            advantages=self._column("advantages", 0.0),
            logprobs=self._column("logprobs", 0.0),
            group=torch.from_numpy(np.repeat(group, self.counts)),
            groups=len(sizes),
        )
        self.digest = self._digest()  # for ranks to compare

        units = [[number] for number, count in enumerate(self.counts) if count]
        self.needs_two_passes = False
        if coupled:
            groups = [members.tolist() for members in np.split(np.arange(len(data)), np.cumsum(sizes)[:-1])]
            self.needs_two_passes = not all(packer.fits(self._pick(members)) for members in groups)
            units = units if self.needs_two_passes else groups
        dealt = packer.deal([self._pick(unit) for unit in units], ranks, rank) or [[]]
        self._starts = np.cumsum([0, *self.counts])
        self.micro_batches = [
            self._micro_batch([number for unit in chosen for number in units[unit]], packer) for chosen in dealt
        ]

    def by_datum(self, values: Tensor) -> list[Tensor]:
        """[targets] -> one [length] tensor for each datum, with 0 where nothing is scored."""
        return [
            part.new_zeros(np.size(datum.tokens)).index_copy(0, torch.from_numpy(example.at), part)
            for datum, example, part in zip(self.data, self.examples, values.split(self.counts), strict=True)
        ]

    def by_pair(self, values: Tensor) -> Tensor:
        """[targets] -> [pairs, 2], each datum's sum in fp64."""
        return torch.stack([part.sum() for part in values.double().split(self.counts)]).view(-1, 2)

    def _digest(self) -> bytes:
        """Of the values that are used, whichever types they were given in."""
        tokens = [np.asarray(datum.tokens, np.int32) for datum in self.data]
        scored = [array for example in self.examples for array in (example.at, example.labels)]
        columns = self.targets.weights, self.targets.advantages, self.targets.logprobs, self.targets.group
        arrays: list[NDArray[np.generic]] = [*tokens, *scored, *(column.numpy() for column in columns)]
        digest = xxhash.xxh3_128()
        for array in arrays:
            digest.update(len(array).to_bytes(8) + array.tobytes())
        return digest.digest()

    def _pick(self, numbers: list[int]) -> list[Example]:
        return [self.examples[number] for number in numbers]

    def _column(self, name: str, default: float) -> Tensor:
        parts = [
            np.full(len(example.at), default) if (x := getattr(datum, name)) is None else np.asarray(x)[example.at]
            for datum, example in zip(self.data, self.examples, strict=True)
        ]
        return torch.from_numpy(np.concatenate(parts, dtype=np.float32))

    def _filler(self) -> Example:
        """Keeps a rank with nothing left to do in step with the others. Its targets count for nothing.

        Its token is one that the batch uses: an unused token's embedding may be NaN, and zero times that is NaN.
        """
        tokens = np.full(FILLER_TOKENS, self.examples[int(np.argmax(self.counts))].tokens[0], np.int32)
        return Example(tokens, np.arange(FILLER_TOKENS), tokens.astype(np.int64))

    def _micro_batch(self, numbers: list[int], packer: Packer) -> MicroBatch:
        index = [np.arange(self._starts[number], self._starts[number + 1]) for number in numbers]
        forest = packer.forest(self._pick(numbers) or [self._filler()])
        return MicroBatch(forest, np.concatenate([np.arange(0), *index]))


def _example(datum: Datum, number: int, vocabulary: int) -> Example:
    """The scored positions, and the tokens up to the last of them."""
    tokens, targets = np.asarray(datum.tokens), np.asarray(datum.targets)
    if tokens.ndim != 1 or not len(tokens):
        raise UserError(f"Datum {number}: tokens must be a flat list of at least one token id.")
    for name, values in vars(datum).items():
        if values is not None and np.shape(values) != tokens.shape:
            raise UserError(f"Datum {number}: {name} has shape {np.shape(values)}, but there are {len(tokens)} tokens.")
    at = np.arange(len(tokens)) if datum.weights is None else np.flatnonzero(np.asarray(datum.weights))
    for name, ids in (("tokens", tokens), ("targets", targets[at])):
        if ids.dtype.kind not in "iu" or (len(ids) and not 0 <= ids.min() <= ids.max() < vocabulary):
            raise UserError(f"Datum {number}: {name} must be integers from 0 to {vocabulary - 1}.")
    return Example(
        tokens[: at[-1] + 1 if len(at) else 1].astype(np.int32, copy=False), at, targets[at].astype(np.int64)
    )
