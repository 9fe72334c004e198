"""What each rank runs for test_ranks.py."""

import gc
import json
import sys
from dataclasses import asdict
from pathlib import Path

import torch
from torch.distributed._tools.mem_tracker import MemTracker

from tests.planner.meters import Allocator, Small, cpus
from trainer.distributed.job import Job
from trainer.learner.trial import fit
from trainer.planner import Workload

WIDE = {"hidden_size": 480, "intermediate_size": 1280, "num_hidden_layers": 4}


class Totals(MemTracker):
    """Without the figures by module, which allow only one micro-batch and no frozen weights."""

    def _pre_fw_hook(self, *_): ...

    _post_fw_hook = _pre_bw_hook = _post_bw_hook = _pre_fw_hook


def ratio(world, *overrides):
    """Planned over tracked. Gloo frees in threads that the profiler misses, so the tracker of tensors is used."""
    small = Small("llama", ["packing.tokens=96", *overrides], Workload(96), world, **WIDE)
    small.model.workspace = False
    with Totals() as tracker:
        settings = small.step()
    gc.collect()
    return (
        small.model.peak(settings, small.workload).total / tracker.get_tracker_snapshot("peak")[world.device]["Total"]
    )


def back_off(world):
    """Only rank 1 has less room than planned."""
    small, allocator = Small("llama", ["parallel=ddp", "packing.tokens=256"], Workload(256), world), Allocator()
    allocator.peak(lambda: (small.learner(), torch.empty(2**21 * world.rank, dtype=torch.uint8)))
    learner, _held = allocator.result
    planned = small.model.peak(learner.settings, small.workload).total
    fit(learner, small.workload, allocator.peak, cpus(1.03 * planned / cpus(1e9).limit * 1e9, world.size))
    return world.gather(asdict(learner.settings))


ENGINES = [
    f"parallel={engine} adapter={adapter}"
    for engine in ("fsdp", "zero1", "zero2", "zero3")
    for adapter in ("lora", "none")
]

if __name__ == "__main__":
    world = Job(timeout_minutes=1).connect()
    results = {"back_off": back_off(world)} | {case: ratio(world, *case.split()) for case in ENGINES}
    if world.rank == 0:
        Path(sys.argv[1]).write_text(json.dumps(results))
