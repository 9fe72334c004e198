"""What each engine keeps on a rank all the time, and what it borrows while a part of the model runs."""

from dataclasses import dataclass

from trainer.config import Config
from trainer.engines.rules import BLOCK, STREAM_ELEMENTS
from trainer.planner.anatomy import Anatomy, Weights
from trainer.planner.cluster import Cluster

MOMENT_BYTES = {"sgd": 0.0, "adamw": 8.0, "adamw8bit": 2 + 8 / BLOCK}
ZERO_BUCKET = 2**26  # elements that DeepSpeed reduces at a time
ZERO_PREFETCH = 5 * 10**7  # elements that its stage 3 gathers at a time
ZERO_LIVE = 10**9  # and ahead of their use, at most


@dataclass(frozen=True)
class State:
    """Bytes. A trained weight's fp32 master counts among the weights."""

    weights: float = 0
    gradients: float = 0
    optimizer: float = 0


class Placement:
    def __init__(self, engine: str, config: Config, anatomy: Anatomy, cluster: Cluster) -> None:
        self.engine, self.anatomy = engine, anatomy
        self.shards = cluster.shards(engine, config)
        self.fsdp = engine in ("fsdp", "hsdp")
        self.gathers = self.fsdp or engine == "zero3"
        self.reduces_once = engine in ("ddp", "zero1") or (self.fsdp and config.adapter.name != "none")
        self.offload = config.parallel.offload if cluster.device == "cuda" else "none"
        moments = MOMENT_BYTES[config.optim.name] * anatomy.total.trained / self.shards
        self.offloaded_moments = moments * (self.offload != "none")
        self.device = State(*self._weights_and_gradients(), moments - self.offloaded_moments)

    def compute_bytes(self, weights: Weights) -> int:
        return weights.frozen + weights.trained * self.anatomy.itemsize

    def _weights_and_gradients(self) -> tuple[float, float]:
        """Their bytes on the device."""
        total, rounded = self.anatomy.total, self.anatomy.itemsize < 4
        whole, shard, compute = 4 * total.trained, 4 * total.trained / self.shards, self.compute_bytes(total)
        if self.fsdp:
            pending = whole * self.reduces_once
            return (0, pending) if self.offload == "all" else (total.frozen / self.shards + shard, shard + pending)
        if self.engine == "ddp":
            # Beside frozen weights, the trained ones have an fp32 master copy at any precision.
            return compute + whole * (rounded or total.frozen > 0), whole
        if self.offload == "all":
            return 0, 0
        compute_share = compute / (self.shards if self.gathers else 1)
        # Stage 1 keeps every gradient whole, in the compute type as well as in fp32.
        pending = (whole + 2 * total.trained * rounded) * self.reduces_once
        if self.offload != "none" and self.engine != "zero2":  # DeepSpeed's own offload takes the masters too
            return compute_share, pending
        return compute_share + shard, pending or shard

    def buffers(self, unit: Weights, before: Weights, after: Weights) -> tuple[float, float]:
        """Bytes borrowed while a unit's backward pass runs, and just after it, while its gradient is reduced.

        `before` and `after` are its neighbours in the forward order: one is fetched ahead, and the other's
        gradient is still on its way.
        """
        anatomy, own = self.anatomy, self.compute_bytes(unit)
        if self.engine == "ddp":
            return 0, 0
        if not self.fsdp:
            return self._zero_buffers(unit)
        root = self.compute_bytes(anatomy.root)
        # A gather lands in one flat buffer first, which is then copied out by parameter.
        # The forward pass holds on to its own; in the backward pass it is the next unit's.
        peaks_forward = unit is anatomy.head and not anatomy.trains_head
        flat = max(own * peaks_forward, self.compute_bytes(before)) * (self.shards > 1)
        reducing = unit.trained * (4 + max(anatomy.itemsize, 4 / self.shards))
        return root + own + flat + 4 * after.trained, root + self.compute_bytes(before) + reducing

    def _zero_buffers(self, unit: Weights) -> tuple[float, float]:
        anatomy, itemsize = self.anatomy, self.anatomy.itemsize
        if self.engine == "zero1":
            return (4 * ZERO_BUCKET * (itemsize == 4),) * 2
        running = ZERO_BUCKET * (4 if self.gathers else itemsize)
        if self.gathers:
            whole = self.compute_bytes(anatomy.total)
            gathered = max(ZERO_LIVE * itemsize, self.compute_bytes(unit)) + self.compute_bytes(anatomy.root)
            running += min(gathered, whole) + min(ZERO_PREFETCH * itemsize, whole)
        # A full bucket is copied to be reduced, and so is a gradient that no bucket can hold.
        reduced = max(min(ZERO_BUCKET, anatomy.total.trained), min(unit.trained, anatomy.largest_trained))
        return running, running + reduced * (8 - itemsize)

    def update_bytes(self) -> float:
        """Borrowed during the optimizer's step."""
        if self.offload != "none":  # two windows of both moments visit the device
            return min(16 * STREAM_ELEMENTS, 8 * self.anatomy.total.trained / self.shards) * (
                self.offload == "optimizer"
            )
        return 4 * self.anatomy.total.trained / self.shards * (self.engine == "zero3")  # a copy of the gradient
