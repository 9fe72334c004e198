"""The host's side of each engine, on two NCCL ranks: pinned memory, the update's copies and threads, time limits."""

import functools
import gc
import os
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from tests import plain, tiny
from tests.nullgpu import counts, measure
from tests.nullgpu.calls import Cases
from trainer.checkpoint.base_model import BaseModel
from trainer.checkpoint.state import HostSnapshot
from trainer.config import load_config
from trainer.distributed.job import Job
from trainer.engines import rules
from trainer.engines.pinned import host_zeros
from trainer.errors import UserError
from trainer.learner.learner import Learner
from trainer.planner import Workload
from trainer.planner.cluster import Cluster
from trainer.planner.report import Planner

TOKENS, WINDOW, CORES = 96, 2**18, 6
STREAMED = [f"parallel={engine} adapter=none parallel.offload=optimizer" for engine in ("ddp", "fsdp", "zero2")]
ON_THE_HOST = [
    "parallel=fsdp adapter=none parallel.offload=all",
    "parallel=fsdp adapter=qlora parallel.offload=all",
    "parallel=zero1 adapter=none parallel.offload=optimizer",
    "parallel=zero3 adapter=none parallel.offload=optimizer",
    "parallel=zero3 adapter=none parallel.offload=all",
    "parallel=zero3 parallel.offload=all",
]
ACTIVATIONS = "parallel=hsdp parallel.shard_size=1 parallel.offload_activations=on parallel.recompute=all"
ZERO3 = "parallel=zero3"
SMALL = 2**17  # bytes of pinned token ids and scalars, which the plan counts with the process


@functools.cache
def connect():
    rules.STREAM_ELEMENTS = WINDOW
    return Job(timeout_minutes=7).connect()


def held_pinned():
    gc.collect()
    torch._C._host_emptyCache()
    return counts().pinned_bytes


def timeout(group):
    return group._get_backend(group._device_types[0]).options._timeout


def observe(case, folder):
    world, before = connect(), held_pinned()
    common = [
        "compile=off",
        "kernels.attention=torch-varlen",
        f"packing.tokens={TOKENS}",
        "plan.gpus=2",
        "parallel.timeout_minutes=7",
    ]
    config, workload = load_config([f"model.path={folder}", *common, *case.split()]), Workload(TOKENS, trains=False)
    learner = Learner(config, world, workload)
    engine, data = learner.engine, [plain.datum(list(range(n, n + TOKENS))) for n in range(4)]
    rule, threads = engine.optimizer._rule, set()
    fused = rule._fused

    def note_threads(*args, **kwargs):
        threads.add(torch.get_num_threads())
        fused(*args, **kwargs)

    learner.forward_backward(data)
    torch.cuda.reset_peak_memory_stats()
    allocated = torch.cuda.memory_allocated()
    with (
        patch.object(rule, "_fused", note_threads),
        patch("os.sched_getaffinity", lambda _: range(CORES)),
        patch("trainer.resources.environment.CPU_QUOTA", Path(os.devnull)),
    ):
        step = measure(learner.optim_step)
    borrowed, state = torch.cuda.max_memory_allocated() - allocated, counts().pinned_bytes - before

    unstaged, stage = counts().pinned_bytes, HostSnapshot(learner, BaseModel.of(config), None)
    stage.capture(Path(folder, "never-written"), {})
    moments = [piece.values for pieces in engine.optimizer.state().values() for piece in pieces.values()]
    groups = torch.distributed.distributed_c10d._world.pg_map
    return {
        "plan": Planner(folder).fit(config, workload).host,
        "held": state + sum(x.nbytes for x in moments if x.is_cpu and not x.is_pinned()),
        "staged": counts().pinned_bytes - unstaged,
        "moments": sum(x.nbytes for x in moments),
        "step": step,
        "borrowed": borrowed,
        "threads": (threads, torch.get_num_threads()),
        "minutes": [timeout(group).total_seconds() / 60 for group in groups],
        "reduces aside": case == ZERO3 and engine._zero.reduce_and_partition_stream != torch.cuda.default_stream(),
        "contexts": counts().contexts,
        "card": Cluster.at_hand(world).gpu,
    }


