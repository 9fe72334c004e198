"""The one object that the loop reports to."""

import copy
import json
import logging
import math
import os
import time
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from trainer.config import Config
from trainer.metrics import entries, files
from trainer.metrics.console import Console
from trainer.metrics.dashboard import Dashboard
from trainer.metrics.findings import Finding, Machines, Watch, clipping, slow_kernels
from trainer.metrics.records import EvalRecord, RunInfo, StepRecord
from trainer.metrics.totals import Saves, Totals
from trainer.metrics.writer import Writer

log = logging.getLogger(__name__)

RANK_ROWS = 50_000  # steps x ranks whose own figures the log keeps; a longer run keeps every n-th step's


class Tracker:
    """Every rank builds one and gives it the same records. Only rank 0 prints and writes.

    `state` is rank 0's `state_dict()` from the checkpoint that is being resumed.
    """

    def __init__(self, config: Config, info: RunInfo, state: dict[str, Any] | None = None) -> None:
        self._config, self._info = config, info
        self._leads = os.environ.get("RANK", "0") == "0"
        self._perplexity = config.objective.build().perplexity
        self._rank_stride = math.ceil(info.total_steps * info.world_size / RANK_ROWS) or 1
        saved = state or {}
        # Entries are encoded once, so a copy of the log is a copy of pointers, and writing it is a join.
        self._history: list[str] = list(saved.get("history", []))
        self._step_seconds: list[float] = list(saved.get("step_seconds", []))
        self.totals = Totals(**copy.deepcopy(saved.get("totals", {})))
        self._watch = Watch(**copy.deepcopy(saved.get("watch", {})))
        self._saves = Saves(**copy.deepcopy(saved.get("saves", {})))
        self._machines = Machines(info.device_bytes)
        if state:
            self._saves = files.latest_saves(config.run_dir, self._saves)
        self._started = time.monotonic() - self.totals.wall_seconds
        self._writer = Writer(config.run_dir)
        self._console: Console | None = None
        self._dashboard: Dashboard | None = None
        self._wandb_id = saved.get("wandb_id")

    def __enter__(self) -> Self:
        if self._leads:
            self._console = Console(self.totals.step, self._info.total_steps)
            if self._config.wandb.enabled:
                self._dashboard = Dashboard(self._config, self._info, self._history, self._wandb_id)
        self._report(slow_kernels(self._info, self.totals.step))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._console:
            self._console.close()
        if self._leads:
            self._writer.close(self._documents())
        if self._dashboard:
            self._dashboard.close(failed=kind is not None)

    @property
    def should_stop(self) -> bool:
        patience = self._config.eval.patience
        return patience is not None and self.totals.evals_without_gain >= patience

    @property
    def last_save_seconds(self) -> float | None:
        saves = self._saves
        return saves.resume_seconds[-1] + saves.resume_write_seconds[-1] if saves.resume_seconds else None

    def step(self, record: StepRecord) -> None:
        totals = self.totals
        totals.add_step(record, entries.phase_seconds(record.ranks))
        if not record.skipped and math.isfinite(record.grad_norm):
            epoch = (record.step - 1) // self._info.steps_per_epoch
            totals.add_norm(epoch, record.grad_norm, self._config.optim.max_grad_norm)
        self._step_seconds.append(round(record.seconds, 4))
        entry = entries.step_entry(record, self._info, totals, self._perplexity)
        self._log(entry, record)
        if self._console:
            self._console.step(record)
        self._report(self._watch.step(entry, record.rows))
        self._report(self._machines.speeds(record.step, record.ranks))
        self._report(clipping(totals.grad_norm, record.step))

    def evaluation(self, record: EvalRecord) -> None:
        self.totals.add_evaluation(record, self._config.eval.threshold)
        entry = entries.eval_entry(record, self._info, self._perplexity)
        self._log(entry, record)
        if self._console:
            self._console.evaluation(entry)
        self._report(self._watch.evaluation(entry))

    def saved(self, blocked_seconds: float, write_seconds: float) -> None:
        """A checkpoint is complete."""
        self._saves.resume_seconds.append(blocked_seconds)
        self._saves.resume_write_seconds.append(write_seconds)
        if self._leads:
            self._writer.refresh(self._documents())

    def snapshot(self, step: int, path: Path) -> None:
        others = [snapshot for snapshot in self._saves.snapshots if snapshot["step"] != step]
        self._saves.snapshots = [*others, {"step": step, "path": str(path)}]

    def exported(self, seconds: float) -> None:
        self._saves.backbone_save_seconds = seconds

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON values, which later calls do not change."""
        self.totals.wall_seconds = time.monotonic() - self._started
        return {
            "history": list(self._history),
            "step_seconds": list(self._step_seconds),
            "totals": asdict(self.totals),
            "watch": asdict(self._watch),
            "saves": asdict(self._saves),
            "wandb_id": self._dashboard.id if self._dashboard else self._wandb_id,
        }

    def _log(self, entry: entries.Entry, record: StepRecord | EvalRecord) -> None:
        keeps_ranks = record.step <= 1 or record.step % self._rank_stride == 0
        self._history.append(json.dumps(entry | entries.rank_entry(record.ranks) if keeps_ranks else entry))
        if self._dashboard:
            self._dashboard.wake()
        self._report(self._machines.memory(entry))

    def _report(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            if self._watch.keep(finding) and self._console:
                self._console.finding(finding)

    def _documents(self) -> files.Documents:
        config, info, totals = self._config, self._info, self.totals
        totals.wall_seconds = time.monotonic() - self._started
        # Clipping is judged on the whole run, so an early spell of it can end.
        findings = [finding for finding in self._watch.findings if finding["kind"] != "clipping"]
        findings += clipping(totals.grad_norm, totals.step)
        best = config.run_dir / f"checkpoint-{totals.best_step}"
        return files.Documents(
            files.trainer_state(config, info, totals, best if best.is_dir() else None, self.should_stop),
            list(self._history),
            files.training_metrics(config, info, totals, self._saves, self._step_seconds, findings),
        )
