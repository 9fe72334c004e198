"""What `auto` stands for: of the settings that fit, the fastest. What was set by hand stays."""

import logging
from bisect import bisect_left
from math import ceil

from trainer.config import Config
from trainer.distributed import World
from trainer.model.build import compute_dtype
from trainer.model.scorer import Scorer
from trainer.planner.anatomy import Anatomy
from trainer.planner.cluster import Cluster
from trainer.planner.memory import GIB, MemoryModel, Settings
from trainer.planner.timing import step_seconds, step_tokens
from trainer.planner.workload import Workload

log = logging.getLogger(__name__)

CPU_TOKENS = 2048  # a CPU's budget: a larger one gains it little speed and costs memory
CPU_SAMPLES = 1.5  # a CPU's largest budget, in longest samples
GPU_TOKENS = 4096  # below this a GPU's matrix products lose speed, so blocks are recomputed instead
ROOMY_GPU_TOKENS = 16384  # above this only shared prefixes gain
PREFIXES = 8  # a budget of so many shared prefixes repeats little of them
ROUND = 256


def choose_settings(config: Config, scorer: Scorer, world: World, workload: Workload) -> Settings:
    """Collective. The scorer is still on the meta device."""
    cluster = Cluster.at_hand(world)
    model = MemoryModel(config, Anatomy(scorer, compute_dtype(config)), cluster)
    settings = choose(model, workload)
    peak = model.peak(settings, workload).total
    if workload.step_tokens and peak > cluster.limit:
        log.warning(
            "A rank may need %.1f GiB, and %.1f GiB is safe here. `trainer plan` says what would fit.",
            peak / GIB,
            cluster.limit / GIB,
        )
    return settings


def choose(model: MemoryModel, workload: Workload) -> Settings:
    """If nothing fits, the settings that come nearest."""
    workload = model.seen(workload)
    switch, blocks = model.config.parallel.offload_activations, len(model.anatomy.blocks)
    offloads = [False, True] if switch == "auto" and model.cluster.device == "cuda" else [switch == "on"]
    recompute = {"auto": None, "all": blocks}.get(str(model.config.parallel.recompute), model.config.parallel.recompute)
    counts = range(blocks + 1) if recompute is None else [min(int(recompute), blocks)]

    def peak(settings: Settings) -> float:
        return model.peak(settings, workload).total

    def leanest_needed(engine: str, tokens: int, offload: bool) -> Settings:
        ladder = [Settings(engine, tokens, count, offload) for count in counts]
        return ladder[bisect_left(ladder, True, hi=len(ladder) - 1, key=lambda each: peak(each) <= model.cluster.limit)]

    tried: list[Settings] = []
    for budgets in budget_tiers(model, workload):
        for offload in offloads:
            for engines in _engine_tiers(model):
                options = [leanest_needed(engine, tokens, offload) for engine in engines for tokens in budgets]
                if fitting := [each for each in options if peak(each) <= model.cluster.limit]:
                    return min(fitting, key=lambda each: step_seconds(model, each, workload))
                tried += options
    return min(tried, key=peak)


def _engine_tiers(model: MemoryModel) -> list[list[str]]:
    """Frozen weights that fit are replicated."""
    parallel, cluster = model.config.parallel, model.cluster
    if parallel.name != "auto":
        return [[parallel.name]]
    group = parallel.shard_size or cluster.per_node
    sharded = ["hsdp", "fsdp"] if 1 < group < cluster.ranks and cluster.ranks % group == 0 else ["fsdp"]
    if parallel.offload == "all" or (cluster.ranks > 1 and model.config.adapter.name == "none"):
        return [sharded]
    return [["ddp"], sharded] if cluster.ranks > 1 else [["ddp"]]


def budget_tiers(model: MemoryModel, workload: Workload) -> list[list[int]]:
    """The budgets worth having, in rising order; then smaller ones, down to the longest sample."""
    if model.config.packing.tokens != "auto":
        return [[model.config.packing.tokens]]
    if not model.packs:
        return [[workload.longest]]
    pair = 2 * workload.longest * (model.config.objective.name == "dpo")  # a pair that is split takes two passes
    if model.cluster.device == "cpu":
        least = max(workload.longest, CPU_TOKENS)
        most = max(pair, min(PREFIXES * workload.prefix, CPU_SAMPLES * workload.longest))
    else:
        least = max(workload.longest, GPU_TOKENS)
        share = 1.25 * step_tokens(model, workload) / model.cluster.ranks  # a larger budget would stay empty
        most = max(pair, min(max(ROOMY_GPU_TOKENS, PREFIXES * workload.prefix), share))
    tiers = [_spread(least, max(least, ceil(most))), _spread(workload.longest, least)[:-1]]
    return [budgets for budgets in tiers if budgets]


def _spread(low: int, high: int) -> list[int]:
    """From one to the other, in round steps of about a quarter."""
    sizes = [low]
    while sizes[-1] < high:
        sizes.append(min(high, ceil(sizes[-1] * 1.2 / ROUND) * ROUND))
    return sizes