@pytest.fixture(scope="module")
def seen(nullgpu, tmp_path_factory):
    sizes = {"hidden_size": 320, "intermediate_size": 896, "head_dim": 64}  # no powers of two
    folder = tiny.save_model("llama", tmp_path_factory.mktemp("model"), torch.bfloat16, **sizes)
    cases = [*STREAMED, *ON_THE_HOST, ZERO3, ACTIVATIONS]
    return Cases(observe, cases, folder, ranks=2, card="h100-pcie", name="NVIDIA H800 PCIe")


@pytest.mark.parametrize("case", STREAMED + ON_THE_HOST)
def test_the_plan_counts_the_offloaded_state_with_its_rounding(seen, case):
    for rank in seen.on_ranks(case):
        assert rank["held"] == pytest.approx(rank["plan"].state, abs=SMALL)


def test_the_plan_bounds_offloaded_activations(seen):
    planned = seen[ACTIVATIONS]["plan"].activations
    assert planned / 2 <= seen[ACTIVATIONS]["held"] <= planned + SMALL


def test_a_checkpoints_copy_is_pinned_without_rounding(seen):
    for case, share in ((ZERO3, 1), (STREAMED[1], 1 / 3)):  # offloaded moments need no pinned copy
        ranks = seen.on_ranks(case)
        assert sum(rank["staged"] for rank in ranks) == pytest.approx(2 * share * ranks[0]["plan"].checkpoint)


@pytest.mark.parametrize("case", STREAMED)
def test_offloaded_moments_travel_once_and_nothing_waits_for_a_window(seen, case):
    step, moments = seen[case]["step"], seen[case]["moments"]
    assert moments > 3 * 8 * WINDOW
    assert (step.pinned_upload_bytes, step.pinned_download_bytes) == pytest.approx((moments, moments), abs=SMALL)
    assert step.pageable_upload_bytes + step.pageable_download_bytes < 100
    assert step.syncs <= (3 if "zero" not in case else 8)  # the norm, and decayed and other weights; DeepSpeed's own


@pytest.mark.parametrize("case", STREAMED[:2])
def test_the_update_borrows_two_windows_of_both_moments(seen, case):
    assert seen[case]["borrowed"] == pytest.approx(2 * 8 * WINDOW, abs=SMALL)


@pytest.mark.parametrize("case", STREAMED + ON_THE_HOST)
def test_an_update_on_the_host_has_the_ranks_share_of_the_cores(seen, case):
    assert seen[case]["threads"] == ({CORES // 2 if case in ON_THE_HOST else 1}, 1)


def test_zero3_reduces_on_its_own_stream_and_steps_in_few_launches(seen):
    assert seen[ZERO3]["reduces aside"]
    assert seen[ZERO3]["step"].launches < 56  # two for each of the adapter's 28 matrices


def test_every_group_has_the_time_limit(seen):
    minutes = seen[ACTIVATIONS]["minutes"]  # the last case: the default and control groups, DeepSpeed's and HSDP's
    assert len(minutes) >= 4 and set(minutes) == {7}


def test_a_rank_has_a_context_on_its_own_card_alone(seen):
    assert [rank["contexts"] for rank in seen.on_ranks(ACTIVATIONS)] == [(0,), (1,)]


def test_an_unlisted_card_is_planned_from_its_properties(seen):
    card = seen[ZERO3]["card"]
    assert card.key == "NVIDIA H800 PCIe"
    assert (card.flops, card.memory_bandwidth, card.interconnect_bandwidth) == pytest.approx(
        (819e12, 2.04e12, 64e9), 0.01
    )


def test_host_memory_that_is_not_there_is_a_clear_error():
    with pytest.raises(UserError, match=r"cannot give a rank 4,194,304\.0 GiB of host memory"):
        host_zeros(2**50, torch.device("cuda"))
