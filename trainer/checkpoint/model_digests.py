"""Digests of every byte of a model's folder that is used.

A tensor is hashed in blocks, and the blocks' hashes are added up. So ranks and threads can take any share of the work,
and the result does not depend on how the tensors are dealt into files.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import xxhash
from safetensors import SafetensorError, safe_open

from trainer.errors import UserError
from trainer.resources.hub import INDEX, SMALL_FILES, weight_files
from trainer.utils.digests import Stamp, content_digest
from trainer.utils.files import digest

BLOCK = 1 << 19  # bytes; it stays in a core's cache between the read and the hash. Stored digests depend on it.
TASK_BLOCKS = 64
CONFIGS = ("config.json", "generation_config.json")
LOADED = re.compile(r".*\.(json|jinja|txt|tiktoken|model(\.v\d\w*)?)")  # unlike a backup, such as `*.json.bak`
PROVENANCE = ("_name_or_path", "transformers_version")
WINDOWS, WINDOW_BYTES = 4, 16384  # how much of each tensor checkpoint format 1 sampled


class Ranks(Protocol):
    """A `Job` or a `World`."""

    @property
    def rank(self) -> int: ...

    def gather(self, value: Any) -> list[Any]: ...


class Stored(NamedTuple):
    """A tensor in a safetensors file."""

    key: str
    dtype: str
    shape: list[int]
    low: int  # its first byte
    high: int


def model_digests(folder: Path, cache_dir: Path | None, ranks: Ranks | None = None) -> dict[str, str]:
    """By part: each config and tokenizer file, each layer, and each tensor outside the layers.

    They do not depend on the path or the files' dates. With `ranks` it is collective.
    """
    rank, gather = (ranks.rank, ranks.gather) if ranks else (0, lambda value: [value])
    with _reading(folder):
        small = {path for pattern in SMALL_FILES for path in folder.glob(pattern) if path.is_file()} - {folder / INDEX}
        parts = {
            name: digest(_settings(folder / name)) if name in CONFIGS else content_digest(folder / name, cache_dir)
            for name in sorted(str(path.relative_to(folder)) for path in small if LOADED.fullmatch(path.name))
        }
        sums = _weight_sums([folder / name for name in weight_files(folder)], cache_dir, rank, gather)
    parts |= {part: digest(total) for part, total in sorted(sums.items())}
    copies = gather(digest(parts))
    if odd := [number for number, theirs in enumerate(copies) if theirs != copies[0]]:
        raise UserError(f"Rank {odd[0]} finds another model in {folder} than rank 0. Copy it to each node again.")
    return parts


def _weight_sums(
    paths: list[Path], cache_dir: Path | None, rank: int, gather: Callable[[Any], list[Any]]
) -> Counter[str]:
    """The ranks that see the very same files divide them. A node that has a copy of its own checks that copy."""
    stamps = {path: Stamp(path, cache_dir, "tensors") for path in paths}
    known = {path: stamp.recall() for path, stamp in stamps.items()}
    copy = digest([stamp.name for stamp in stamps.values()])
    views = gather([copy, [not sums for sums in known.values()]])
    team = [number for number, (theirs, _) in enumerate(views) if theirs == copy]
    unknown = [path for number, path in enumerate(paths) if any(views[member][1][number] for member in team)]
    shares = gather(_hash_share(unknown, team.index(rank), len(team)))
    for number, path in enumerate(unknown):
        known[path] = sum((Counter(shares[member][number]) for member in team), Counter())
        if rank == team[0]:
            stamps[path].remember(known[path])
    return sum(map(Counter, known.values()), Counter())


def _hash_share(paths: list[Path], share: int, shares: int) -> list[dict[str, int]]:
    """For each file, the sums by part over one stretch of every tensor.

    It is the stretch that a sharded rank goes on to load, so the disk delivers it once, into the page cache.
    """
    sums: list[Counter[str]] = [Counter() for _ in paths]
    with ThreadPoolExecutor() as pool:
        tasks = []
        for path, totals in zip(paths, sums, strict=True):
            for number, tensor in enumerate(_tensors(path)):
                blocks = range(tensor.low, max(tensor.high, tensor.low + 1), BLOCK)
                turn = number % shares  # so that the ranks take turns at tensors with fewer blocks than there are ranks
                ours = blocks[(len(blocks) * share + turn) // shares : (len(blocks) * (share + 1) + turn) // shares]
                for first in range(0, len(ours), TASK_BLOCKS):
                    task = pool.submit(_hash_blocks, path, tensor, ours[first : first + TASK_BLOCKS])
                    tasks.append((totals, re.sub(r"(\.\d+)\..*", r"\1", tensor.key), task))
        for totals, part, task in tasks:
            totals[part] += task.result()
    return list(map(dict, sums))


def _hash_blocks(path: Path, tensor: Stored, starts: range) -> int:
    total, buffer = 0, memoryview(bytearray(min(BLOCK, tensor.high - tensor.low)))
    with path.open("rb") as file:
        file.seek(starts[0])
        for start in starts:
            block = xxhash.xxh3_64(json.dumps([tensor.key, tensor.dtype, tensor.shape, start - tensor.low]).encode())
            block.update(buffer[: file.readinto(buffer[: tensor.high - start])])
            total += block.intdigest()
    return total


def sampled_identity(folder: Path) -> str:
    """All that checkpoint format 1 knows of its base: the config, and a sample of each tensor."""
    with _reading(folder):
        tensors = sorted(sample for name in weight_files(folder) for sample in sample_tensors(folder / name))
        return digest(_settings(folder / "config.json"), tensors)


def sample_tensors(path: Path) -> list[tuple[str, str, list[int], str]]:
    samples = []
    with path.open("rb") as file:
        for key, dtype, shape, low, high in _tensors(path):
            width, sample = min(WINDOW_BYTES, high - low), xxhash.xxh3_64()
            for start in sorted({low + (high - low - width) * i // (WINDOWS - 1) for i in range(WINDOWS)}):
                sample.update(os.pread(file.fileno(), width, start))
            samples.append((key, dtype, shape, sample.hexdigest()))
    return samples


def _settings(path: Path) -> str:
    try:
        settings = json.loads(path.read_bytes()).items()
    except ValueError, AttributeError:
        raise ValueError(f"{path.name} is not a JSON object") from None
    return json.dumps({key: value for key, value in settings if key not in PROVENANCE}, sort_keys=True)


def _tensors(path: Path) -> list[Stored]:
    try:
        with safe_open(path, "np"):  # checks the header against the file
            pass
    except SafetensorError as error:
        raise ValueError(f"{path.name} is damaged ({error})") from None
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    return [
        Stored(key, entry["dtype"], entry["shape"], *(8 + length + offset for offset in entry["data_offsets"]))
        for key, entry in header.items()
    ]


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the model in {folder}: {error}. Download or copy it again.") from None
