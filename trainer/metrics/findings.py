"""Signs that a run is going wrong, each with what to do.

They are read from log entries, so the same rules serve a live run and another trainer's state file.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import Any, TypedDict

from trainer.metrics.entries import GIB, Entry
from trainer.metrics.records import RankStats, RowLoss, RunInfo

LOSS_WINDOW = 50
RANK_WINDOW = 20
MOST_OF_A_KIND = 5  # of the findings that are about a single step
MEMORY = {  # the growth that counts as creeping: a fraction, and GiB
    "memory/max_allocated (GiB)": ("Device", 0.03, 0.25),
    "memory/host_rss (GiB)": ("Host", 0.25, 2.0),  # mapped files count here, and grow as they are read
}


class Finding(TypedDict):
    kind: str
    step: int
    text: str
    advice: str
    rows: list[str]


def _finding(kind: str, step: int, text: str, advice: str, rows: Sequence[str] = ()) -> Finding:
    return {"kind": kind, "step": step, "text": text, "advice": advice, "rows": list(rows)}


def clipping(epochs: Sequence[dict[str, Any]], step: int) -> Iterator[Finding]:
    """From the `grad_norm` table of training_metrics.json."""
    steps, clipped = (sum(epoch[key] for epoch in epochs) for key in ("steps", "clipped_steps"))
    if steps >= 20 and clipped >= 0.9 * steps:
        mean = sum(epoch["mean"] * epoch["steps"] for epoch in epochs) / steps
        share = "Every step" if clipped == steps else "Nearly every step"
        yield _finding(
            "clipping",
            step,
            f"{share} was clipped ({clipped} of {steps}); the mean gradient norm is {mean:.3g}.",
            "Clipping is rescaling ordinary steps, not just outliers. If the loss is erratic, lower "
            "optim.lr; if it falls well, raise optim.max_grad_norm above the usual norm.",
        )


def slow_kernels(info: RunInfo, step: int) -> Iterator[Finding]:
    slow = [operation for operation, kernel in info.kernels.items() if kernel == "reference"]
    if slow and info.device == "cuda":
        yield _finding(
            "slow_kernel",
            step,
            f"The slow PyTorch fallback is in use for: {', '.join(slow)}.",
            "Use precision=bf16, and leave kernels.attention and kernels.delta at auto.",
        )


@dataclass
class Watch:
    """Follows the losses, and keeps every finding. It is saved with each checkpoint."""

    findings: list[Finding] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)  # the latest few
    since_eval: list[float] = field(default_factory=lambda: [0.0, 0])  # training loss: sum and count
    best: dict[str, Any] | None = None  # the best evaluation: step, loss and training loss
    last_eval_loss: float | None = None

    def keep(self, finding: Finding) -> bool:
        """Whether it is news. A lasting condition is reported once."""
        most = MOST_OF_A_KIND if finding["kind"] in ("spike", "skipped") else 1
        news = sum(kept["kind"] == finding["kind"] for kept in self.findings) < most
        if news:
            self.findings.append(finding)
        return news

    def step(self, entry: Entry, rows: Sequence[RowLoss] = ()) -> Iterator[Finding]:
        step, loss = entry["step"], entry["loss"]
        if loss is None or entry.get("grad_norm", 0) is None:
            yield _finding(
                "skipped",
                step,
                f"Step {step} had a non-finite loss or gradient.",
                "Look at its rows. If they are sound, lower optim.lr or try precision=fp32.",
                [row.origin for row in [r for r in rows if not math.isfinite(r.loss)] or rows][:10],
            )
            return
        if len(self.losses) >= 10:
            yield from _spike(step, loss, self.losses, rows)
        self.losses = [*self.losses[1 - LOSS_WINDOW :], loss]
        self.since_eval = [self.since_eval[0] + loss, self.since_eval[1] + 1]

    def evaluation(self, entry: Entry) -> Iterator[Finding]:
        loss, previous, (total, count) = entry["eval_loss"], self.last_eval_loss, self.since_eval
        if loss is None:
            return
        training = total / count if count else None
        self.last_eval_loss, self.since_eval = loss, [0.0, 0]
        if self.best is None or loss < self.best["loss"]:
            self.best = {"step": entry["step"], "loss": loss, "training": training}
            # A rise that the run recovered from, as at the start of an epoch, was not overfitting.
            self.findings = [finding for finding in self.findings if finding["kind"] != "overfitting"]
        elif self.best["training"] is None:  # nothing was trained before an evaluation at step 0
            self.best["training"] = training
        elif previous is not None and training is not None:
            rising = loss > previous > self.best["loss"] and loss > 1.03 * self.best["loss"]
            if rising and training < self.best["training"]:
                yield _overfitting(entry["step"], loss, training, self.best)


def _spike(step: int, loss: float, recent: Sequence[float], rows: Sequence[RowLoss]) -> Iterator[Finding]:
    usual = median(recent)
    if loss - usual < max(0.5 * usual, 0.2):
        return
    # 9 median deviations are 6 standard ones. A loss that stays up is one spike, not many.
    limit = usual + 9 * median(abs(value - usual) for value in recent)
    if loss > limit and recent[-1] - usual < 0.5 * (loss - usual):
        worst = sorted(rows, key=lambda row: usual * row.count - row.loss)[:5]
        yield _finding(
            "spike",
            step,
            f"The loss spiked to {loss:.3g} at step {step}, from about {usual:.3g}.",
            "Look for garbled or mislabelled rows in that step. If they are sound, lower optim.lr or raise "
            "optim.warmup_steps.",
            [
                f"{row.origin} (loss {row.loss / row.count:.3g})"
                for row in worst
                if row.loss > 1.5 * usual * row.count > 0
            ],
        )


def _overfitting(step: int, loss: float, training: float, best: dict[str, Any]) -> Finding:
    return _finding(
        "overfitting",
        step,
        f"Evaluation loss rose from {best['loss']:.4g} at step {best['step']} to {loss:.4g} at step {step}, "
        f"while training loss fell from {best['training']:.4g} to {training:.4g}.",
        "The model is overfitting. Export the best checkpoint, and next time lower train.epochs or set eval.patience.",
    )


class Machines:
    """Follows memory and the ranks' speeds. It starts afresh in each job, which may have other hardware."""

    def __init__(self, device_bytes: int | None = None) -> None:
        self._device_bytes = device_bytes
        self._floors = {key: _Floors() for key in MEMORY}
        self._busy: list[list[float]] = []

    def memory(self, entry: Entry) -> Iterator[Finding]:
        step, used = entry["step"], entry.get("memory/max_active (GiB)")
        if used and self._device_bytes and used * GIB > 0.95 * self._device_bytes:
            yield _finding(
                "memory_full",
                step,
                f"Memory is close to full: {used:.1f} of {self._device_bytes / GIB:.1f} GiB at step {step}.",
                "Lower packing.tokens or raise parallel.recompute. Neither changes the result, so the run "
                "can resume with them.",
            )
        for key, (place, fraction, least) in MEMORY.items():
            if "loss" in entry and entry.get(key) and (rise := self._floors[key].add(entry[key])):
                before, now = rise
                if now - before > max(fraction * before, least):
                    yield _finding(
                        f"{place.lower()}_creep",
                        step,
                        f"{place} memory is creeping up: from {before:.1f} to {now:.1f} GiB by step {step}.",
                        "Something is kept from step to step. Resuming frees it, so keep "
                        "checkpoint.every_minutes short, and compare the ranks in the report.",
                    )

    def speeds(self, step: int, ranks: Sequence[RankStats]) -> Iterator[Finding]:
        if len(ranks) > 1:
            self._busy.append([stats.data + stats.compute for stats in ranks])
        if len(self._busy) < RANK_WINDOW:
            return
        steps, self._busy = self._busy, []
        sums = [sum(seconds) for seconds in zip(*steps, strict=True)]
        slowest = sums.index(max(sums))
        others = median(sums[:slowest] + sums[slowest + 1 :])
        # Uneven steps make a different rank the last each time; a slow machine is last every time.
        if sum(busy[slowest] == max(busy) for busy in steps) >= 0.9 * RANK_WINDOW and (
            sums[slowest] > 1.25 * others > 0
        ):
            yield _finding(
                "slow_rank",
                step,
                f"Rank {slowest} took {sums[slowest] / others:.2f} times as long as the others over steps "
                f"{step - RANK_WINDOW + 1}-{step}, and they waited for it.",
                "Check its GPU for throttling or another process, and leave that node out. With only a few "
                "records a rank, raise train.batch_size so that steps can be balanced.",
            )


class _Floors:
    """The least size in each block of steps. Blocks double as a run goes on, so slow leaks show too."""

    def __init__(self) -> None:
        self._length = 10
        self._block: list[float] = []
        self._floors: list[float] = []

    def add(self, size: float) -> tuple[float, float] | None:
        """The first and the last of six floors, when a block ends and each is above the one before."""
        self._block.append(size)
        if len(self._block) < self._length:
            return None
        self._floors.append(min(self._block))
        self._block = []
        latest = self._floors[1:][-6:]  # the first block is warm-up
        if len(self._floors) == 16:
            self._floors = list(map(min, self._floors[::2], self._floors[1::2], strict=True))
            self._length *= 2
        rising = len(latest) == 6 and all(before < after for before, after in pairwise(latest))
        return (latest[0], latest[-1]) if rising else None
