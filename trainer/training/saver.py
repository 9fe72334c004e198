"""When to save, which checkpoints stay, and the exports that are made of them."""

import logging
import math
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from typing import Self

from trainer.checkpoint.state import HostSnapshot
from trainer.checkpoint.store import Checkpoint
from trainer.checkpoint.watchdog import ending_on_stall, exporting
from trainer.config import Config
from trainer.errors import UserError
from trainer.export.write import export
from trainer.metrics import Tracker
from trainer.resources.run_paths import checkpoint_path, checkpoint_paths
from trainer.training.run_folder import RunFolder
from trainer.utils.files import remove
from trainer.utils.interpreter import run_aside

log = logging.getLogger(__name__)

SLOW_DISK = 1e8  # bytes a second for each rank, assumed until a save has been timed


class Saver:
    """Every rank makes the same calls. A checkpoint exists for `saved_step` already, or that is 0."""

    def __init__(self, host_copy: HostSnapshot, folder: RunFolder, tracker: Tracker, saved_step: int) -> None:
        self._host_copy, self._folder, self._tracker = host_copy, folder, tracker
        self._config, self._world = host_copy.learner.config.checkpoint, host_copy.learner.world
        self._minutes = host_copy.learner.config.parallel.timeout_minutes
        self._snapshots = Snapshots(host_copy.learner.config, folder.about["total_steps"])
        self._writers, self._thread = self._world.aside(), ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[float] | None = None
        self._step, self._began, self._blocked = saved_step, time.monotonic(), 0.0

    def __enter__(self) -> Self:
        if self._world.rank == 0:
            self._snapshots.start_pending()
        return self

    def __exit__(self, *_: object) -> None:
        with ending_on_stall(self._world, self._folder.checkpoint(self._step), self._minutes):
            self._thread.shutdown()  # after an error too, a save that has begun is worth finishing
            self._snapshots.abandon()

    @property
    def seconds(self) -> float:
        """How long it would take to have a new checkpoint on the disk."""
        one = self._tracker.last_save_seconds or self._host_copy.bytes / SLOW_DISK
        return 2 * one  # an earlier write may have to end first

    def save_if_due(self, step: int) -> None:
        if self._writing and self._writing.done():
            self.wait()
        steps, minutes = self._config.every_steps, self._config.every_minutes
        late = minutes is not None and self._world.gather(time.monotonic() - self._began > 60 * minutes)[0]
        if late or (steps and step % steps == 0) or step in {*self._snapshots.steps, self._tracker.totals.best_step}:
            self.save(step)

    def save(self, step: int) -> None:
        """Copy the state, and write it while training goes on."""
        if step == self._step:
            return
        began = time.monotonic()
        self.wait()
        extra = {"step": step, "run": self._folder.about, "tracker": self._tracker.state_dict()}
        self._host_copy.capture(self._folder.checkpoint(step), extra)
        self._step, self._began, self._blocked = step, began, time.monotonic() - began
        self._writing = self._thread.submit(self._write, self._tracker.totals.best_step)

    def wait(self) -> None:
        """Until the last save is complete. This is where a failed write is raised."""
        if self._writing:
            writing, self._writing = self._writing, None
            seconds = writing.result()
            self._note_snapshots()
            self._tracker.saved(self._blocked, seconds)

    def export_final(self) -> None:
        """Rank 0 exports, and the others wait for as long as it makes progress."""
        with exporting(self._world, self._folder.final, self._minutes):
            if self._world.rank == 0:
                self._export()
            self._thread.submit(self._writers.gather, None).result()  # this thread stays free to handle signals

    def _export(self) -> None:
        began, source, out = time.monotonic(), self._folder.checkpoint(self._step), self._folder.final
        try:
            export(Checkpoint(source), out)
        except Exception as error:
            log.debug("The export failed.", exc_info=True)
            raise UserError(
                f"Training is complete and saved in {source}, but its export failed: {str(error).rstrip('.')}. "
                f"Run the same command again, or `trainer export {source} {out}`."
            ) from None
        self._tracker.exported(time.monotonic() - began)
        self._snapshots.wait()
        self._note_snapshots()
        self._prune(self._tracker.totals.best_step)

    def _write(self, best: int | None) -> float:
        began = time.monotonic()
        with ending_on_stall(self._world, self._folder.checkpoint(self._step), self._minutes):
            self._host_copy.write(self._writers)
            seconds = time.monotonic() - began
            if self._world.rank == 0:
                self._prune(best)
                self._snapshots.start_pending()
        return seconds

    def _prune(self, best: int | None) -> None:
        needed = self._snapshots.pending() | {best}
        for step, path in list(checkpoint_paths(self._folder.path).items())[self._config.keep :]:
            if step not in needed:
                remove(path)

    def _note_snapshots(self) -> None:
        if self._world.rank == 0:
            for step, path in sorted(self._snapshots.made().items()):
                self._tracker.snapshot(step, path)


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
