"""Records -> the entries of `log_history`. Every metric's name and definition is here."""

import math
import sys
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

from trainer.metrics.records import EvalRecord, RankStats, RowLoss, RunInfo, StepRecord
from trainer.metrics.totals import Totals
from trainer.utils.credentials import redact
from trainer.utils.gpus import GIB, gpu_by_name

Entry = dict[str, Any]

PHASES = ("data", "compute", "wait", "optimizer")
SIZES = {
    "allocated": "max_allocated (GiB)",
    "active": "max_active (GiB)",
    "reserved": "device_reserved (GiB)",
    "host_rss": "host_rss (GiB)",
}
SPEED = "tokens/train_per_sec_per_gpu"


def step_entry(record: StepRecord, info: RunInfo, totals: Totals, perplexity: bool) -> Entry:
    """`totals` already counts this step."""
    device_seconds = record.seconds * info.world_size
    entry = {
        "step": record.step,
        "epoch": record.step / info.steps_per_epoch,
        **_losses(record, info, perplexity),
        "grad_norm": record.grad_norm,
        "learning_rate": record.learning_rate,
        "tokens/trainable": totals.targets,
        "tokens/total": totals.tokens,
        "tokens/computed": totals.computed,
        SPEED: round(_ratio(record.targets, device_seconds), 2),
        "throughput/tokens_per_sec_per_gpu": round(_ratio(record.tokens, device_seconds), 2),
        "throughput/tflops_per_gpu": round(_ratio(record.flops, device_seconds) / 1e12, 6),
        "time/step": round(record.seconds, 4),
        **{f"time/{phase}": round(seconds, 4) for phase, seconds in phase_seconds(record.ranks).items()},
        **_fullest(record.ranks),
    }
    if peak := peak_flops(info.device_name):
        entry["throughput/utilisation"] = round(_ratio(record.flops, device_seconds) / peak, 4)
    if totals.skipped:
        entry["skipped_steps"] = totals.skipped
    return _finite(entry)


def eval_entry(record: EvalRecord, info: RunInfo, perplexity: bool) -> Entry:
    scores = {
        **_losses(record, info, perplexity),
        "runtime": round(record.seconds, 4),
        "samples_per_second": round(_ratio(len(record.rows), record.seconds), 3),
        "steps_per_second": round(_ratio(record.micro_batches, record.seconds), 3),
    }
    return _finite(
        {
            "step": record.step,
            "epoch": record.step / info.steps_per_epoch,
            **{f"eval_{name}": value for name, value in scores.items()},
            **_fullest(record.ranks),
        }
    )


def rank_entry(ranks: Sequence[RankStats]) -> Entry:
    """Each rank's sizes, and the time that it spent working rather than waiting for the others."""
    entry = {}
    for rank, stats in enumerate(ranks):
        for field, name in SIZES.items():
            if (size := getattr(stats, field)) is not None:
                entry[f"memory/rank{rank}/{name}"] = round(size / GIB, 3)
        if busy := stats.data + stats.compute + stats.optimizer:
            entry[f"time/rank{rank}/busy"] = round(busy, 4)
    return entry


def phase_seconds(ranks: Sequence[RankStats]) -> dict[str, float]:
    """Means over ranks, which add up to the step's time where maxima would exceed it."""
    return {phase: sum(getattr(stats, phase) for stats in ranks) / len(ranks) for phase in PHASES}


@cache
def peak_flops(device_name: str) -> float | None:
    gpu = gpu_by_name(device_name)
    return gpu.flops if gpu else None


def _losses(record: StepRecord | EvalRecord, info: RunInfo, perplexity: bool) -> Entry:
    entry = {"loss": record.loss, **record.extra}
    if perplexity:
        entry["ppl"] = math.exp(record.loss) if record.loss < math.log(sys.float_info.max) else math.inf
    by_source = _source_losses(record.rows)
    if len(by_source) > 1 or len(info.data.get("sources", ())) > 1:
        entry |= {f"loss/{_shown(source)}": loss for source, loss in by_source.items()}
    return entry


@cache
def _shown(source: str) -> str:
    return redact(source)


def _source_losses(rows: Sequence[RowLoss]) -> dict[str, float]:
    losses: dict[str, float] = defaultdict(float)
    counts: dict[str, float] = defaultdict(float)
    for row in rows:
        losses[row.source] += row.loss
        counts[row.source] += row.count
    return {source: losses[source] / count for source, count in counts.items() if count}


def _fullest(ranks: Sequence[RankStats]) -> Entry:
    return {
        f"memory/{name}": round(max(getattr(stats, field) for stats in ranks) / GIB, 3)
        for field, name in SIZES.items()
        if getattr(ranks[0], field) is not None
    }


def _ratio(amount: float, seconds: float) -> float:
    return amount / seconds if seconds > 0 else 0.0


def _finite(entry: Entry) -> Entry:
    """JSON has no NaN or infinity."""
    return {name: value if math.isfinite(value) else None for name, value in entry.items()}
