"""Tries the largest micro-batch before step 1, and moves the automatic settings to what was measured.

No rank ever runs out of memory on purpose: the others would be left waiting in a collective. The trial climbs
a ladder of settings, from lean to fast. It only takes a step whose predicted growth leaves room for error,
and every rank decides by the fullest rank's peak.
"""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from importlib.metadata import version
from math import ceil
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from pydantic import TypeAdapter, ValidationError

from trainer.config import Config
from trainer.distributed.job import World
from trainer.engines import Engine
from trainer.errors import UserError
from trainer.kernels.layout import Kernels
from trainer.learner.batch import Batch
from trainer.learner.losses import Loss, cross_entropy
from trainer.learner.random_stream import RandomStream
from trainer.learner.worst_case import largest_batch
from trainer.model.build import adapt, compute_dtype
from trainer.model.skeleton import build_skeleton
from trainer.planner.anatomy import Anatomy
from trainer.planner.cluster import Cluster
from trainer.planner.memory import MemoryModel, Settings
from trainer.planner.settings import budget_tiers
from trainer.planner.workload import Workload
from trainer.utils.files import digest, recall, remember
from trainer.utils.gpus import GIB

log = logging.getLogger(__name__)

Meter = Callable[[Callable[[], object]], int]  # runs an action, and returns the device's peak bytes in it

FIRST_TOKENS = 1024  # at most, on the lowest rung
RUNG = 1.02  # from one rung's tokens to the next one's
CAUTION = 1.5  # a step may grow this many times more than predicted before the device is full
LIBRARIES = ("torch", "transformers", "fla-core", "deepspeed", "bitsandbytes")
KEYS = {"precision": True, "adapter": True, "packing": True, "parallel": True, "optim": {"name"}, "objective": {"name"}}
OUTCOME = TypeAdapter(tuple[Settings, int, int])  # the peak, and the memory that was there
DRIFT = 0.02  # of that memory; the driver's and NCCL's shares are not the same in every job


class Tried(Protocol):
    """What a trial needs of a learner."""

    config: Config
    world: World
    engine: Engine
    random: RandomStream
    settings: Settings
    kernels: Kernels
    compiled: bool

    def apply(self, settings: Settings) -> None: ...

    def run(self, batch: Batch, loss: Loss, scale: float | None) -> object: ...


class TrialRecord:
    """An outcome in the cache, for a requeued job or a sweep. It is named after all that a peak depends on."""

    def __init__(self, learner: Tried, cluster: Cluster, workload: Workload) -> None:
        config, self._world, self._memory = learner.config, learner.world, cluster.gpu.memory_bytes
        cards = cluster.gpu.key, cluster.ranks, cluster.per_node, torch.cuda.get_device_properties().total_memory
        name = digest(
            learner.engine.scorer.lm.config.to_json_string(),
            config.model_dump(include=KEYS),  # type: ignore[arg-type]
            repr(
                (learner.settings.engine, learner.kernels, learner.compiled, cards, replace(workload, run_tokens=None))
            ),
            {key: value for key, value in sorted(os.environ.items()) if key.endswith(("ALLOC_CONF", "LD_PRELOAD"))},
            list(map(version, LIBRARIES)),
            [path.read_text("utf-8") for path in sorted(Path(__file__).parent.parent.rglob("*.py"))],
        )
        self._path = config.cache_dir / "trials" / f"{name}.json"

    def read(self) -> tuple[Settings, int] | None:
        """Collective. The settings and their peak, if rank 0 finds them."""
        found = None
        with suppress(ValidationError):
            settings, peak, memory = OUTCOME.validate_python(recall(self._path))
            found = (settings, peak) if abs(self._memory / memory - 1) <= DRIFT else None
        return self._world.gather(found)[0]

    def write(self, settings: Settings, peak: int) -> None:
        if self._world.rank == 0:
            remember(self._path, [asdict(settings), peak, self._memory])


def fit(learner: Tried, workload: Workload, meter: Meter | None = None, cluster: Cluster | None = None) -> None:
    """Collective. Weights, gradients and random state stay as they were. On a CPU, only runs with a `meter`."""
    config, world = learner.config, learner.world
    if not (meter or world.device.type == "cuda") or not workload.trains:
        return
    planned = learner.settings
    with torch.random.fork_rng([]), learner.random.rewinding():
        # The learner's own scorer is sharded by now.
        twin = adapt(build_skeleton(learner.engine.scorer.lm.config, compute_dtype(config)), config)
        model = MemoryModel(config, Anatomy(twin, compute_dtype(config)), cluster or Cluster.at_hand(world))
        record = None if meter else TrialRecord(learner, model.cluster, workload)
        known = record.read() if record else None
        try:
            settings, peak = known or _Trial(learner, model, workload, meter or _allocator_peak).search()
        finally:
            learner.apply(planned)
    if record and not known:
        record.write(settings, peak)
    learner.apply(settings)
    torch.cuda.empty_cache()
    limit = model.cluster.limit
    log.log(
        logging.INFO if peak <= limit else logging.WARNING,
        "Trial%s: the largest micro-batch peaks at %.1f GiB, %s the %.1f GiB that are safe.%s",
        " (from an earlier job with this set-up)" if known else "",
        peak / GIB,
        "within" if peak <= limit else "above",
        limit / GIB,
        "".join(
            f" {key}: {old} -> {new}." for key, old in vars(planned).items() if (new := vars(settings)[key]) != old
        ),
    )


