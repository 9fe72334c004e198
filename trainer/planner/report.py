"""What `trainer plan` answers, as JSON-able values. It needs only the model's config.json."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import cache
from math import ceil
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from trainer.config import Config
from trainer.errors import UserError
from trainer.hardware import GPUS
from trainer.model.build import build_scorer, compute_dtype
from trainer.model.skeleton import build_skeleton, read_text_config
from trainer.planner.anatomy import Anatomy
from trainer.planner.cluster import Cluster
from trainer.planner.memory import GIB, MemoryModel
from trainer.planner.settings import choose
from trainer.planner.timing import rank_work, step_seconds, step_tokens
from trainer.planner.workload import Workload

PROCESS = 4 * GIB  # allowed for the interpreter, PyTorch and the GPU libraries on each rank
MOST_GPUS = 512
SHORTER = 256  # a suggested data.max_length is a multiple of this


def plan(config: Config, folder: Path, workload: Workload | None) -> dict[str, Any]:
    """With no workload, every sample is taken to be `data.max_length` long, and to share nothing."""
    anatomy = Anatomy(build_scorer(config, folder), compute_dtype(config))
    cluster = Cluster.planned(config.plan)
    model = MemoryModel(config, anatomy, cluster)
    work = model.seen(workload or Workload(config.data.max_length))
    settings = choose(model, work)
    memory, seconds = model.peak(settings, work), step_seconds(model, settings, work)
    visible = MemoryModel(config, anatomy, cluster, workspace=False).peak(settings, work)
    fits = memory.total <= cluster.limit

    checkpoint = 4 * anatomy.total.trained * (1 if config.optim.name == "sgd" else 3)
    staged = checkpoint / cluster.ranks  # each rank copies its share to the host, and writes it from there
    if config.optim.name == "adamw8bit":  # whose moments are first decoded there
        staged += 8 * anatomy.total.trained / model.placement(settings.engine).shards
    host = PROCESS + staged + (memory.total if cluster.device == "cpu" else model.host_bytes(settings, work))
    base = 2 * sum(p.numel() for p in build_skeleton(read_text_config(folder), compute_dtype(config)).parameters())
    kept = config.checkpoint.keep + 1  # the oldest goes only after the newest is whole
    export = base if config.adapter.name == "none" else 4 * anatomy.total.trained
    return {
        "fits": fits,
        "peak_gib": memory.total / GIB,
        "peak_without_workspace_gib": visible.total / GIB,
        "limit_gib": cluster.limit / GIB,
        "capacity_gib": cluster.gpu.memory_bytes / GIB,
        "parts_gib": {part: size / GIB for part, size in asdict(memory).items()},
        "gpu": cluster.gpu.key,
        "gpus": cluster.ranks,
        "settings": asdict(settings),
        "blocks": len(anatomy.blocks),
        "largest_micro_batch": model.load(settings.tokens, work).tokens,
        "unpacked": anatomy.unpacked,
        "data": asdict(work) if workload else None,
        "host_gib": {"rank": host / GIB, "node": host * cluster.per_node / GIB},
        "disk_gib": {
            "base_model": base / GIB,
            "checkpoint": checkpoint / GIB,
            "checkpoints": kept * checkpoint / GIB,
            "export": export * (1 + len(config.checkpoint.snapshots)) / GIB,
        },
        "estimate": {
            "step_seconds": seconds,
            "step_tokens": step_tokens(model, work),
            "micro_batches": ceil(rank_work(model, settings.tokens, work)[0]),
            "run_hours": seconds * work.run_tokens / step_tokens(model, work) / 3600 if work.run_tokens else None,
        },
        "would_fit": [] if fits else list(_Remedies(config, folder, anatomy, work).each()),
    }


class _Remedies:
    """Changes to a job that does not fit. Each is a list of overrides, and has been planned in full."""

    def __init__(self, config: Config, folder: Path, anatomy: Anatomy, workload: Workload) -> None:
        self.config, self.workload = config, workload

        @cache
        def anatomy_with(adapter: str, precision: str) -> Anatomy:
            if (adapter, precision) == (config.adapter.name, config.precision):
                return anatomy
            changed = self._changed({"adapter.name": adapter, "precision": precision})
            return Anatomy(build_scorer(changed, folder), compute_dtype(changed))

        self._anatomy_with = anatomy_with

    def each(self) -> Iterator[dict[str, Any]]:
        plan, longest = self.config.plan, self.workload.longest
        automatic = ["parallel.name", "packing.tokens", "parallel.recompute", "parallel.offload_activations"]
        auto = {key: "auto" for key in automatic if self._value(key) != "auto"}
        counts = [count for count in (2**n for n in range(MOST_GPUS.bit_length())) if count > plan.gpus]
        cards = sorted(GPUS, key=lambda key: (GPUS[key].memory_bytes // GIB // 8, -GPUS[key].flops))
        lengths = range(SHORTER, longest, SHORTER)
        too_long = bisect_left(lengths, True, key=lambda n: not self._peak_if_fits({"data.max_length": n}))
        smaller = {"none": ["lora", "qlora"], "lora": ["qlora"], "qlora": []}[self.config.adapter.name]
        ways: list[list[dict[str, Any]]] = [
            [*({key: "auto"} for key in auto), auto],
            [change | {"plan.gpus": count} for change in ({}, auto) for count in counts],
            [{"plan.gpu": key} for key in cards],
            [change | {"parallel.offload": what} for change in ({}, auto) for what in ("optimizer", "all")],
            [{"precision": "bf16"}],
            [{"optim.name": "adamw8bit"}],
            [change | {"adapter.name": name} for change in ({}, auto) for name in smaller],
            [{"data.max_length": n} for n in lengths[:too_long][-1:]],
        ]
        for changes in ways:  # the mildest change of each kind that is enough
            for change in changes:
                if peak := self._peak_if_fits(change):
                    overrides = [f"{key.removesuffix('.name')}={value}" for key, value in change.items()]
                    yield {"overrides": overrides, "peak_gib": peak / GIB}
                    break

    def _value(self, key: str) -> Any:
        section, name = key.split(".")
        return getattr(getattr(self.config, section), name)

    def _changed(self, change: dict[str, Any]) -> Config:
        values = self.config.model_dump()
        for key, value in change.items():
            section, _, name = key.rpartition(".")
            (values[section] if section else values)[name] = value
        return Config.model_validate(values)

    def _peak_if_fits(self, change: dict[str, Any]) -> float | None:
        workload = replace(self.workload, longest=change.get("data.max_length", self.workload.longest))
        try:
            config = self._changed(change)
            anatomy = self._anatomy_with(config.adapter.name, config.precision)
            model = MemoryModel(config, anatomy, Cluster.planned(config.plan))
            peak = model.peak(choose(model, workload), workload).total
        except (ValidationError, UserError):  # a combination that cannot work
            return None
        return peak if peak <= model.cluster.limit else None
