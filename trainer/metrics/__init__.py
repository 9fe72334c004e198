"""One record per step -> console, files, wandb, report. Importing this does not import torch."""

from trainer.metrics.meters import MemoryMeter, profiled
from trainer.metrics.records import EvalRecord, RankStats, RowLoss, RunInfo, StepRecord
from trainer.metrics.tracker import Tracker

__all__ = ["EvalRecord", "MemoryMeter", "RankStats", "RowLoss", "RunInfo", "StepRecord", "Tracker", "profiled"]
