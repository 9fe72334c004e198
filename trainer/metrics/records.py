"""What the loop reports. Counts and sums are over all ranks unless a field says otherwise."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class RunInfo:
    """Facts fixed at start-up."""

    total_steps: int
    steps_per_epoch: int
    world_size: int
    device: str  # "cuda" or "cpu"
    device_name: str
    device_bytes: int | None  # one device's memory; None on a CPU
    engine: str
    kernels: dict[str, str]  # operation -> implementation; "reference" is the PyTorch fallback
    settings: dict[str, Any]  # what `auto` chose
    data: dict[str, Any]  # the data summary


@dataclass(frozen=True)
class RankStats:
    """One rank's share of a step or an evaluation. Times are seconds and sizes are peak bytes."""

    data: float = 0.0  # waiting for packed micro-batches
    compute: float = 0.0  # forward and backward
    wait: float = 0.0  # waiting for the slowest rank
    optimizer: float = 0.0
    host_rss: int = 0
    allocated: int | None = None  # the three allocator figures are None on a CPU
    active: int | None = None
    reserved: int | None = None


@dataclass(frozen=True)
class RowLoss:
    """One record's part of a step's loss."""

    origin: str
    source: str
    loss: float  # a sum
    count: float  # its share of the denominator: targets, or 1 for a preference pair


@dataclass(frozen=True)
class StepRecord:
    step: int  # from 1
    loss: float  # may be NaN or infinite, and then the step was skipped
    grad_norm: float  # before clipping
    learning_rate: float
    skipped: bool
    rows: list[RowLoss]
    targets: int
    tokens: int  # in the rendered samples, before sharing
    computed: int  # that went through the model
    flops: float
    seconds: float  # wall time, data wait included
    ranks: list[RankStats]
    extra: dict[str, float] = field(default_factory=dict)  # the objective's own metrics


@dataclass(frozen=True)
class EvalRecord:
    step: int
    loss: float
    rows: list[RowLoss]
    micro_batches: int  # on each rank
    seconds: float
    ranks: list[RankStats]
    extra: dict[str, float] = field(default_factory=dict)
