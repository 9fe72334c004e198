import functools
from dataclasses import replace

import numpy as np
import pytest

from bench.shapes import shape_config
from trainer.config import load_config
from trainer.learner.worst_case import largest_batch
from trainer.model.build import adapt, compute_dtype
from trainer.model.skeleton import build_skeleton
from trainer.planner import Settings, Workload
from trainer.planner.anatomy import Anatomy
from trainer.planner.cluster import Cluster
from trainer.planner.memory import MemoryModel
from trainer.planner.settings import CPU_TOKENS, GPU_TOKENS, choose

SHORT = Workload(1500, step_tokens=400_000, typical=600)
AGENT = Workload(9000, step_tokens=4_000_000, typical=6000, shared=0.9, rows_per_token=8)


@functools.cache
def anatomy(shape, adapter):
    config = load_config([f"adapter={adapter}"])
    dtype = compute_dtype(config)
    return Anatomy(adapt(build_skeleton(shape_config(shape), dtype), config), dtype)


def model(*overrides, shape="llama-3-8b"):
    config = load_config(overrides)
    return MemoryModel(config, anatomy(shape, config.adapter.name), Cluster.planned(config.plan))


def fits(model, settings, workload):
    return model.peak(settings, workload).total <= model.cluster.limit


def test_a_smaller_budget_comes_before_recomputation():
    roomy, tight = choose(model("plan.gpu=h100"), SHORT), choose(model("plan.gpu=48GB"), SHORT)
    assert roomy.recompute == tight.recompute == 0
    assert GPU_TOKENS <= tight.tokens < roomy.tokens


def test_only_as_many_blocks_are_recomputed_as_memory_demands():
    small = model("plan.gpu=24GB")
    settings = choose(small, SHORT)
    assert (settings.engine, settings.tokens, settings.offload_activations) == ("ddp", GPU_TOKENS, False)
    assert fits(small, settings, SHORT)
    assert not fits(small, replace(settings, recompute=settings.recompute - 1), SHORT)


def test_shared_prefixes_get_a_larger_budget():
    assert choose(model("plan.gpu=60GB"), AGENT).tokens > 1.5 * AGENT.longest
    assert choose(model("plan.gpu=60GB", "packing=flat"), AGENT).tokens < 1.5 * AGENT.longest


def test_a_few_long_samples_do_not_set_the_budget():
    tail, card = replace(SHORT, longest=32768), model("plan.gpu=48GB")
    settings = choose(card, tail)
    assert (settings.recompute_in_budget, settings.tokens < tail.longest / 2, settings.recompute > 24) == (
        0,
        True,
        True,
    )
    for tokens in range(settings.tokens, tail.longest, 1500):
        alone = replace(settings, tokens=tokens, recompute=settings.recomputed(tokens, tail.longest, 32))
        assert fits(card, alone, tail.cut(tokens))
    assert choose(card, replace(tail, shared=0.5)).tokens >= tail.longest  # alone, they would repeat their prefixes
    assert choose(model("plan.gpu=48GB", "objective=dpo"), tail).tokens >= tail.longest


def test_a_budget_that_no_micro_batch_fills_does_not_spare_recomputation():
    alone, long = model("packing=none", "packing.tokens=65536"), Workload(32768)
    settings = choose(alone, long)
    assert settings.recomputed(long.longest, long.longest, 32) == settings.recompute > 0


def test_attention_is_kept_where_samples_are_long_and_there_is_room():
    assert choose(model(shape="qwen3.5-9b"), Workload(65536)).keep_attention
    assert not choose(model("plan.gpus=4", shape="llama-3.3-70b"), Workload(16384)).keep_attention
    assert not choose(model("parallel.recompute=all", shape="qwen3.5-9b"), Workload(65536)).keep_attention


@pytest.mark.parametrize(
    ("overrides", "shape", "engine"),
    [
        (["plan.gpus=8"], "llama-3-8b", "ddp"),
        (["plan.gpus=8", "adapter=none"], "llama-3-8b", "fsdp"),
        (["parallel.offload=all"], "llama-3-8b", "fsdp"),
        (["plan.gpus=8"], "llama-3.3-70b", "fsdp"),
        (["plan.gpus=16", "plan.gpus_per_node=4", "plan.gpu=h200"], "llama-3.3-70b", "hsdp"),
        (["plan.gpus=12"], "llama-3.3-70b", "fsdp"),
    ],
)
def test_frozen_weights_that_fit_are_replicated(overrides, shape, engine):
    assert choose(model(*overrides, shape=shape), SHORT).engine == engine


def test_activations_are_offloaded_last():
    long, card = Workload(65536), model("plan.gpu=48GB")
    settings = choose(card, long)
    assert settings.offload_activations
    assert fits(card, settings, long)
    assert not fits(card, replace(settings, recompute=32, offload_activations=False), long)


@pytest.mark.parametrize("card", ["8GB", "h200"])
def test_settings_by_hand_stay(card):
    by_hand = ["parallel=zero2", "packing.tokens=777", "parallel.recompute=5", "parallel.offload_activations=off"]
    assert choose(model(f"plan.gpu={card}", *by_hand), SHORT) == Settings("zero2", 777, 5, False)


def test_a_cpu_gets_a_modest_budget():
    cpu = model("plan.gpu=cpu")
    cpu.cluster = replace(cpu.cluster, gpu=replace(cpu.cluster.gpu, memory_bytes=2**40))
    assert choose(cpu, replace(SHORT, longest=700)) == Settings("ddp", CPU_TOKENS, 0, False)
    assert choose(cpu, AGENT).tokens == 1.5 * AGENT.longest


def test_sharing_is_measured_where_it_is_densest():
    draw = np.random.default_rng(0).integers
    prompt = draw(1000, size=900, dtype=np.int32)
    rollouts = [np.concatenate([prompt, np.full(400, n, np.int32)]) for n in range(8)]
    alone = [draw(1000, 9000, size=1300, dtype=np.int32) for _ in range(32)]
    mixed, flat = (Workload(1300).with_sharing([step]) for step in (alone + rollouts, alone))
    assert mixed.shared == pytest.approx(7 * 900 / (40 * 1300))
    assert mixed.rows_per_token == pytest.approx(1 + 1.25 * (8 * 1300 / 4100 - 1))
    assert (flat.shared, flat.rows_per_token) == (0, 1)


@pytest.mark.parametrize("workload", [SHORT, AGENT, replace(SHORT, rows_per_token=1.5)])
def test_the_largest_batch_has_the_planned_size(workload):
    batch = largest_batch(model(), 16384, workload)
    longest, fullest = (micro.forest for micro in batch.micro_batches)
    assert (len(longest.tokens), len(fullest.tokens)) == (workload.longest, 16384)
    assert sum(batch.counts[1:]) == pytest.approx(16384 * workload.rows_per_token, rel=0.01)
