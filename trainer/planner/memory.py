"""A rank's memory through one micro-batch of a step that accumulates."""

from dataclasses import dataclass, replace
from functools import cache, partial
from math import ceil

from trainer.config import Config
from trainer.kernels.head import BLOCK_LOGITS
from trainer.kernels.layout import FORK_ROWS
from trainer.planner.anatomy import Anatomy, Weights
from trainer.planner.cluster import Cluster
from trainer.planner.placement import Placement
from trainer.planner.trace import Moment, Trace
from trainer.planner.workload import Workload
from trainer.planner.workspace import Load, attention_bytes, delta_bytes, nf4_bytes


@dataclass(frozen=True)
class Settings:
    engine: str
    tokens: int  # a micro-batch's budget
    recompute: int  # blocks, in the largest micro-batch: a full one, or the longest sample
    offload_activations: bool
    keep_attention: bool = False  # recomputed blocks keep attention's output
    recompute_in_budget: int | None = None  # blocks, in a full micro-batch; None holds all of them to `recompute`

    def recomputed(self, tokens: float, longest: int, blocks: int) -> int:
        """How many blocks a micro-batch of this size recomputes.

        Activations grow with tokens times kept blocks, so the blocks that fit are linear in 1 / tokens. Between the
        two sizes that are known to fit, that is interpolated. Below them, the kept activations stay as large.
        """
        if self.recompute_in_budget is None or tokens >= max(self.tokens, longest):
            return self.recompute
        in_budget, at_most = blocks - self.recompute_in_budget, blocks - self.recompute
        if tokens <= self.tokens:
            return max(blocks - int(in_budget * self.tokens / tokens), 0)
        nearness = (1 / tokens - 1 / longest) / (1 / self.tokens - 1 / longest)
        return self.recompute - int(nearness * (in_budget - at_most))


@dataclass(frozen=True)
class Memory:
    """Bytes at one moment."""

    weights: float
    gradients: float
    optimizer: float
    activations: float = 0
    buffers: float = 0
    workspace: float = 0

    @property
    def total(self) -> float:
        return sum(vars(self).values())


