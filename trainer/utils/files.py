"""Files and folders that appear whole or not at all, though many ranks and jobs may use them at once."""

import glob
import json
import logging
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from trainer.errors import UserError

log = logging.getLogger(__name__)

DRAFTS = ".*.draft"  # folders that are being written or removed
CHECKSUM = "\n# checksum "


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
    """JSON, and a last line with its checksum."""
    write_file(path, f"{json.dumps(value)}{CHECKSUM}{digest(value)}")


def read_note(path: Path) -> Any:
    """What `write_note` wrote, or plain JSON. None if there is no such file."""
    try:
        text, marked, checksum = path.read_text("utf-8").partition(CHECKSUM)
        value = json.loads(text)
        if marked and checksum != digest(value):
            raise ValueError("it does not match its checksum")
    except FileNotFoundError, NotADirectoryError:
        return None
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}. Restore the file, or delete it.") from None
    return value


def recall(path: Path) -> Any:
    """A note that can be made again, so that a damaged one counts as missing."""
    try:
        return read_note(path)
    except UserError:
        log.warning("%s in the cache is damaged or unreadable, so it is made again.", path)
        return None


def remember(path: Path, value: Any) -> None:
    """Write a note that only saves time. A job can run from a prepared cache that it cannot write to."""
    with suppress(UserError):
        write_note(path, value)


def draft_of(path: Path) -> Path:
    """A new hidden name beside `path`."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.draft")


def publish(draft: Path, path: Path) -> None:
    """Give a folder its name, durably. Its files must be on the disk already."""
    sync(draft)
    draft.rename(path)
    sync(path.parent)


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """A hidden folder, which becomes `path` once all of it is on the disk. No other process may be writing `path`."""
    for abandoned in path.parent.glob(f".{glob.escape(path.name)}.{'?' * 8}.draft"):
        remove(abandoned)
    draft = draft_of(path)
    draft.mkdir(parents=True)
    try:
        yield draft
        for written in draft.rglob("*"):
            sync(written)
        publish(draft, path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove(path: Path) -> None:
    """It loses its name first, so that a kill leaves no half of it in view."""
    shutil.rmtree(path.rename(draft_of(path)), ignore_errors=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
