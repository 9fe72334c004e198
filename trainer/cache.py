"""Small helpers for what is kept under `cache.dir`, where many ranks and jobs may work at once."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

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
        raise UserError(
            f"Cannot write the cache in {folder}: {error}. Set cache.dir to a folder with room."
        ) from None


def write_file(path: Path, text: str) -> None:
    """Write a small file, so that readers see all of it or none."""
    with writing(path.parent):
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        draft.write_text(text)
        os.replace(draft, path)


def write_note(path: Path, value: Any) -> None:
    write_file(path, json.dumps(value))


def read_note(path: Path) -> Any:
    """What `write_note` wrote, or None."""
    return json.loads(path.read_bytes()) if path.exists() else None
