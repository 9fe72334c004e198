"""Shows each warning of a job once, whichever ranks raise it."""

import logging
import threading
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from trainer.utils.files import digest

HOLD_SECONDS = 2.0  # how long a rank waits to learn whether others have the same warning
RANKS_NAMED = 8


class OncePerJob(logging.Filter):
    """For the handler on every rank. Rank 0 shows its warnings at once; the others show later what is left.

    The ranks meet in the job's store and not in a collective, so a rank may warn alone, at any time, from any thread.
    """

    def __init__(self, handler: logging.Handler, store: Any, rank: int, size: int) -> None:
        super().__init__()
        self._handler, self._store, self._rank, self._size = handler, store, rank, size
        self._seen: set[str] = set()
        self._held: dict[str, logging.LogRecord] = {}
        self._lock = threading.RLock()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        key = f"warnings/{digest(record.getMessage())}"
        with self._lock:
            if key in self._seen:
                return False
            self._seen.add(key)
            try:
                self._store.append(f"{key}/ranks", f"{self._rank} ")
                if self._rank == 0:
                    return self._store.add(key, 1) == 1
            except dist.DistError:  # the job is ending, and a repeat is better than silence
                return True
            self._held[key] = record
        timer = threading.Timer(HOLD_SECONDS, self._show, [key])
        timer.daemon = True
        timer.start()
        return False

    def flush(self) -> None:
        """Show what is still held. Call it before the process ends."""
        with self._lock:
            for key in list(self._held):
                self._show(key)

    def _show(self, key: str) -> None:
        with self._lock:
            if not (record := self._held.pop(key, None)):
                return
            ranks = [self._rank]
            with suppress(dist.DistError):
                if self._store.add(key, 1) > 1:
                    return
                ranks = sorted(map(int, self._store.get(f"{key}/ranks").split()))
            record.msg, record.args = f"{self._name(ranks)}{record.getMessage()}", None
            self._handler.emit(record)

    def _name(self, ranks: list[int]) -> str:
        if len(ranks) == self._size:
            return ""
        more = f" and {len(ranks) - RANKS_NAMED} more" if len(ranks) > RANKS_NAMED else ""
        return f"On rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:RANKS_NAMED]))}{more}: "
