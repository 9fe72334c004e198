"""Loadable exports at fractions of a run, made beside the training."""

import logging
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

from trainer.config import Config
from trainer.resources.run_paths import checkpoint_path, checkpoint_paths
from trainer.utils.interpreter import run_aside

log = logging.getLogger(__name__)


class Snapshots:
    """A snapshot is pending while its checkpoint is saved but not yet exported, so a kill only delays it."""

    def __init__(self, config: Config, total_steps: int) -> None:
        self.steps = {math.ceil(Fraction(str(part)) * total_steps) for part in config.checkpoint.snapshots}
        self._folder = config.run_dir
        self._exporter = ThreadPoolExecutor(1, "snapshot")
        self._started: set[int] = set()
        self._abandoned = threading.Event()

    def made(self) -> dict[int, Path]:
        return checkpoint_paths(self._folder, "snapshot")

    def pending(self) -> set[int]:
        return self.steps & checkpoint_paths(self._folder).keys() - self.made().keys()

    def start_pending(self) -> None:
        for step in sorted(self.pending() - self._started):
            self._started.add(step)
            self._exporter.submit(
                self._export, *(checkpoint_path(self._folder, step, kind) for kind in ("checkpoint", "snapshot"))
            )

    def wait(self) -> None:
        self._exporter.shutdown()

    def abandon(self) -> None:
        self._abandoned.set()
        self._exporter.shutdown(cancel_futures=True)

    def _export(self, checkpoint: Path, out: Path) -> None:
        code = run_aside("export", str(checkpoint.absolute()), str(out.absolute()), abandoned=self._abandoned)
        if code is not None and not out.exists():
            log.warning("%s was not written. %s is kept, and `trainer export` can write it.", out, checkpoint)
