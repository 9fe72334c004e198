"""DPO's reference log-probabilities, in memory and in the run's folder."""

import io
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from trainer.errors import UserError
from trainer.utils.files import digest, replacing

Scores = NDArray[np.float64]  # [pairs, 2], the total log-probabilities of the chosen and the rejected answer
Pairs = tuple[str, Sequence[int]]  # one batch: a split, and the indices of its records


class DamagedScores(UserError):
    """The file is not as it was written."""


@dataclass
class ReferenceScores:
    """In bf16, a pair's scores depend on what it is packed with, by enough to move the loss. So each batch has its own.

    Without `by_batch`, a pair's first scores serve all of its batches.
    """

    by_pair: dict[str, Scores]  # for each split, in the records' order; NaN until a pair is scored
    by_batch: dict[str, Scores] | None

    def of(self, split: str, indices: Sequence[int]) -> Scores:
        own = (self.by_batch or {}).get(digest(split, indices))
        return self.by_pair[split][indices] if own is None else own

    def add(self, split: str, indices: Sequence[int], scores: Scores) -> None:
        earlier = self.by_pair[split][indices]
        self.by_pair[split][indices] = np.where(np.isnan(earlier), scores, earlier)
        if self.by_batch is not None:
            self.by_batch[digest(split, indices)] = scores

    def missing(self, batches: Iterable[Pairs]) -> list[Pairs]:
        """Those that must be scored, for all of them to have scores."""
        if self.by_batch is not None:
            return list({key: batch for batch in batches if (key := digest(*batch)) not in self.by_batch}.values())
        unscored, missing = {split: np.isnan(scores[:, 0]) for split, scores in self.by_pair.items()}, []
        for split, indices in batches:
            if unscored[split][indices].any():
                unscored[split][indices] = False
                missing.append((split, indices))
        return missing

    def write(self, path: Path) -> None:
        arrays: dict[str, Any] = {}
        if self.by_batch:  # first: damage to the zip's directory can hide later entries, and these are optional
            arrays["batches"] = np.array(list(self.by_batch), "S")
            arrays["sizes"] = np.array([len(scores) for scores in self.by_batch.values()])
            arrays["scores"] = np.concatenate(list(self.by_batch.values()))
        arrays |= self.by_pair
        try:
            with replacing(path) as file:
                np.savez(file, **arrays)
        except OSError as error:
            raise UserError(f"Cannot write to {path.parent}: {error}. Make room, or check run.dir.") from None

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """None if there is no such file."""
        try:
            content = io.BytesIO(path.read_bytes())
        except FileNotFoundError:
            return None
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error}. Fix its permissions, or delete it.") from None
        try:
            if name := zipfile.ZipFile(content).testzip():  # NumPy stops at a damaged length, short of the checksum
                raise ValueError(f"{name} does not match its checksum")
            content.seek(0)
            arrays, by_batch = np.load(content), None
            if "batches" in arrays:
                scores = np.split(arrays["scores"], arrays["sizes"].cumsum()[:-1])
                by_batch = dict(zip(arrays["batches"].astype(str).tolist(), scores, strict=True))
            return cls({split: arrays[split] for split in ("train", "eval")}, by_batch)
        except MemoryError:
            raise
        except Exception as error:  # a damaged header can name any compression, version or encryption
            raise DamagedScores(f"DPO's reference {path} is damaged: {error}.") from None
