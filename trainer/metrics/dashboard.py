"""Sends the log to wandb from a thread of its own, so that no failure or delay there reaches training.

Each job is a segment of one wandb run. wandb buffers what it is given, and a kill loses that buffer, so a
segment begins by sending again whatever did not arrive. Points carry `train/global_step` and never
wandb's own step, which would make it discard steps that a resumed run repeats.
"""

import contextlib
import json
import logging
import os
import re
import secrets
import shlex
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from trainer.config import Config
from trainer.metrics.entries import Entry
from trainer.metrics.records import RunInfo
from trainer.utils.credentials import redact, shareable
from trainer.utils.files import digest, write_atomically
from trainer.utils.terminal import printable

log = logging.getLogger(__name__)

AXIS = "train/global_step"
SECTIONS = ("tokens/", "throughput/", "time/", "memory/")
WITHOUT_PANEL = (*(f"train/{section}" for section in SECTIONS), "eval/memory/rank")

Position = tuple[float, bool]  # a step, and whether its evaluation is included


def wandb_point(entry: Entry) -> Entry:
    """Transformers' names, and copies under the prefixes that wandb makes into sections of panels."""
    point = {AXIS: entry["step"]}
    evaluation = "eval_loss" in entry
    for name, value in entry.items():
        if name == "step" or value is None:
            continue
        if evaluation and name != "epoch":
            point[f"eval/{name.removeprefix('eval_')}"] = value
        else:
            point[f"train/{name}"] = value
            if name.startswith(SECTIONS):
                point[re.sub(r"/(rank\d+)/(.*)", r"_by_rank/\2/\1", name)] = value
    return point


class Dashboard:
    """Follows `history`, the run's growing list of JSON entries."""

    def __init__(self, config: Config, info: RunInfo, history: Sequence[str], run_id: str | None) -> None:
        self._config, self._history = config, history
        self._earlier = len(history)  # entries from earlier jobs
        self._folder = config.run_dir.absolute() / "wandb"
        self._described = shareable(config.model_dump()) | redact(
            {
                "data_summary": info.data,
                "chosen": info.settings,
                "kernels": info.kernels,
                "engine": info.engine,
                "world_size": info.world_size,
                "device_name": info.device_name,
            }
        )
        self._digest = digest(config.model_dump_json())
        self.id, self._safe = self._identify(run_id)  # the first `_safe` entries have arrived
        self._wake = threading.Event()
        self._exit_code: int | None = None
        self._thread = threading.Thread(target=self._serve, name="wandb", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._wake.set()

    def close(self, failed: bool) -> None:
        self._exit_code = int(failed)
        self.wake()
        self._thread.join(3 * self._config.wandb.timeout_seconds + 60)

    def _identify(self, run_id: str | None) -> tuple[str, int]:
        """The note beside the segments knows of a clean close, and of a job killed before any checkpoint."""
        note = {}
        with contextlib.suppress(OSError, ValueError):
            note = json.loads((self._folder / "run.json").read_bytes())
        if run_id:
            return run_id, min(note["safe"], self._earlier) if note.get("id") == run_id else 0
        return note["id"] if note.get("config") == self._digest else secrets.token_hex(6), 0

    def _write_note(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        write_atomically(
            self._folder / "run.json", [json.dumps({"id": self.id, "safe": self._safe, "config": self._digest})]
        )

    def _serve(self) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        for mode, then in ((self._config.wandb.mode, "Logging offline"), ("offline", "Going on without it")):
            try:
                self._write_note()
                reached = self._mend_segments()
                with self._segment(mode) as run:
                    if run.resumed:  # the server does not say whether its last step's evaluation arrived
                        reached = max(reached, (run.summary.get(AXIS, -1), False))
                    self._follow(run, self._first_missing(reached))
                self._safe = len(self._history)
                self._write_note()
                return
            except Exception as error:
                reason = printable(redact(str(error) or type(error).__name__)).rstrip(".")
                log.warning("wandb failed: %s. %s.", reason, then)

    @contextlib.contextmanager
    def _segment(self, mode: Any) -> Iterator[Any]:
        import wandb

        options = self._config.wandb
        try:
            mode = mode or wandb.setup().settings.mode  # WANDB_MODE and `wandb offline` are respected
            if mode == "online" and not wandb.login(prompt=False, verify=False):
                raise PermissionError("there is no API key; run `wandb login`")
            run = wandb.init(
                id=self.id,
                resume="allow",  # offline too: `wandb sync` then appends segments instead of overwriting
                mode=mode,
                project=options.project or "espalier",
                entity=options.entity,
                name=self._config.run.name or self._folder.parent.name,
                dir=self._folder.parent,
                config=self._described,
                settings=wandb.Settings(
                    silent=True,
                    console="off",  # the console, the command line and the git remote may hold secrets
                    x_disable_meta=True,
                    disable_git=True,
                    save_code=False,
                    symlink=False,
                    init_timeout=options.timeout_seconds,
                    finish_timeout=options.timeout_seconds,
                    finish_timeout_raises=True,
                ),
            )
            if run.offline:
                upload = printable(shlex.quote(str(self._folder)))
                log.info("wandb is offline. To upload the run: wandb sync %s", upload)
            elif not run.disabled:
                log.info("wandb: %s", redact(run.url))
            yield run
            run.finish(self._exit_code)
        finally:
            with contextlib.suppress(Exception):
                wandb.teardown(self._exit_code)

    def _follow(self, run: Any, sent: int) -> None:
        """Sends entries as they come, until the run is closed."""
        run.define_metric(AXIS)
        run.define_metric("*", step_metric=AXIS, step_sync=True)
        seen: set[str] = set()
        while True:
            self._wake.clear()
            closing = self._exit_code is not None
            for line in self._history[sent:]:
                point = wandb_point(json.loads(line))
                for name in point.keys() - seen:
                    if name.startswith(WITHOUT_PANEL):
                        run.define_metric(name, step_metric=AXIS, hidden=True)
                seen.update(point)
                run.log(point)
                sent += 1
            if closing:
                return
            self._wake.wait()

    def _mend_segments(self) -> Position:
        """Returns how far this run's offline segments reach."""
        from trainer.metrics.segments import mend

        ends = {path: mend(path) for path in self._folder.glob("offline-*/*.wandb")}
        ours = [point for path, point in ends.items() if point and path.stem == f"run-{self.id}"]
        return max(((point[AXIS], "eval/loss" in point) for point in ours), default=(-1, False))

    def _first_missing(self, reached: Position) -> int:
        """The first entry that wandb lacks. This job's own entries are always sent."""
        index = self._safe
        for line in self._history[index : self._earlier]:
            entry = json.loads(line)
            if (entry["step"], "eval_loss" in entry) > reached:
                break
            index += 1
        return index
