"""The plan against the real CUDA allocator: each experiment at full size, as one rank of its cluster.

    python -m tests.nullgpu -m bench.memory                          # the table in docs/memory.md
    python -m tests.nullgpu -m bench.memory qwen9b_cot --layers 4

It runs on the stand-in GPU, so it needs no other rank, no weights and no network.
"""

import argparse
import gc
import multiprocessing
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from bench.shapes import save_shape
from tests.nullgpu.weightless import weightless_learner
from trainer.config import Config, load_config
from trainer.learner.losses import cross_entropy
from trainer.learner.worst_case import largest_batch
from trainer.model.build import build_scorer, compute_dtype
from trainer.planner import Settings, Workload
from trainer.planner.anatomy import Anatomy
from trainer.planner.cluster import Cluster
from trainer.planner.memory import MemoryModel
from trainer.planner.report import plan
from trainer.utils.gpus import GIB

# name -> (shape, overrides)
CASES = {
    "qwen3b_lora": ("qwen2.5-3b", ["+exp=qwen3b_lora", "plan.gpu=16GB"]),
    "qwen9b_cot": ("qwen3.5-9b", ["+exp=qwen9b_cot", "plan.gpu=24GB"]),
    "qwen9b_cot_h100": ("qwen3.5-9b", ["+exp=qwen9b_cot"]),
    "qwen9b_long": ("qwen3.5-9b", ["+exp=qwen9b_long"]),
    "qwen9b_full": ("qwen3.5-9b", ["+exp=qwen9b_full"]),
    "qwen27b_lora": ("qwen3.5-27b", ["+exp=qwen27b_lora"]),
    "llama70b_lora": ("llama-3.3-70b", ["+exp=llama70b_lora"]),
    "llama70b_qlora": ("llama-3.3-70b", ["+exp=llama70b_qlora"]),
    "llama70b_full": ("llama-3.3-70b", ["+exp=llama70b_full"]),
    "llama70b_full_offload": ("llama-3.3-70b", ["+exp=llama70b_full", "plan.gpus=16", "parallel.offload=optimizer"]),
}


def plan_shape(shape: str, overrides: Sequence[str], folder: Path, **changes: Any) -> tuple[Config, dict[str, Any]]:
    config = load_config([*overrides, f"model.path={save_shape(shape, folder, **changes)}"])
    return config, plan(config, folder, None)


def measure(
    shape: str, overrides: Sequence[str], layers: int | None = None, workload: Workload | None = None
) -> dict[str, Any]:
    """The plan, and the allocator's peak over two micro-batches of the largest size and the update.

    A model cut down to `layers` keeps the settings of the whole one.
    """
    changes = {"num_hidden_layers": layers} if layers else {}
    with tempfile.TemporaryDirectory() as name:
        config, planned = plan_shape(shape, overrides, Path(name))
        anatomy = Anatomy(build_scorer(config, save_shape(shape, Path(name), **changes)), compute_dtype(config))
    model, whole = MemoryModel(config, anatomy, Cluster.planned(config.plan)), Settings(**planned["settings"])
    recompute = whole.recompute * len(anatomy.blocks) // planned["blocks"]
    settings = replace(whole, recompute=recompute, recompute_in_budget=None)
    workload = replace(workload or Workload(config.data.max_length), trains=False)  # so that no trial runs

    gc.collect()
    before = torch.cuda.memory_allocated()
    learner = weightless_learner(shape, [*overrides, f"parallel={whole.engine}"], config.plan.gpus, workload, **changes)
    learner.apply(settings)
    batch = largest_batch(model, settings.tokens, workload)
    for _ in range(2):  # the first compiles, and ZeRO-3 learns what to fetch ahead
        gc.collect()  # the compiler's garbage holds gathered weights
        torch.cuda.reset_peak_memory_stats()
        learner.run(batch, cross_entropy, 1.0)
        learner.optim_step()
    return planned | {
        "settings": asdict(settings),
        "blocks": len(anatomy.blocks),
        "peak_gib": model.peak(settings, workload).total / GIB,
        "measured_gib": (torch.cuda.memory_stats()["active_bytes.all.peak"] - before) / GIB,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--layers", type=int, help="cut the models down, for a quick look")
    args = parser.parse_args()
    print("| Case | GPUs | Tokens | Engine | Recomputed | Measured | Planned | Error | Limit |")
    print("|---|---|---|---|---|---|---|---|---|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as apart:
        # Offloaded moments are really allocated, which takes 33 GiB of this machine.
        for name in args.cases or [name for name in CASES if not name.endswith("offload")]:
            row = apart.submit(measure, *CASES[name], args.layers).result()
            settings, measured, planned = row["settings"], row["measured_gib"], row["peak_gib"]
            notes = ", offloaded" * settings["offload_activations"] + ", but not attention" * settings["keep_attention"]
            print(
                f"| {name} | {row['gpus']} x {row['gpu']} | {row['largest_micro_batch']:,} | {settings['engine']} "
                f"| {settings['recompute']} of {row['blocks']}{notes} "
                f"| {measured:.1f} | {planned:.1f} | {planned / measured - 1:+.1%} | {row['limit_gib']:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
