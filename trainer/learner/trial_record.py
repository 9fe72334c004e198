"""A trial's outcome, kept in the cache, so that a requeued job or the next one of a sweep need not repeat it."""

import os
from contextlib import suppress
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Protocol

import torch
from pydantic import TypeAdapter, ValidationError

from trainer.config import Config
from trainer.distributed.job import World
from trainer.engines import Engine
from trainer.kernels.layout import Kernels
from trainer.learner.batch import Batch
from trainer.learner.losses import Loss
from trainer.learner.random_stream import RandomStream
from trainer.planner.cluster import Cluster
from trainer.planner.memory import Settings
from trainer.planner.workload import Workload
from trainer.utils.files import digest, recall, remember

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
    """Named after everything that a peak depends on, this package's own code included."""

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
