"""One source's tokens on disk: flat arrays that are written in blocks and read through memory maps."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from trainer.data.sample import Sample
from trainer.errors import UserError
from trainer.utils.digests import content_digest
from trainer.utils.files import read_note, write_note
from trainer.utils.terminal import printable

RECORD = np.dtype(
    [
        ("prompt", "<u8"),  # a hash, equal for rollouts of one prompt
        ("samples", "<i4"),
        ("tokens", "<i4"),
        ("targets", "<i4"),
        ("longest", "<i4"),
        ("thinking_on", "<i4"),
        ("thinking_off", "<i4"),
        ("lost_turns", "<i4"),
    ]
)
ARRAYS: dict[str, np.dtype[Any]] = {
    "tokens": np.dtype("<i4"),  # every sample's, end to end
    "trained": np.dtype(bool),
    "lengths": np.dtype("<i4"),  # one for each sample
    "records": RECORD,
    "origins": np.dtype([("file", "<i4"), ("line", "<i8")]),  # one for each record
    "too_long": np.dtype([("length", "<i4"), ("targets", "<i4")]),  # one for each dropped turn or pair
}
CONTENT = ("tokens", "trained", "lengths", "records")


@dataclass
class Block:
    """What a run of rows became."""

    arrays: dict[str, NDArray[Any]]
    bad: list[tuple[int, int, str]]  # file, line, cause
    counts: Counter[str]  # "rows", "bad_rows", "too_long_rows"
    fields: set[str] = field(default_factory=set)  # those that some row has
    unused_columns: set[str] = field(default_factory=set)


def write_store(folder: Path, blocks: Iterable[Block], about: dict[str, Any]) -> None:
    counts: Counter[str] = Counter()
    fields: set[str] = set()
    unused: set[str] = set()
    hashes = {name: xxhash.xxh3_128() for name in [*ARRAYS, "bad"]}
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in hashes}
        for block in blocks:
            bad = "".join(f"{json.dumps(row)}\n" for row in block.bad).encode()
            for name, data in ({name: array.tobytes() for name, array in block.arrays.items()} | {"bad": bad}).items():
                files[name].write(data)
                hashes[name].update(data)
            counts += block.counts
            fields |= block.fields
            unused.update(block.unused_columns if len(unused) < 20 else ())
    checksums = {name: each.hexdigest() for name, each in hashes.items()}
    found = {"fields": sorted(fields), "unused_columns": sorted(unused), "counts": counts}
    content = [checksums[name] for name in CONTENT]
    write_note(folder / "about", about | found | {"content": content, "checksums": checksums})


def is_sound(folder: Path, cache_dir: Path) -> bool:
    """Whether a store is there, with every byte as it was written."""
    with suppress(UserError):
        if about := read_note(folder / "about"):
            return all(content_digest(folder / name, cache_dir) == known for name, known in about["checksums"].items())
    return False


class Store:
    """A written store. `files` are the names that its origins are reported with."""

    def __init__(self, folder: Path, files: list[str]) -> None:
        self.folder, self.files = folder, files
        self.about: dict[str, Any] = read_note(folder / "about")
        self.counts: Counter[str] = Counter(self.about["counts"])
        self.tokens, self.trained, self.lengths, self.records, self.origins, self.too_long = (
            _map(folder / name, dtype) for name, dtype in ARRAYS.items()
        )
        self._sample_ends = np.cumsum(self.records["samples"], dtype=np.int64)
        self._token_ends = np.cumsum(self.lengths, dtype=np.int64)

    def __len__(self) -> int:
        return len(self.records)

    def samples(self, record: int) -> list[Sample]:
        last = self._sample_ends[record]
        chosen = slice(last - self.records["samples"][record], last)
        return [
            Sample(self.tokens[end - length : end], self.trained[end - length : end])
            for end, length in zip(self._token_ends[chosen], self.lengths[chosen], strict=True)
        ]

    def origin(self, record: int) -> str:
        file, line = self.origins[record]
        return f"{self.files[file]}:{line}"

    def bad_rows(self) -> Iterator[str]:
        """Each as "file:line: cause"."""
        with (self.folder / "bad").open() as rows:
            for file, line, cause in map(json.loads, rows):
                yield printable(f"{self.files[file]}:{line}: {cause}")


def _map(path: Path, dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)
