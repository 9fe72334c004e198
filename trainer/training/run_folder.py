"""A run's folder: who holds it, whether this command may continue what is in it, and from where."""

import datetime
import errno
import fcntl
import itertools
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn, Self

from trainer.checkpoint.base_model import BaseModel
from trainer.checkpoint.changes import LENGTH, Changes
from trainer.checkpoint.records import CARD, EDITABLE, FINISHED, export_damage, read_record, write_record
from trainer.checkpoint.state import restore
from trainer.checkpoint.store import Checkpoint, Damaged
from trainer.config import Config, dump_config
from trainer.config.schema import AdapterConfig
from trainer.data import Corpus, Steps
from trainer.distributed.job import Job
from trainer.errors import UserError
from trainer.export.reference_model import identities_of
from trainer.learner.learner import Learner
from trainer.metrics.files import METRICS, REPORT, STATE
from trainer.resources.hub import start_folder
from trainer.resources.run_paths import REFERENCE, checkpoint_path, checkpoint_paths
from trainer.training.assembly import default_precision, settle_precision
from trainer.training.inheritance import Heritage
from trainer.training.reference import is_scored
from trainer.utils.files import DRAFTS, digest, remove, write_atomically

log = logging.getLogger(__name__)

LOCK, CONFIG, FINAL = ".lock", "config.yaml", "final"
HEADING = "# The settings of this Espalier run.\n"  # tells our config.yaml from another program's
LOCK_SECONDS = 10.0  # a killed launcher's ranks take a moment to follow it


