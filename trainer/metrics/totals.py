"""A run's counters. They are plain JSON values, and travel with each checkpoint."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from trainer.metrics.records import EvalRecord, RankStats, StepRecord


@dataclass
class Totals:
    step: int = 0
    records: int = 0
    targets: int = 0
    tokens: int = 0
    computed: int = 0
    flops: float = 0.0
    device_seconds: float = 0.0  # step time x ranks, since a resume can change the rank count
    wall_seconds: float = 0.0
    skipped: int = 0
    skipped_in_a_row: int = 0
    seconds: dict[str, float] = field(default_factory=dict)  # by phase
    grad_norm: list[dict[str, Any]] = field(default_factory=list)  # by epoch
    peak_device_bytes: int | None = None
    peak_rss_bytes: int = 0
    last_eval_step: int | None = None
    best_step: int | None = None
    best_metric: float | None = None
    evals_without_gain: int = 0

    def add_step(self, record: StepRecord, phases: dict[str, float]) -> None:
        self.step = record.step
        self.records += len(record.rows)
        self.targets += record.targets
        self.tokens += record.tokens
        self.computed += record.computed
        self.flops += record.flops
        self.device_seconds += record.seconds * len(record.ranks)
        self.skipped += record.skipped
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if record.skipped else 0
        self._add_seconds({**phases, "other": max(0.0, record.seconds - sum(phases.values()))})
        self._add_peaks(record.ranks)

    def add_norm(self, epoch: int, norm: float, limit: float | None) -> None:
        if not self.grad_norm or self.grad_norm[-1]["epoch"] != epoch:
            self.grad_norm.append({"epoch": epoch, "steps": 0, "mean": 0.0, "max": 0.0, "clipped_steps": 0})
        row = self.grad_norm[-1]
        row["steps"] += 1
        row["mean"] += (norm - row["mean"]) / row["steps"]
        row["max"] = max(row["max"], norm)
        row["clipped_steps"] += limit is not None and norm > limit

    def add_evaluation(self, record: EvalRecord, threshold: float) -> None:
        """As in Transformers: any gain is a new best, but only one above `threshold` renews patience."""
        if math.isfinite(record.loss):  # anything else is a failure, and no evidence of a plateau
            gain = (math.inf if self.best_metric is None else self.best_metric) - record.loss
            if gain > 0:
                self.best_step, self.best_metric = record.step, record.loss
            self.evals_without_gain = 0 if gain > threshold else self.evals_without_gain + 1
        self.last_eval_step = record.step
        self._add_seconds({"evaluation": record.seconds})
        self._add_peaks(record.ranks)

    def _add_seconds(self, phases: dict[str, float]) -> None:
        for phase, seconds in phases.items():
            self.seconds[phase] = self.seconds.get(phase, 0.0) + seconds

    def _add_peaks(self, ranks: Sequence[RankStats]) -> None:
        self.peak_rss_bytes = max(self.peak_rss_bytes, *(stats.host_rss for stats in ranks))
        if sizes := [stats.allocated for stats in ranks if stats.allocated is not None]:
            self.peak_device_bytes = max(self.peak_device_bytes or 0, *sizes)


@dataclass
class Saves:
    """What was written, under its names in training_metrics.json."""

    resume_seconds: list[float] = field(default_factory=list)  # training was blocked
    resume_write_seconds: list[float] = field(default_factory=list)
    snapshots: list[dict[str, Any]] = field(default_factory=list)
    backbone_save_seconds: float = 0.0  # the final export
