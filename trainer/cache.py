"""Small helpers for files that many ranks and jobs may use at once, such as those under `cache.dir`."""

import json
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from trainer.errors import UserError


def digest(*values: Any) -> str:
    """A short name for JSON-able values."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values).encode())


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Create a cache folder, and report a full or read-only disk as the user's to fix."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UserError(f"Cannot write the cache in {folder}: {error}. Set cache.dir to a folder with room.") from None


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is on the disk, so that readers see all of it or none."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, parts: Iterable[str]) -> None:
    with replacing(path) as file:
        file.writelines(part.encode(errors="backslashreplace") for part in parts)


def write_file(path: Path, text: str) -> None:
    """Write a small file of the cache."""
    with writing(path.parent):
        write_atomically(path, [text])


def write_note(path: Path, value: Any) -> None:
    write_file(path, json.dumps(value))


def read_note(path: Path) -> Any:
    """What `write_note` wrote, or None."""
    try:
        return json.loads(path.read_bytes()) if path.exists() else None
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}. Restore the file, or delete it.") from None
