"""One record per step -> console, files, wandb, report. Importing this does not import torch."""

from trainer.metrics.records import EvalRecord, RankStats, RowLoss, RunInfo, StepRecord
from trainer.metrics.tracker import Tracker

__all__ = ["EvalRecord", "RankStats", "RowLoss", "RunInfo", "StepRecord", "Tracker"]
