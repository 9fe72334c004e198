"""Every engine, offload and number format on two NCCL ranks of the stand-in."""

import functools
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from tests import tiny
from tests.nullgpu import Counts, counts, measure
from tests.nullgpu.calls import Cases
from trainer.checkpoint.state import load_state, save_state
from trainer.config import load_config
from trainer.distributed.job import Job
from trainer.learner.batch import Datum
from trainer.learner.learner import Learner

RANKS, LENGTH = 2, 64
SHAPE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
BLOCK_WEIGHTS = 2 * (256 * (256 + 128 + 128 + 256) + 3 * 256 * 512)  # in the projections of both blocks
NODES = LENGTH * 3 // 2  # in a micro-batch
COMMON = [f"data.max_length={LENGTH}", f"packing.tokens={NODES}", "compile=off", "kernels.attention=torch-varlen"]

# A case is an engine and its other overrides.
LORA, FULL = "ddp", "ddp adapter=none"
PLAIN = [LORA, "hsdp parallel.shard_size=1", "zero3", FULL, *(f"{e} adapter=none" for e in ("fsdp", "zero1", "zero2"))]
OPTIMIZER_OFFLOADED = [f"{e} adapter=none parallel.offload=optimizer" for e in ("ddp", "fsdp", "zero2")]
UPDATED_ON_HOST = [
    *(f"{e} adapter=none parallel.offload=optimizer" for e in ("zero1", "zero3")),
    *(f"{e} adapter=none parallel.offload=all" for e in ("fsdp", "zero3")),
]
FROZEN_OFFLOADED = ["fsdp parallel.offload=all adapter.token_ids=[3]", "zero3 parallel.offload=all"]
ACTIVATIONS_OFFLOADED = "fsdp parallel.recompute=all parallel.offload_activations=on"
QLORA = ["fsdp adapter=qlora", "zero2 adapter=qlora"]
EIGHT_BIT = "fsdp adapter=none optim=adamw8bit"
FP8 = ["fsdp precision=fp8", "zero3 precision=fp8", "fsdp adapter=none precision=fp8"]
ON_DEVICE = [*PLAIN, *OPTIMIZER_OFFLOADED, ACTIVATIONS_OFFLOADED, *QLORA, EIGHT_BIT, *FP8]  # weights and gradients
CASES = [*ON_DEVICE, *UPDATED_ON_HOST, *FROZEN_OFFLOADED]


@dataclass
class Trained:
    """What one rank did."""

    weights: int  # trained, in the whole model
    short: Counts  # forward and backward, on one micro-batch
    long: Counts  # on three
    update: Counts
    evaluation: Counts  # of one micro-batch
    restored: Counts  # a step on one micro-batch after a save and a load
    steps: int  # as the optimizer counts them at the end
    total: Counts


def samples(micro_batches):
    """Two for each rank's micro-batch. They share half of their tokens, so that attention gathers."""
    rng, half = np.random.default_rng(0), LENGTH // 2
    prompts = [np.full(half, number) for number in range(RANKS * micro_batches)]
    rows = [np.r_[prompt, reply, rng.integers(256, size=half - 1)] for prompt in prompts for reply in (0, 1)]
    return [Datum(row, np.roll(row, -1)) for row in rows]


@functools.cache
def world():
    return Job(timeout_minutes=2).connect()


def train(case, configs):
    learner = Learner(configs[case], world())

    def step(micro_batches):
        return measure(lambda: learner.forward_backward(samples(micro_batches))), measure(learner.optim_step)

    step(1)  # the first one allocates
    (short, update), (long, _) = step(1), step(3)
    evaluation = measure(lambda: learner.forward(samples(1)))
    save_state(learner, saved := configs[case].run_dir / str(CASES.index(case)))
    learner.logprobs(learner.pack(samples(1)), training=True)  # as DPO's reference: a graph, but no backward pass
    step(1)
    load_state(learner, saved)
    restored, _ = step(1)
    weights = sum(piece.shape.numel() for piece in learner.engine.masters().values())
    return Trained(weights, short, long, update, evaluation, restored, learner.engine.optimizer.steps, counts())


