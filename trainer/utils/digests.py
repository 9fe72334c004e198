"""Digests of every byte of files. That of a large file is remembered until the file is touched."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock

from trainer.errors import UserError
from trainer.utils.files import digest, recall, remember

LARGE_FILE = 1 << 20  # bytes
SETTLED_SECONDS = 2


class Stamp:
    """A file as it is now, and what was computed from it in that state. Any write gives the file another `name`."""

    def __init__(self, path: Path, cache_dir: Path | None = None, topic: str = "bytes") -> None:
        with reading(path):
            stat = path.stat()
        self.name = digest(str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        # Time stamps are coarse: a file that changed just now could change again and keep them.
        worth = stat.st_size >= LARGE_FILE and time.time() - stat.st_ctime > SETTLED_SECONDS
        self.note = cache_dir / "hashes" / f"{self.name}-{topic}.json" if cache_dir and worth else None

    def recall(self) -> Any:
        return self.note and recall(self.note)

    def remember(self, value: Any) -> None:
        if self.note:
            remember(self.note, value)


def content_digest(path: Path, cache_dir: Path | None = None) -> str:
    """Of a file, or of all files in a folder and their names. Dates and the place of `path` do not count."""
    if path.is_dir():
        return digest(folder_digests(path, cache_dir))
    stamp = Stamp(path, cache_dir)
    if known := stamp.recall():
        return str(known)
    with ExitStack() as stack:
        if stamp.note:  # of ranks that start together, one reads the file
            with suppress(OSError):  # a job can run from a cache that it cannot write to
                stack.enter_context(FileLock(stamp.note.with_suffix(".lock")))
        if not (known := stamp.recall()):
            with reading(path), path.open("rb") as file:
                stamp.remember(known := hashlib.file_digest(file, xxhash.xxh3_128).hexdigest())
    return str(known)


def folder_digests(folder: Path, cache_dir: Path | None = None) -> dict[str, str]:
    """Each file's digest, by its path within the folder."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): content_digest(path, cache_dir) for path in files}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