class MemoryModel:
    """Without `workspace`, it predicts what a tracker of tensors sees."""

    def __init__(self, config: Config, anatomy: Anatomy, cluster: Cluster, workspace: bool = True) -> None:
        self.config, self.anatomy, self.cluster, self.workspace = config, anatomy, cluster, workspace
        self.packs = config.packing.name != "none" and anatomy.packs
        self.pairs: bool = config.objective.build().pairs
        self.shares = self.packs and config.packing.name == "tree"
        # On a CPU, `auto` depends on the run's length, and the larger figure is taken.
        automatic = config.compile == "auto" and cluster.device == "cuda"
        self.compiled = anatomy.packs and (automatic or config.compile == "on")
        self.activations = anatomy.compiled if self.compiled else anatomy.eager
        self.placement = cache(lambda engine: Placement(engine, config, anatomy, cluster))

    def seen(self, workload: Workload) -> Workload:
        """The data as this packing sees it."""
        return workload if self.shares else replace(workload, shared=0.0, rows_per_token=1.0)

    def load(self, tokens: int, workload: Workload) -> Load:
        """The largest micro-batch under a budget. A longer sample runs alone."""
        if not self.packs:
            return Load(workload.longest, workload.longest, workload.longest, 1, workload.longest)
        largest = max(tokens, workload.longest)
        rows = max(largest, round(tokens * self.seen(workload).rows_per_token))
        paths = ceil(rows / workload.sample_tokens)
        # A tree replays fewer than FORK_ROWS rows. One with two paths at most doubles its rows.
        replayed = max(2 * largest, largest + paths * FORK_ROWS[self.cluster.device] // 3)
        return Load(largest, rows, min(rows, replayed), paths, workload.longest)

    def peak(self, settings: Settings, workload: Workload) -> Memory:
        return max(self.phases(settings, workload), key=lambda memory: memory.total)

    def phases(self, settings: Settings, workload: Workload) -> list[Memory]:
        """Every moment that may be the peak. The same moments, in the same order, for all settings."""
        anatomy, place, load = self.anatomy, self.placement(settings.engine), self.load(settings.tokens, workload)
        memory = partial(Memory, place.device.weights, place.device.gradients, place.device.optimizer)
        hidden = load.tokens * anatomy.width * anatomy.itemsize
        offloaded = settings.offload_activations and self.cluster.device == "cuda"
        units = [Weights(), anatomy.embedding, *anatomy.blocks, anatomy.head, Weights()]
        table = anatomy.vocabulary * anatomy.width * anatomy.itemsize
        # The root's gradients, a tied embedding's among them, wait for the end of the backward pass.
        waiting = table * (anatomy.trains_head and not anatomy.head.trained)
        working = cache(lambda trace: self._working(trace, load, place))
        phases: list[Memory] = []

        def add(number: int, stored: float, *moments: tuple[float, float, float]) -> None:
            running, reducing = place.buffers(units[number], units[number - 1], units[number + 1])
            held = waiting * (units[number] is not anatomy.head)
            phases.extend(memory(stored + a, running + held + b, c) for a, b, c in moments)
            phases.append(memory(stored + hidden, reducing + held))

        add(1, 0, (hidden, (table + waiting) * anatomy.trains_embedding, 0))
        stored = float(hidden)  # the embeddings, which the graph holds as its leaf
        for number, trace in enumerate(self.activations.blocks):
            recomputed = number < settings.recompute
            add(number + 2, stored + hidden * (recomputed and not self.compiled), working(trace))
            if recomputed:
                stored += hidden * (not offloaded) + trace.attention.at(load.tokens) * settings.keep_attention
            else:
                stored += trace.kept.at(load.tokens)
        add(len(units) - 2, stored, working(self.activations.last), *self._head(load, hidden, table))

        # A root is reduced last, and a CPU takes a gradient's norm in fp64.
        root = anatomy.root.trained * (4 + max(anatomy.itemsize, 4 / place.shards)) * place.fsdp
        norm = 8 * anatomy.largest_trained / place.shards * (self.workspace and self.cluster.device == "cpu")
        return [*phases, memory(buffers=root), memory(buffers=place.update_bytes(), workspace=norm)]

    def _working(self, trace: Trace, load: Load, place: Placement) -> tuple[float, float, float]:
        """Activations, finished gradients and workspace at the fullest moment of a module's own passes."""
        return max(
            (
                (moment.live.at(load.tokens), moment.gradients * place.gathers, self._workspace(moment, load))
                for moment in trace.moments
            ),
            key=sum,
        )

    def _workspace(self, moment: Moment, load: Load) -> float:
        anatomy = self.anatomy
        if not self.workspace or not anatomy.mixers:
            return 0
        attention, delta = anatomy.mixers
        if moment.operator == "attention_backward":
            return attention_bytes(attention, anatomy.window, load, self.cluster.device, anatomy.itemsize)
        if delta and moment.operator == "gated_delta_backward":
            return delta_bytes(delta, load, self.cluster.device, anatomy.itemsize)
        return nf4_bytes(moment.operand, anatomy.itemsize) if moment.operator == "nf4_product" else 0

    def _head(self, load: Load, hidden: int, table: int) -> list[tuple[float, float, float]]:
        """Every token is taken to be a target."""
        anatomy, activations = self.anatomy, self.activations
        if not anatomy.packs:
            live = activations.last.moments[0].live.at(load.tokens)
            return [(live, table * anatomy.trains_head, 0)]
        height, words = BLOCK_LOGITS[self.cluster.device]
        rows, words = min(load.tokens, height), min(anatomy.vocabulary, words)
        block, around = rows * words * activations.bytes_per_logit, activations.last.kept.at(load.tokens) + 3 * hidden
        phases: list[tuple[float, float, float]] = [(around + block + 4 * rows * anatomy.width, 0, 0)]
        if anatomy.trains_head:
            summed = words * anatomy.width * (anatomy.itemsize + 4 * (load.tokens > rows))
            phases.append((around + hidden + block, table + summed, 0))
        return phases
