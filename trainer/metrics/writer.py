"""Keeps a run folder's metrics files and report fresh without holding up training."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from trainer.metrics.files import METRICS, REPORT, STATE, Documents
from trainer.utils.interpreter import run_aside

log = logging.getLogger(__name__)


class Writer:
    """A failure is logged and stops nothing, since checkpoints hold the log too."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        # One thread each, so that a slow drawing never delays the files. Newer work replaces waiting work.
        self._writer, self._drawer = ThreadPoolExecutor(1, "metrics"), ThreadPoolExecutor(1, "report")
        self._writing: Future = Future()
        self._drawing: Future = Future()
        self._closing = threading.Event()

    def refresh(self, documents: Documents) -> None:
        self._writing.cancel()
        self._writing = self._writer.submit(self._write, documents)

    def close(self, documents: Documents) -> None:
        self._closing.set()
        self._writer.shutdown(cancel_futures=True)
        self._drawer.shutdown(cancel_futures=True)
        with self._reporting_failure():
            for name in (STATE, METRICS, REPORT):
                for leftover in self._folder.glob(f".{name}.*.partial"):
                    leftover.unlink(missing_ok=True)
            documents.write(self._folder)
            from trainer.metrics.report.page import write_report  # matplotlib is slow to import

            write_report([self._folder], self._folder / REPORT)

    def _write(self, documents: Documents) -> None:
        with self._reporting_failure():
            documents.write(self._folder)
            self._drawing.cancel()
            self._drawing = self._drawer.submit(self._draw)

    def _draw(self) -> None:
        """In another process, because drawing would hold the interpreter's lock while training needs it."""
        arguments = str(self._folder), f"-o{self._folder / REPORT}"
        with self._reporting_failure():
            code = run_aside("report", *arguments, abandoned=self._closing, quiet=True)
            if code and code > 0:
                raise RuntimeError("`trainer report` failed; run it on this folder to see why")

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warning("Could not write the metrics in %s: %s", self._folder, error)
