"""Ends the job when a save or an export stops making progress, however long a healthy one takes."""

import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from trainer.distributed.job import World
from trainer.utils.files import DRAFTS

CHECKS = 10  # within one time limit
EXPORT_START_MINUTES = 0.5  # an export builds the model's skeleton before it writes anything


@contextmanager
def ending_on_stall(world: World, path: Path, minutes: float) -> Iterator[None]:
    """For every rank, around writing `path` or waiting for that. Progress is any change in the drafts beside it.

    A thread that is stuck on a disk or in a collective cannot be interrupted, so this ends the process.
    """
    done, changed, interval = threading.Event(), time.monotonic(), 60 * minutes / CHECKS

    def follow_drafts() -> None:
        nonlocal changed
        before: set[tuple[Path, int, int]] = set()
        while not done.wait(interval):
            with suppress(OSError):  # a draft was renamed or removed meanwhile
                if (now := _drafts(path.parent) | _drafts(path.resolve().parent)) != before:
                    before, changed = now, time.monotonic()

    def keep_time() -> None:  # in a thread of its own, because a hung disk blocks `follow_drafts` too
        while not done.wait(interval):
            if time.monotonic() - changed > 60 * minutes:
                world.abort(
                    f"error: Writing {path} made no progress for {minutes:g} minutes, so a rank or the disk has "
                    "stalled. Earlier checkpoints are whole. Check the nodes and that disk, and start the job again. "
                    "If the disk is only slow, raise parallel.timeout_minutes."
                )

    for watch in (follow_drafts, keep_time):
        threading.Thread(target=watch, name="watchdog", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def exporting(world: World, path: Path, minutes: float) -> AbstractContextManager[None]:
    return ending_on_stall(world, path, max(minutes, EXPORT_START_MINUTES))


def _drafts(folder: Path) -> set[tuple[Path, int, int]]:
    """Each file's size, and its time of change, since an export overwrites parts of its shards."""
    stats = {file: file.stat() for file in folder.glob(f"{DRAFTS}/**/*")}
    return {(file, stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()}
