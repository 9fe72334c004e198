"""The trial on a CPU, with its allocator as the meter and a made-up capacity."""

from dataclasses import replace

import pytest
import torch

from tests import plain
from tests.planner.meters import Allocator, Small, cpus
from trainer.errors import UserError
from trainer.learner.trial import fit
from trainer.planner import Settings, Workload

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="meters the CPU's allocator")
WORKLOAD = Workload(256)


def trial(start, limit_at, *overrides, extra=0):
    """The limit is 2% above the planned peak of `limit_at`. `extra` bytes are in use that the plan knows nothing of."""
    overrides = ["precision=fp32", *overrides]  # what bf16 takes depends on the processor
    small, allocator = Small("llama", overrides, WORKLOAD, num_hidden_layers=4), Allocator()
    allocator.peak(lambda: (small.learner(), torch.empty(extra, dtype=torch.uint8)))
    learner, _held = allocator.result
    learner.apply(start)
    cluster = cpus(1.02 * small.model.peak(limit_at, WORKLOAD).total / cpus(1e9).limit * 1e9)
    try:
        fit(learner, WORKLOAD, allocator.peak, cluster)
    finally:
        assert max(allocator.peaks) < cluster.gpu.memory_bytes
    return learner.settings


def recomputing(settings, blocks):
    return replace(settings, recompute=blocks, recompute_in_budget=blocks)


def test_recomputation_is_given_back():
    start = Settings("ddp", 512, 4, False)
    assert trial(start, replace(start, recompute=1), "packing.tokens=512") == recomputing(start, 1)


def test_backs_off_when_more_is_in_use_than_planned():
    start = Settings("ddp", 512, 0, False)
    assert trial(start, start, "packing.tokens=512") == start
    assert trial(start, start, "packing.tokens=512", extra=2**22) == recomputing(start, 1)


def test_the_budget_shrinks_if_recomputation_is_set_by_hand():
    start = Settings("ddp", 2048, 1, False)
    settings = trial(start, replace(start, tokens=800), "parallel.recompute=1")
    assert settings == replace(start, tokens=settings.tokens)
    assert 750 < settings.tokens < 850


def test_refuses_before_it_would_run_out():
    start = Settings("ddp", 4096, 0, False)
    with pytest.raises(UserError, match="A micro-batch of 4,096 tokens does not fit"):
        trial(start, replace(start, tokens=900), "packing.tokens=4096", "parallel.recompute=0")


def test_leaves_gradient_and_random_state_alone(tiny_model):
    def gradient(tried):
        learner = plain.learner(tiny_model("qwen3_5"), "adapter.dropout=0.2", "packing.tokens=72")
        learner.forward_backward(plain.forest(0))
        if tried:
            allocator = Allocator()
            fit(learner, Workload(64, typical=16, rows_per_token=3), allocator.peak, cpus(2**30))
            assert allocator.peaks
        learner.forward_backward(plain.forest(1))
        return plain.gradient(learner)

    torch.testing.assert_close(gradient(True), gradient(False), rtol=0, atol=0)
