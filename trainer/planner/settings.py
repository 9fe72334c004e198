"""What `auto` stands for: of the settings that fit, the fastest. What was set by hand stays."""

import logging
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import ceil

from trainer.config import Config
from trainer.distributed.job import World
from trainer.model.build import compute_dtype
from trainer.model.scorer import Scorer
from trainer.planner.anatomy import Anatomy
from trainer.planner.cluster import Cluster
from trainer.planner.memory import MemoryModel, Settings
from trainer.planner.timing import step_seconds, step_tokens
from trainer.planner.workload import Workload
from trainer.utils.gpus import GIB

log = logging.getLogger(__name__)

CPU_TOKENS = 2048  # a CPU's budget: a larger one gains it little speed and costs memory
CPU_SAMPLES = 1.5  # a CPU's largest budget, in longest samples
GPU_TOKENS = 4096  # below this a GPU's matrix products lose speed, so blocks are recomputed instead
ROOMY_GPU_TOKENS = 16384  # above this only shared prefixes gain
PREFIXES = 8  # a budget of so many shared prefixes repeats little of them
LITTLE_SHARED = 0.1
ROUND = 256


def given_settings(config: Config, scorer: Scorer, device: str) -> Settings | None:
    """If none is `auto`. The model then trains with no estimate and no memory trial."""
    parallel, tokens, blocks = config.parallel, config.packing.tokens, len(scorer.runner.blocks)
    offload = "off" if (parallel.offload_activations, device) == ("auto", "cpu") else parallel.offload_activations
    if parallel.name == "auto" or tokens == "auto" or parallel.recompute == "auto" or offload == "auto":
        return None
    recompute = blocks if parallel.recompute == "all" else min(parallel.recompute, blocks)
    return Settings(parallel.name, tokens, recompute, offload == "on")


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

    def peak(settings: Settings, workload: Workload = workload) -> float:
        return model.peak(settings, workload).total

    def fewest_recomputed(settings: Settings, workload: Workload) -> int:
        def fits(count: int) -> bool:
            return peak(replace(settings, recompute=count), workload) <= model.cluster.limit

        return counts[bisect_left(counts, True, hi=len(counts) - 1, key=fits)]

    def fastest_variants(engine: str, tokens: int, offload: bool) -> Iterator[Settings]:
        for keep_attention in [False, True] if recompute is None and model.compiled and not offload else [False]:
            settings = Settings(engine, tokens, 0, offload, keep_attention)
            count = fewest_recomputed(settings, workload)
            adapts = recompute is None and count > 0
            in_budget = fewest_recomputed(settings, workload.cut(tokens)) if adapts else None
            yield replace(settings, recompute=count, recompute_in_budget=in_budget)
            if not count:
                return

    tried: list[Settings] = []
    for budgets in budget_tiers(model, workload):
        for offload in offloads:
            for engines in _engine_tiers(model):
                options = [each for pair in product(engines, budgets) for each in fastest_variants(*pair, offload)]
                if fitting := [each for each in options if peak(each) <= model.cluster.limit]:
                    # Of equals, a larger budget spares the steps above the mean a second micro-batch.
                    return min(
                        fitting, key=lambda each: (step_seconds(model, each, workload), each.recompute, -each.tokens)
                    )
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
    if not model.packs:  # each sample runs alone, whatever the budget
        return [[workload.longest]]
    if model.config.packing.tokens != "auto":
        return [[model.config.packing.tokens]]
    pair = 2 * workload.longest * model.pairs  # a pair that is split takes two passes
    if model.cluster.device == "cpu":
        least = max(workload.longest, CPU_TOKENS)
        most = max(pair, min(PREFIXES * workload.prefix, CPU_SAMPLES * workload.longest))
    else:
        # A few long samples can run alone, unless that would part them from their prefixes or their pairs.
        apart = workload.shared < LITTLE_SHARED and not pair
        least = max(min(workload.longest, 2 * workload.sample_tokens) if apart else workload.longest, GPU_TOKENS)
        share = 1.5 * step_tokens(model, workload) / model.cluster.ranks  # a larger budget would stay empty
        most = max(pair, min(max(ROOMY_GPU_TOKENS, PREFIXES * workload.prefix), share))
    tiers = [_spread(least, max(least, ceil(most))), _spread(workload.longest, least)[:-1]]
    return [budgets for budgets in tiers if budgets]


def _spread(low: int, high: int) -> list[int]:
    """From one to the other, in round steps of about a quarter."""
    sizes = [low]
    while sizes[-1] < high:
        sizes.append(min(high, ceil(sizes[-1] * 1.2 / ROUND) * ROUND))
    return sizes