@pytest.fixture(scope="module")
def trained(nullgpu, tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    tiny.save_model("llama", folder / "model", torch.bfloat16, **SHAPE)
    paths = [f"model.path={folder}/model", f"cache.dir={folder}/cache", f"run.dir={folder}"]
    configs = {case: load_config([*paths, *COMMON, *f"parallel={case}".split()]) for case in CASES}
    return Cases(train, CASES, configs, ranks=RANKS)


def unsharded(case):
    return FULL if "adapter=none" in case else LORA


@pytest.mark.parametrize("case", CASES)
def test_a_rank_trains_evaluates_saves_and_loads_on_its_own_card(trained, case):
    for rank, result in enumerate(trained.on_ranks(case)):
        assert result.total.contexts == (rank,)  # a second one would take half a gigabyte of another rank's card
        assert result.steps == 4  # five were taken, and the load undid one
        assert result.long.matmul_flops == 3 * result.short.matmul_flops == 3 * result.restored.matmul_flops
        assert 0 < result.evaluation.matmul_flops < result.short.matmul_flops / 2
        assert (result.evaluation.launches_of("flash_fwd"), result.evaluation.launches_of("flash_bwd")) == (2, 0)
        assert result.short.launches_of("flash_bwd_dq_dk_dv") == 2


def test_matmuls_cost_what_the_models_shape_says(trained):
    """A projection is used three times in a full fine-tune. With LoRA, its own gradient is not computed."""
    head = 2 * 2 * LENGTH * tiny.VOCAB * SHAPE["hidden_size"]  # one pass over the targets of both samples
    blocks, adapter = 2 * NODES * BLOCK_WEIGHTS, 2 * NODES * trained[LORA].weights
    assert trained[FULL].short.matmul_flops == pytest.approx(3 * (blocks + head), rel=0.01)
    assert trained[LORA].short.matmul_flops == pytest.approx(2 * (blocks + head) + 3 * adapter, rel=0.02)


@pytest.mark.parametrize("case", [case for case in CASES if "recompute" not in case and "token_ids" not in case])
def test_no_engine_or_format_adds_matmuls(trained, case):
    assert trained[case].short.matmul_flops == trained[unsharded(case)].short.matmul_flops


@pytest.mark.parametrize("case", ON_DEVICE)
def test_a_pass_syncs_only_at_its_end(trained, case):
    """A sync between micro-batches would empty the device's queue."""
    each = 1 if case.startswith("zero3") else 0  # ZeRO-3 waits for its reduction after each backward pass
    assert max(result.long.syncs for result in trained.on_ranks(case)) <= 2 + 3 * each


@pytest.mark.parametrize("case", ON_DEVICE)
def test_only_the_results_are_copied_through_pageable_memory(trained, case):
    for result in trained.on_ranks(case):
        assert result.long.pageable_upload_bytes == 0
        assert result.long.pageable_download_bytes <= 4 * len(samples(3)) * LENGTH  # the log-probabilities


@pytest.mark.parametrize("case", [LORA, FULL, "zero1 adapter=none"])
def test_replicated_gradients_are_reduced_once_a_step(trained, case):
    result = trained[case]
    assert result.long.collectives == result.short.collectives == {"ncclAllReduce": 1}  # the log-probabilities
    assert result.update.collectives["ncclAllReduce"] == 2  # the gradient, and its norm


def test_fsdp_reduces_an_adapter_once_a_step_and_whole_weights_every_micro_batch(trained):
    for case, factor in [("fsdp adapter=qlora", 1), ("fsdp adapter=none", 3)]:
        short, long = trained[case].short.collectives, trained[case].long.collectives
        assert long["ncclReduceScatter"] == factor * short["ncclReduceScatter"] > 0
        assert long["ncclAllGather"] == 3 * short["ncclAllGather"] > 0


@pytest.mark.parametrize("case", OPTIMIZER_OFFLOADED)
def test_offloaded_moments_visit_the_device_once_through_pinned_memory(trained, case):
    update, held = trained[case].update, trained[case].weights / (1 if case.startswith("ddp") else RANKS)
    assert update.pinned_upload_bytes == pytest.approx(8 * held, rel=0.001)
    assert update.pinned_download_bytes == pytest.approx(8 * held, rel=0.001)
    assert update.pageable_upload_bytes + update.pageable_download_bytes < 100  # scalars
    assert update.launches_of("FusedAdam") > 0


@pytest.mark.parametrize("case", UPDATED_ON_HOST)
def test_an_update_on_the_host_gets_its_gradient_once_through_pinned_memory(trained, case):
    result = trained[case]
    assert result.short.pinned_download_bytes + result.update.pinned_download_bytes >= 4 * result.weights / RANKS
    assert result.short.pageable_download_bytes + result.update.pageable_download_bytes < 2000
    assert result.update.launches_of("FusedAdam") == 0 < trained[FULL].update.launches_of("FusedAdam")


@pytest.mark.parametrize("case", FROZEN_OFFLOADED)
def test_offloaded_frozen_weights_only_travel_up(trained, case):
    result, shard = trained[case], 2 * BLOCK_WEIGHTS / RANKS
    assert shard < result.short.pinned_upload_bytes < 3 * shard  # for the forward pass, and again for the backward
    assert result.short.pinned_download_bytes == pytest.approx(4 * result.weights / RANKS, rel=0.01)  # the gradient


def test_offloaded_activations_are_the_blocks_inputs(trained):
    result = trained[ACTIVATIONS_OFFLOADED]
    assert result.short.pinned_download_bytes == 2 * NODES * SHAPE["hidden_size"] * 2  # two blocks, two bytes
    assert result.evaluation.pinned_download_bytes == 0
    assert 1.2 < result.short.matmul_flops / trained[LORA].short.matmul_flops < 1.5


@pytest.mark.parametrize("case", QLORA)
def test_qlora_dequantizes_with_bitsandbytes_cuda_kernel(trained, case):
    result = trained[case]
    assert result.evaluation.launches_of("kDequantizeBlockwise") == 2 * 7  # each projection of each block
    assert result.short.launches_of("kDequantizeBlockwise") <= 2 * 2 * 7
    assert result.short.launches_of("kQuantize") == 0


def test_8_bit_adamw_runs_bitsandbytes_cuda_kernel(trained):
    update = trained[EIGHT_BIT].update
    assert update.launches_of("kOptimizerStatic8bit2StateBlockwise") == 2 * 9 + 3  # each parameter
    assert (update.launches_of("FusedAdam"), update.syncs) == (0, 1)


@pytest.mark.parametrize("case", FP8)
def test_fp8_covers_each_projection_forward_and_backward(trained, case):
    one_pass = 2 * NODES * BLOCK_WEIGHTS
    assert trained[case].evaluation.fp8_flops == one_pass
    assert trained[case].short.fp8_flops >= 2 * one_pass
    assert trained[unsharded(case)].short.fp8_flops == 0
