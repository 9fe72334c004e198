"""What `trainer plan` answers, as JSON-able values. It needs only the model's config.json."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from math import ceil
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from trainer.config import Config
from trainer.data.tokenizer import model_facts
from trainer.errors import UserError
from trainer.model.build import build_scorer, compute_dtype
from trainer.model.families import why_unpacked
from trainer.model.skeleton import build_skeleton, read_text_config
from trainer.planner.anatomy import Anatomy
from trainer.planner.cluster import Cluster
from trainer.planner.host import HostMemory, Parameter, checkpoint_bytes, host_memory, parameters_of
from trainer.planner.memory import Memory, MemoryModel, Settings
from trainer.planner.settings import choose
from trainer.planner.timing import rank_work, step_seconds, step_tokens
from trainer.planner.workload import Workload
from trainer.utils.gpus import GIB, GPUS

MOST_GPUS = 512
SHORTER = 256  # a suggested data.max_length is a multiple of this
HOST_STEP = 16  # GiB; and so is a suggested plan.host_memory


@dataclass(frozen=True)
class PlannedJob:
    model: MemoryModel
    parameters: list[Parameter]
    workload: Workload  # as the packing sees it
    settings: Settings
    memory: Memory
    host: HostMemory

    @property
    def node_bytes(self) -> float:
        return self.host.total * self.model.cluster.per_node

    @property
    def fits_device(self) -> bool:
        return self.memory.total <= self.model.cluster.limit

    @property
    def fits_host(self) -> bool:
        return self.node_bytes <= self.model.cluster.host_limit(self.model.config)[0]


class Planner:
    """Plans jobs on one model, and traces it once for each adapter and precision."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._traced: dict[str, tuple[Anatomy, list[Parameter]]] = {}

    def fit(self, config: Config, workload: Workload) -> PlannedJob:
        key = config.model_dump_json(include={"model", "adapter", "precision", "compile"})
        if key not in self._traced:
            scorer = build_scorer(config, self._folder)
            self._traced[key] = Anatomy(scorer, compute_dtype(config)), parameters_of(scorer)
        anatomy, parameters = self._traced[key]
        model = MemoryModel(config, anatomy, Cluster.planned(config.plan))
        work = model.seen(workload)
        settings = choose(model, work)
        host = host_memory(model, parameters, settings, work)
        return PlannedJob(model, parameters, work, settings, model.peak(settings, work), host)


def plan(config: Config, folder: Path, workload: Workload | None) -> dict[str, Any]:
    """With no workload, every sample is taken to be `data.max_length` long, and to share nothing."""
    planner = Planner(folder)
    job = planner.fit(config, workload or Workload(config.data.max_length))
    model, work, settings, memory = job.model, job.workload, job.settings, job.memory
    anatomy, cluster, seconds = model.anatomy, model.cluster, step_seconds(model, settings, work)
    visible = MemoryModel(config, anatomy, cluster, workspace=False).peak(settings, work)
    fits, (host_limit, host_key) = job.fits_device and job.fits_host, cluster.host_limit(config)

    checkpoint = checkpoint_bytes(config, job.parameters)
    lm = build_skeleton(read_text_config(folder, config.model.overrides), compute_dtype(config))
    base = 2 * sum(p.numel() for p in lm.parameters())
    kept = config.checkpoint.keep + 1  # the oldest goes only after the newest is whole
    export = base if config.adapter.name == "none" else 4 * anatomy.total.trained
    return {
        "fits": fits,
        "fits_device": job.fits_device,
        "fits_host": job.fits_host,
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
        "unpacked": why_unpacked(anatomy.config),
        "data": asdict(work) if workload else None,
        "longest": work.longest,
        "model_context": model_facts(folder, config.model.overrides).context,
        "host_gib": {"rank": job.host.total / GIB, "node": job.node_bytes / GIB, "limit": host_limit / GIB},
        "host_parts_gib": {part: size / GIB for part, size in asdict(job.host).items()},
        "host_limit_from": host_key,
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
        "would_fit": [] if fits else list(_Remedies(planner, job).each()),
    }


class _Remedies:
    """Changes to a job that does not fit. Each is a list of overrides, and fits both the device and the host."""

    def __init__(self, planner: Planner, job: PlannedJob) -> None:
        self.planner, self.job, self.config, self.workload = planner, job, job.model.config, job.workload

    def each(self) -> Iterator[dict[str, Any]]:
        plan, longest = self.config.plan, self.workload.longest
        automatic = ["parallel.name", "packing.tokens", "parallel.recompute", "parallel.offload_activations"]
        auto = {key: "auto" for key in automatic if self._value(key) != "auto"}
        counts = [count for count in (2**n for n in range(MOST_GPUS.bit_length())) if count > plan.gpus]
        ours = self.job.model.cluster.gpu
        no_slower = [
            key
            for key, gpu in GPUS.items()
            if gpu.flops >= ours.flops and gpu.interconnect_bandwidth >= ours.interconnect_bandwidth
        ]
        cards = sorted(no_slower, key=lambda key: (GPUS[key].memory_bytes // GIB // 8, -GPUS[key].flops))
        lengths = range(SHORTER, longest, SHORTER)
        too_long = bisect_left(lengths, True, key=lambda n: not self._if_fits({"data.max_length": n}))
        smaller = {"none": ["lora", "qlora"], "lora": ["qlora"], "qlora": []}[self.config.adapter.name]
        offloads = [what for what in ("none", "optimizer", "all") if what != self.config.parallel.offload]
        roomier = f"{ceil(self.job.node_bytes / GIB / HOST_STEP) * HOST_STEP}GB"
        ways: list[list[dict[str, Any]]] = [
            [*({key: "auto"} for key in auto), auto],
            [change | {"plan.gpus": count} for change in ({}, auto) for count in counts],
            [{"plan.gpu": key} for key in cards],
            [{"plan.host_memory": roomier}],
            [change | {"parallel.offload": what} for change in ({}, auto) for what in offloads],
            [{"precision": "bf16"}],
            [{"optim.name": "adamw8bit"}],
            [change | {"adapter.name": name} for change in ({}, auto) for name in smaller],
            [{"data.max_length": n} for n in lengths[:too_long][-1:]],
        ]
        for changes in ways:  # the mildest change of each kind that is enough
            for change in changes:
                if job := self._if_fits(change):
                    overrides = [f"{key.removesuffix('.name')}={value}" for key, value in change.items()]
                    yield {"overrides": overrides, "peak_gib": job.memory.total / GIB, "host_gib": job.node_bytes / GIB}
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

    def _if_fits(self, change: dict[str, Any]) -> PlannedJob | None:
        workload = replace(self.workload, longest=change.get("data.max_length", self.workload.longest))
        try:
            job = self.planner.fit(self._changed(change), workload)
        except ValidationError, UserError:  # a combination that cannot work
            return None
        return job if job.fits_device and job.fits_host else None
