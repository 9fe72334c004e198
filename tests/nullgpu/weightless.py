"""Rank 0 of a large job, alone in one process on the stand-in, with a full-size model that has no weights."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from bench.shapes import save_shape
from trainer.config import load_config
from trainer.distributed.job import World
from trainer.learner.learner import Learner
from trainer.model.build import build_scorer
from trainer.planner import Workload
from trainer.resources.environment import configure

RANKS_PER_NODE = 8


class Alone(World):
    """The other ranks always say what this one says."""

    def gather[T](self, value: T) -> list[T]:
        return [value] * self.size

    gather_on_first = gather


class NoWeights:
    def read(self, name: str, start: int, stop: int) -> Tensor:
        return torch.empty(stop - start, dtype=torch.bfloat16, device="cuda")


def first_rank_of(ranks: int) -> World:
    """Replaces this process's group, if it has one. The fake group's collectives do not reach NCCL."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(min(ranks, RANKS_PER_NODE)))
    torch.cuda.set_device(0)
    if dist.is_initialized():
        dist.destroy_process_group()
    backend, store = ("nccl", dist.HashStore()) if ranks == 1 else ("fake", FakeStore())
    dist.init_process_group(backend, store=store, rank=0, world_size=ranks)
    return Alone(0, ranks, torch.device("cuda", 0))


def weightless_learner(
    shape: str, overrides: Sequence[str] = (), ranks: int = 1, workload: Workload | None = None, **changes: Any
) -> Learner:
    """A learner for one of bench.shapes.SHAPES, after its start-up check, plan and memory trial.

    `changes` go into the model's config, such as `num_hidden_layers=4`.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = save_shape(shape, Path(name), **changes)
        config = load_config([*overrides, f"model.path={folder}"])
        configure(config)
        return Learner(config, first_rank_of(ranks), workload, (build_scorer(config, folder), NoWeights()))