class RunFolder:
    """Every rank makes the same calls. Only rank 0 changes the folder."""

    def __init__(self, config: Config, job: Job, heritage: Heritage | None = None) -> None:
        self.path, self.final = config.run_dir, config.run_dir / FINAL
        self._config, self._job = config, job
        self._lock: int | None = None
        self._extends = False
        self.about: dict[str, Any] = {"start": None, "heritage": heritage or {}}  # what a later job is checked against

    def __enter__(self) -> Self:
        """Take the folder, refuse other settings, and give the config the run's date, precision and revision."""
        found: dict[str, Any] = {}
        if self._job.rank == 0:
            with self._writing():
                self._take()
                found = self._look()
        self._found = self._job.share("folder", found)
        self._past = past = self._found["past"]
        config = self._config
        config.data.date = config.data.date or self._found["date"]
        settle_precision(config, self._found["precision"])
        if past:
            self.about["start"] = past["start"]
            if past["base"]["repo"] == config.model.path:
                config.model.revision = config.model.revision or past["base"]["commit"]
            before = Config.model_validate(past["config"])
            config.data.legacy_reading = before.data.legacy_reading  # a run keeps the tokens that it began with
            self._changes = Changes(before, config)
            if forbidden := self._changes.forbidden():
                self._refuse("other settings", forbidden)
        self.about["config"] = config.recorded()  # as it was asked for, before any `auto` is settled
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock is not None:
            os.close(self._lock)

    def checkpoint(self, step: int) -> Path:
        return checkpoint_path(self.path, step)

    @property
    def finished(self) -> bool:
        return self._found["finished"] and not self._extends

    @property
    def trained_adapter(self) -> AdapterConfig | None:
        """The adapter's settings in the checkpoints, where `auto` is settled. None if there are no checkpoints."""
        return self._found["adapter"] and AdapterConfig.model_validate(self._found["adapter"])

    def needs_start(self, corpus: Corpus, steps: Steps) -> bool:
        """Whether the weights that the run began with are needed: to begin, or for more of DPO's reference."""
        if not self._found["steps"]:
            return True
        if not self._config.objective.build().reference:
            return False
        lacking = self._job.rank == 0 and not is_scored(self._config, corpus, steps, self.reference)
        if lacking and not self._extends:
            log.warning(
                "DPO's reference %s is missing, damaged or incomplete. Scoring it needs the starting weights.",
                self.reference,
            )
        return self._job.share("reference", lacking)

    @property
    def reference(self) -> Path:
        """Where DPO's reference is kept. The name identifies the data and the starting weights."""
        about, config = self.about, self._config
        arithmetic = "fp8 by row" if config.precision == "fp8" else config.precision  # other scales give other scores
        adapter = config.adapter.model_dump(exclude={"reset_ids"})  # the data and the base decide these
        weights = about["base"]["identity"], about["start"], arithmetic, adapter
        return self.path / REFERENCE.format(digest(about["data"], weights)[:16])

    def check_data(self, fingerprint: str, total_steps: int) -> None:
        self.about |= {"data": fingerprint, "total_steps": total_steps}
        if not self._past:
            return
        if fingerprint != self._past["data"]:
            self._refuse("other data", self._changes.within("data") or ["its rows, template or tokenizer changed"])
        longer = self._changes.within(*LENGTH) if total_steps != self._past["total_steps"] else []
        if changes := longer + self._changes.of_early_stopping():
            self._check_extension(changes, total_steps)
            self._extends = True

    def check_base(self, base: BaseModel) -> None:
        self.about["base"] = asdict(base)
        if self._past:
            trained = BaseModel(**self._past["base"])
            if changes := trained.changes_in(base):
                self._refuse("another base model", [*self._changes.within("model"), changes])
            self.about["base"]["identity"] = trained.identity  # it names DPO's reference, and format 1 had another

    def check_start(self, identities: list[str] | None = None) -> None:
        """With no `identities`, those of `train.init_from` if it is still there: a run goes on without it."""
        if identities is None and self._past and self._config.train.init_from:
            if self._changes.within("train.init_from"):
                identities = identities_of(start_folder(self._config))
            with suppress(UserError):
                identities = identities or identities_of(start_folder(self._config, download=False))
        if identities and not self._past:
            self.about["start"] = identities[0]
        elif identities and self._past["start"] not in identities:
            raise UserError(
                f"{self.path} holds a run with other starting weights than train.init_from="
                f"{self._config.train.init_from} has now. Give the weights that it began with, or move that folder "
                f"away to go on without them, or {self._anew()}"
            )

    def resume(self, learner: Learner) -> Checkpoint | None:
        """Restore the newest sound checkpoint, if there is any, and make the folder ready for this job."""
        steps, damaged, checkpoint = self._found["steps"], [], None
        for path in map(self.checkpoint, steps):
            try:
                with learner.world.raising_together(Damaged):
                    checkpoint = Checkpoint(path)
                restore(learner, checkpoint)
                log.info("Resuming from %s, at step %d of %d.", path, checkpoint.step, self.about["total_steps"])
                break
            except Damaged as damage:
                log.warning("%s Falling back to the one before it.", damage.reason)
                damaged.append(path)
        if steps and len(damaged) == len(steps):
            raise self._all_damaged()
        if self._job.rank == 0:
            with self._writing():
                self._make_ready(damaged)
        return checkpoint

    def mark_finished(self, step: int) -> None:
        if self._job.rank == 0:
            with self._writing():
                write_record(self.path / FINISHED, self.about | {"step": step})

    def _take(self) -> None:
        """A POSIX lock ends with its process, however that dies, and forked workers do not inherit it."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = lock = os.open(self.path / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        deadline = time.monotonic() + LOCK_SECONDS
        while not _try_lock(lock):
            if time.monotonic() > deadline:
                holder = os.pread(lock, 200, 0).decode(errors="replace")
                raise UserError(f"{self.path} is in use by another job ({holder}). Wait for it, or {self._anew()}")
            time.sleep(0.1)
        os.ftruncate(lock, 0)
        os.write(lock, f"process {os.getpid()} on {socket.gethostname()}".encode())
        for draft in list(self.path.glob(DRAFTS)):
            with suppress(FileNotFoundError):  # a snapshot's export can outlive its job, and finish just now
                remove(draft)

    def _look(self) -> dict[str, Any]:
        paths, past, adapter, reasons = checkpoint_paths(self.path), None, None, []
        if not paths:
            self._check_own()
        try:
            past = read_record(self.path / FINISHED)
        except ValueError as error:
            if not paths:
                raise UserError(f"{self.path / FINISHED} is damaged: {error}. Restore it, or {self._anew()}") from None
        # An edit to an export's settings looks like damage. With no checkpoint to export again, it is let pass.
        damage = export_damage(self.final, [CARD] if paths else EDITABLE) if self.final.exists() else "it is gone"
        finished = past is not None and not damage
        if past and damage and not paths:
            raise UserError(
                f"The run in {self.path} was finished, but its checkpoints are gone and its {FINAL}/ is not whole: "
                f"{damage}. Put them back, delete {self.path / FINISHED} and {FINAL}/ to train it again, "
                f"or {self._anew()}"
            )
        for path in paths.values():
            try:
                checkpoint = Checkpoint(path)
            except Damaged as error:
                reasons.append(f"{error.reason} ")
            else:
                past, adapter = past or self._record_in(checkpoint), checkpoint.config.adapter.model_dump()
                break
        if paths and not past:
            raise self._all_damaged(reasons[0])
        if self.final.exists() and not past:
            raise UserError(f"{self.final} exists, and would be overwritten. Move it away, or {self._anew()}")
        date = past["config"]["data"]["date"] if past else datetime.date.today().isoformat()
        found = {"steps": list(paths), "past": past, "adapter": adapter, "finished": finished, "date": date}
        precision = past["config"]["precision"] if past else default_precision()
        return found | {"precision": precision, "damage": self.final.exists() and damage}

    def _check_own(self) -> None:
        """config.yaml is the first of these files that a run writes, so it vouches for the others."""
        with suppress(FileNotFoundError):
            if (self.path / CONFIG).read_bytes().startswith(HEADING.encode()):
                return
        for name in (CONFIG, STATE, METRICS, REPORT, FINISHED):
            if (self.path / name).exists():
                raise UserError(
                    f"{self.path / name} is not from `trainer train`, and would be overwritten. "
                    f"Move it away, or {self._anew()}"
                )

    def _record_in(self, checkpoint: Checkpoint) -> dict[str, Any]:
        if "run" not in checkpoint.contents:
            raise UserError(f"{checkpoint.path} was not saved by `trainer train`. Move it away, or {self._anew()}")
        return checkpoint.contents["run"] | {"step": checkpoint.step}

    def _check_extension(self, changes: list[str], total_steps: int) -> None:
        step = self._past["step"]
        if total_steps < step:
            self._refuse(f"{step} steps done, more than the {total_steps} asked for", changes)
        if not self._found["steps"]:
            raise UserError(
                f"{self.path} has no checkpoint left to extend. Start a run with a new run.name from {self.final}."
            )
        if not self._config.train.extend:
            raise UserError(
                f"{self.path} holds a run with another end: {'; '.join(changes)}. "
                f"Add train.extend=true to continue it, or {self._anew()}"
            )
        log.info("Extending the run: %s. The schedule now spans %d steps.", "; ".join(changes), total_steps)

    def _make_ready(self, damaged: list[Path]) -> None:
        if damage := self._found["damage"] and export_damage(self.final, EDITABLE if self._extends else [CARD]):
            names = (self.path / f"{FINAL}.damaged{f'-{number}' if number else ''}" for number in itertools.count())
            aside = self.final.rename(next(name for name in names if not name.exists()))  # it may hold edits
            log.warning("%s is not as it was exported: %s. It is kept as %s.", self.final, damage, aside.name)
        for path in damaged:
            aside = path.with_name(f"{path.name}.damaged")
            if aside.exists():
                remove(aside)
            path.rename(aside)
        if self._extends and self.final.exists():
            kept = checkpoint_path(self.path, self._past["step"], "snapshot")
            if kept.exists():
                remove(kept)
            self.final.rename(kept)
            log.info("The earlier result is kept as %s.", kept)
        (self.path / FINISHED).unlink(missing_ok=True)
        write_atomically(self.path / CONFIG, [HEADING, dump_config(self._config)])

    def _refuse(self, what: str, changes: list[str]) -> NoReturn:
        raise UserError(
            f"{self.path} holds a run with {what}: {'; '.join(changes)}. Undo the change to resume it, "
            f"or {self._anew()}"
        )

    def _all_damaged(self, reason: str = "") -> UserError:
        return UserError(f"{reason}No checkpoint in {self.path} is sound. Restore one, or {self._anew()}")

    def _anew(self) -> str:
        if self._config.run.dir:
            return "start a new run with another run.dir, or a new run.name in its place."
        return "start a new run with a new run.name."

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error}. Make room, or check run.dir.") from None


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        raise UserError(
            f"The run's disk gives no file lock ({error.strerror}), so two jobs could damage each other's checkpoints. "
            "Put run.dir on another disk, or have Lustre mounted with its flock option."
        ) from None
    return True
