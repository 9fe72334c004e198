"""The plan and the memory trial against the real CUDA allocator, at the experiments' real widths."""

import gc
from unittest.mock import patch

import numpy as np
import pytest
import torch

from bench import memory
from tests.nullgpu import counts
from tests.nullgpu.calls import Cases, call
from tests.nullgpu.weightless import weightless_learner
from trainer.learner.batch import Datum
from trainer.planner import Workload

ROLLOUTS = Workload(4096, typical=1000, shared=0.7, rows_per_token=4)
# name -> (case of bench.memory, layers, further overrides, data)
PLANS = {
    f"{name}, not compiled": (name, 2 if "llama" in name else 4, ["compile=off"], None)
    for name in ("qwen9b_cot", "qwen9b_full", "llama70b_qlora", "llama70b_full_offload")
} | {
    "long samples": ("qwen9b_long", 8, [], None),
    "shared prefixes": ("qwen9b_cot_h100", 4, [], ROLLOUTS),
    "sharded": ("llama70b_lora", 4, [], None),
    "offloaded activations": ("llama70b_lora", 8, ["parallel.recompute=all", "parallel.offload_activations=on"], None),
    "qlora": ("llama70b_qlora", 4, ["parallel.recompute=0"], None),
    "full": ("llama70b_full", 4, ["parallel.recompute=0"], None),
    "full in fp8": ("llama70b_full", 4, ["parallel.recompute=0", "precision=fp8"], None),
    "zero3": ("llama70b_lora", 4, ["parallel=zero3"], None),
}


def planned_and_measured(name):
    case, layers, overrides, workload = PLANS[name]
    shape, experiment = memory.CASES[case]
    row = memory.measure(shape, [*experiment, *overrides], layers, workload)
    return row["peak_gib"], row["measured_gib"]


@pytest.fixture(scope="module")
def not_compiled(nullgpu):
    return Cases(planned_and_measured, [name for name in PLANS if "not compiled" in name])


@pytest.mark.parametrize("name", PLANS)
def test_the_plan_is_near_the_allocators_peak(not_compiled, name):
    planned, measured = not_compiled[name] if "not compiled" in name else call(planned_and_measured, name)
    assert planned == pytest.approx(measured, rel=0.05)


LONG_TAIL = Workload(16384, step_tokens=20_000, typical=1000)


def start(cache, *overrides, workload=LONG_TAIL):
    gc.collect()
    before = counts()
    overrides = ["compile=off", f"cache.dir={cache}", *overrides]
    learner = weightless_learner("llama-3-8b", overrides, workload=workload, num_hidden_layers=12)
    return learner, (counts() - before).matmul_flops


def short_of(mib):
    real = torch.cuda.mem_get_info
    return lambda device: (real(device)[0] - mib * 2**20, real(device)[1])


def on_a_tight_card(cache):
    learner, first = start(cache)
    settings, steps = learner.settings, {}
    for length in (500, 2000, settings.tokens, 5000, 6500, 9000, 12_000, 16_384):
        torch.cuda.reset_peak_memory_stats()
        learner.forward_backward([Datum(np.arange(length), np.arange(length))])
        steps[length] = learner.recomputed(length), torch.cuda.max_memory_allocated()
    del learner

    def again(*overrides):
        learner, flops = start(cache, *overrides)
        return learner.settings, flops

    starts = {"same": again(), "rate": again("optim.lr=1e-3", "run.name=next"), "rank": again("adapter.rank=32")}
    for name, taken_mib in {"a little less memory": 300, "much less": 1200}.items():
        with patch("torch.cuda.mem_get_info", short_of(taken_mib)):
            starts[name] = again()
    for record in cache.glob("trials/*.json"):
        record.write_text(record.read_text()[:20])
    return settings, first, steps, starts | {"damaged": again()}


@pytest.fixture(scope="module")
def tight(nullgpu, tmp_path_factory):
    return call(on_a_tight_card, tmp_path_factory.mktemp("cache"), memory_mib=16_000)


def test_each_micro_batch_recomputes_what_its_size_demands(tight):
    settings, _, steps, _ = tight
    assert settings.tokens < LONG_TAIL.longest
    recomputed, peaks = zip(*(steps[length] for length in sorted(steps)), strict=True)
    assert list(recomputed) == sorted(recomputed)
    assert (recomputed[0], recomputed[-1]) == (0, settings.recompute)
    assert len(set(recomputed)) >= 5
    limit = 0.92 * 16_000 * 2**20
    assert 0.95 * limit < max(peaks) <= limit


def test_the_trial_runs_once_for_a_set_up(tight):
    settings, first, _, starts = tight
    assert first > 1e14
    assert starts["same"] == starts["rate"] == (settings, pytest.approx(0, abs=1e10))  # the kernels' check remains
    assert starts["a little less memory"] == starts["same"]
    assert min(starts["rank"][1], starts["much less"][1]) > 1e14
    assert starts["damaged"] == (settings, first)