def _allocator_peak(action: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    action()
    return torch.cuda.memory_stats()["active_bytes.all.peak"]


class _Trial:
    """A rung is a `Settings` whose `tokens` is the size that is tried: it caps both the budget and the samples."""

    def __init__(self, learner: Tried, model: MemoryModel, workload: Workload, meter: Meter) -> None:
        self.learner, self.model, self.meter = learner, model, meter
        self.planned, self.workload = learner.settings, model.seen(workload)
        self.config, self.cluster = model.config, model.cluster
        self.free = self.config.parallel.recompute == "auto"

    def search(self) -> tuple[Settings, int]:
        """The fastest settings that were seen to fit, and their peak."""
        ladders = list(self._ladders())
        for rungs, needed in ladders:
            reached, peak = self._climb(rungs, needed if rungs is ladders[-1][0] else 0)
            if reached >= needed and peak <= self.cluster.limit:
                break
        if reached < needed:
            raise UserError(
                f"A micro-batch of {rungs[needed].tokens:,} tokens does not fit: {rungs[reached].tokens:,} tokens "
                f"already take {peak / GIB:.1f} of the {self.cluster.gpu.memory_bytes / GIB:.1f} GiB. "
                "Run `trainer plan` with the same settings to see what would fit."
            )
        by_hand = self.config.packing.tokens != "auto" or not self.model.packs
        settings = replace(rungs[reached], tokens=self.planned.tokens) if by_hand else self._sized(rungs[reached])[0]
        if not (self.free and settings.recompute):
            return settings, peak
        in_budget = settings.recompute
        if settings.tokens < self.workload.longest:
            rungs = [replace(settings, recompute=count) for count in reversed(range(in_budget + 1))]
            in_budget = rungs[self._climb(rungs, 0)[0]].recompute
        return replace(settings, recompute_in_budget=in_budget), peak

    def _ladders(self) -> Iterator[tuple[list[Settings], int]]:
        """From fast to lean: rungs of rising memory, and the first one that is good enough."""
        planned = replace(self.planned, recompute_in_budget=None)
        tiers = budget_tiers(self.model, self.workload)
        least, large, largest = (
            self.model.load(tokens, self.workload).tokens for tokens in (tiers[-1][0], tiers[0][0], planned.tokens)
        )

        def ladder(lean: Settings, enough: int) -> tuple[list[Settings], int]:
            rungs = [replace(lean, tokens=max(2, min(FIRST_TOKENS, largest // 4)))]

            def grow(tokens: int) -> None:
                while rungs[-1].tokens < tokens:
                    rungs.append(replace(rungs[-1], tokens=min(tokens, ceil(rungs[-1].tokens * RUNG))))

            grow(enough)
            needed = len(rungs) - 1
            grow(largest if planned.recompute else min(large, largest))  # a budget worth recomputing for comes first
            if self.free:
                rungs += [replace(rungs[-1], recompute=count) for count in reversed(range(lean.recompute))]
            grow(largest)
            return rungs, needed

        if self.free and not planned.recompute:  # so that recomputing blocks are compiled only if they are needed
            yield ladder(planned, min(large, largest))
        lean = replace(planned, recompute=len(self.model.anatomy.blocks)) if self.free else planned
        if planned.keep_attention:
            yield ladder(lean, least)
        may_offload = self.config.parallel.offload_activations == "auto" and self.cluster.device == "cuda"
        for offload in [False, True] if may_offload else [planned.offload_activations]:
            yield ladder(replace(lean, keep_attention=False, offload_activations=offload), least)

    def _climb(self, rungs: list[Settings], needed: int) -> tuple[int, int]:
        """The highest rung within the limit, and its peak. Up to `needed`, the headroom may be used too."""
        limit, capacity = self.cluster.limit, self.cluster.gpu.memory_bytes
        phases = np.array([[each.total for each in self.model.phases(*self._sized(rung))] for rung in rungs])
        at, top = 0, len(rungs)
        peak = first = self._measure(rungs[0])
        slope = 1.0  # measured over predicted growth; never trusted to be less
        while True:
            # Whichever phase is the real peak, it grows no more than this.
            growth = slope * (phases - phases[at]).max(axis=1)
            safe = (peak + CAUTION * growth <= capacity) & (
                (peak + growth <= limit) | (np.arange(len(rungs)) <= needed)
            )
            if not (reachable := np.flatnonzero(safe[at + 1 : top])).size:
                return at, peak
            step = at + 1 + int(reachable[-1])
            measured = self._measure(rungs[step])
            slope = max(slope, (measured - first) / max((phases[step] - phases[0]).max(), 1))
            if measured <= limit or step <= needed:
                at, peak = step, measured
            else:
                top = step

    def _sized(self, rung: Settings) -> tuple[Settings, Workload]:
        return replace(rung, tokens=min(rung.tokens, self.planned.tokens)), self.workload.cut(rung.tokens)

    def _measure(self, rung: Settings) -> int:
        settings, workload = self._sized(rung)
        batch = largest_batch(self.model, settings.tokens, workload)
        self.learner.apply(rung)
        peak = max(self.learner.world.gather(self.meter(lambda: self.learner.run(batch, cross_entropy, 0.0))))
        log.debug("Trial: %s takes %.2f GiB.", rung, peak / GIB)
        return peak
