"""What each engine keeps on a rank all the time, and what it borrows while a part of the model runs."""

from dataclasses import dataclass

from trainer.config import Config
from trainer.engines.rules import BLOCK, STREAM_ELEMENTS
from trainer.planner.anatomy import Anatomy, Weights
from trainer.planner.cluster import Cluster

MOMENT_BYTES = {"sgd": 0.0, "adamw": 8.0, "adamw8bit": 2 + 8 / BLOCK}
ZERO_BUCKET = 2**26  # elements that DeepSpeed reduces at a time
ZERO_PREFETCH = 5 * 10**7  # elements that its stage 3 gathers ahead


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
        self.device, self.host = self._divide(MOMENT_BYTES[config.optim.name])

    def compute_bytes(self, weights: Weights) -> int:
        return weights.frozen + weights.trained * self.anatomy.itemsize

    def _divide(self, moment_bytes: float) -> tuple[State, State]:
        """What is on the device, and what on the host."""
        total = self.anatomy.total
        whole, shard = 4 * total.trained, 4 * total.trained / self.shards
        moments, compute = moment_bytes * total.trained / self.shards, self.compute_bytes(total)
        if self.fsdp:
            weights, pending = total.frozen / self.shards + shard, whole * self.reduces_once
            if self.offload == "all":
                return State(0, pending), State(weights, shard, moments)
            state = State(weights, shard + pending)
        elif self.engine == "ddp":
            state = State(compute + whole * (self.anatomy.itemsize < 4), whole)
        else:
            compute_share = compute / (self.shards if self.gathers else 1)
            pending = whole * self.reduces_once
            if self.offload == "all":
                return State(), State(compute_share + shard, 2 * shard, moments)
            if self.offload != "none" and self.engine != "zero2":  # DeepSpeed's own offload takes the masters too
                return State(compute_share, pending), State(shard, 2 * shard, moments)
            state = State(compute_share + shard, pending or shard)
        if self.offload == "none":
            return State(state.weights, state.gradients, moments), State()
        return state, State(optimizer=moments)

    def buffers(self, unit: Weights, before: Weights, after: Weights) -> tuple[float, float]:
        """Bytes borrowed while a unit's backward pass runs, and just after it, while its gradient is reduced.

        `before` and `after` are its neighbours in the forward order: one is fetched ahead, and the other's
        gradient is still on its way.
        """
        anatomy, own = self.anatomy, self.compute_bytes(unit)
        if self.engine == "ddp":
            return 0, 0
        if not self.fsdp:
            bucket = (4 + anatomy.itemsize) * min(ZERO_BUCKET, anatomy.total.trained)
            oversized = 4 * anatomy.largest_trained * (unit.trained >= anatomy.largest_trained > ZERO_BUCKET)
            ahead = max(ZERO_PREFETCH * anatomy.itemsize, self.compute_bytes(before))
            gathered = self.compute_bytes(anatomy.root) + own + min(ahead, self.compute_bytes(anatomy.total))
            running = bucket + gathered * self.gathers
            return running, running + oversized + unit.trained * anatomy.itemsize
        root = self.compute_bytes(anatomy.root)
        # A gather lands in one flat buffer first, which is then copied out by parameter.
        flat = max(own, self.compute_bytes(before)) * (self.shards > 1)
        reducing = unit.trained * (4 + max(anatomy.itemsize, 4 / self.shards))
        return root + own + flat + 4 * after.trained, root + self.compute_bytes(before) + reducing

    def update_bytes(self) -> float:
        """Borrowed during the optimizer's step."""
        visiting = 2 * 4 * min(STREAM_ELEMENTS, self.anatomy.largest_trained / self.shards)
        own_copy = 4 * self.anatomy.total.trained / self.shards * self.engine.startswith("zero")
        return 2 * visiting if self.offload == "optimizer" else own_copy * (self.offload == "none")
