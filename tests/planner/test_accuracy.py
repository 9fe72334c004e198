"""The plan against measured peaks."""

import pytest
import torch

from bench.memory import CASES, plan_shape
from tests.planner.meters import Allocator, Small
from trainer.learner.losses import cross_entropy
from trainer.learner.worst_case import largest_batch
from trainer.planner import Workload

FP32, FULL, RECOMPUTE = "precision=fp32", "adapter=none", "parallel.recompute=all"
WIDE_DELTA = {"linear_key_head_dim": 96, "linear_value_head_dim": 64, "linear_num_value_heads": 6}
on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="meters the CPU's allocator")


@pytest.mark.parametrize(
    ("case", "gpus", "gib", "tokens"),
    [
        ("qwen3b_lora", 1, 16, 16384),
        ("qwen9b_cot", 1, 24, 4096),
        ("qwen9b_long", 1, 80, 65536),
        ("qwen9b_full", 4, 80, 16384),
        ("qwen27b_lora", 1, 80, 16384),
        ("llama70b_lora", 4, 80, 16384),
        ("llama70b_qlora", 2, 48, 16384),
        ("llama70b_full", 32, 80, 8192),
        ("llama70b_full_offload", 16, 80, 8192),
    ],
)
def test_experiments_fit_their_hardware(tmp_path, case, gpus, gib, tokens):
    config, row = plan_shape(*CASES[case], tmp_path)
    assert (row["gpus"], config.data.max_length) == (gpus, tokens)
    assert row["fits"]
    assert row["peak_gib"] <= 0.92 * gib


@on_cpu
@pytest.mark.parametrize(
    ("name", "overrides", "changes"),
    [
        ("llama", [], {"num_hidden_layers": 3}),
        ("llama_tied", [FULL, FP32], {"vocab_size": 5000}),
        ("llama", ["adapter=qlora", "parallel.recompute=1"], {}),
        ("llama", ["adapter.embeddings=all", "adapter.dropout=0.1", "optim=sgd"], {"vocab_size": 40000}),
        ("qwen3", [RECOMPUTE, FP32], {"head_dim": 160}),
        ("qwen3", [FULL, "optim=adamw8bit", "parallel=fsdp"], {}),
        ("gemma3", [FP32, "packing=none"], {}),
        ("qwen3_5", [RECOMPUTE], WIDE_DELTA),
        ("qwen3_5", [FULL, FP32], {}),
    ],
)
def test_real_runs(name, overrides, changes):
    small, allocator = Small(name, ["packing.tokens=700", *overrides], Workload(350), **changes), Allocator()
    peak = allocator.peak(small.step)
    assert small.model.peak(allocator.result, small.workload).total == pytest.approx(peak, rel=0.1)


@on_cpu
@pytest.mark.parametrize("name", ["gpt2", "mixtral", "llama_dynamic"])
@pytest.mark.parametrize("overrides", [[FP32], [FULL, RECOMPUTE]])
def test_unpacked_models_get_an_upper_bound(name, overrides):
    small, allocator = Small(name, overrides, Workload(600)), Allocator()
    peak = allocator.peak(small.step)
    assert peak < small.model.peak(allocator.result, small.workload).total < 3 * peak


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_gpu_allocator(name):
    wide = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "head_dim": 128}
    delta = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 32}
    small = Small(name, ["packing.tokens=16384", RECOMPUTE], Workload(16384), **wide, **delta)
    before = torch.cuda.memory_allocated()
    learner = small.learner()
    torch.cuda.reset_peak_memory_stats()
    learner.run(largest_batch(small.model, 16384, small.workload), cross_entropy, 1.0)
    peak = torch.cuda.max_memory_allocated() - before
    assert small.model.peak(learner.settings, small.workload).total == pytest.approx(peak, rel=0.1)
