"""Each experiment's real model, sharding and step code at full size, as one rank of its cluster, on fake tensors.

    python -m bench.memory                          # the table in docs/memory.md
    python -m bench.memory qwen9b_cot --layers 4

PyTorch's MemTracker follows the tensors. It cannot see inside the opaque operators, so it is held against
the plan without its workspace. The run needs no other rank, no weights and no network.
"""

import argparse
import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from bench.shapes import save_shape
from trainer.config import Config, load_config
from trainer.distributed import World
from trainer.kernels.head import BLOCK_LOGITS
from trainer.learner import Learner
from trainer.model.build import build_scorer, compute_dtype
from trainer.objectives import cross_entropy
from trainer.planner import Settings, Workload
from trainer.planner.anatomy import Anatomy
from trainer.planner.cluster import Cluster
from trainer.planner.largest import largest_batch
from trainer.planner.memory import GIB, MemoryModel
from trainer.planner.report import plan

T = TypeVar("T")
CPU = torch.device("cpu")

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


class _Alone(World):
    def gather(self, value: T) -> list[T]:
        return [value] * self.size


class _NoWeights:
    def read(self, name: str, start: int, stop: int) -> Tensor:
        return torch.empty(stop - start, dtype=torch.bfloat16)


class Totals(MemTracker):
    """Without the figures by module, which allow only one micro-batch and no frozen weights."""

    def _pre_fw_hook(self, *_: Any) -> None: ...

    _post_fw_hook = _pre_bw_hook = _post_bw_hook = _pre_fw_hook  # type: ignore[assignment]


def _offload(pin_memory: bool) -> Any:
    """The CPU plays the GPU, so the meta device plays the host."""
    return torch.autograd.graph.saved_tensors_hooks(
        lambda x: torch.empty_like(x, device="meta"), lambda x: torch.empty_like(x, device="cpu")
    )


@contextmanager
def _pretend_cluster(cluster: Cluster) -> Iterator[World]:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=cluster.ranks)
    try:
        with (
            mock.patch.dict(os.environ, LOCAL_WORLD_SIZE=str(cluster.per_node)),
            mock.patch.dict(BLOCK_LOGITS, cpu=BLOCK_LOGITS["cuda"]),
            mock.patch("torch.autograd.graph.save_on_cpu", _offload),
            mock.patch("trainer.engines.fsdp.init_device_mesh", unset_fake_temporarily()(init_device_mesh)),
            mock.patch("weakref.getweakrefs", lambda _: []),  # fake tensors have some, which swap_tensors refuses
            # The two reads of values: the targets' columns, and the gradient's norm.
            mock.patch.object(Tensor, "numpy", lambda x: np.zeros(x.shape, str(x.dtype).removeprefix("torch."))),
            mock.patch.object(FakeTensor, "item", lambda _: 4.0),
        ):
            yield _Alone(0, cluster.ranks, CPU)
    finally:
        dist.destroy_process_group()


def tracked_peak(config: Config, settings: Settings) -> int:
    """Bytes, over loading, two micro-batches of the largest size and the update."""
    config, workload = config.model_copy(update={"compile": "off"}), Workload(config.data.max_length)
    scorer = build_scorer(config, Path(config.model_path))
    model = MemoryModel(config, Anatomy(scorer, compute_dtype(config)), Cluster.planned(config.plan))
    batch = largest_batch(model, settings.tokens, workload)
    with _pretend_cluster(model.cluster) as world, mock.patch("trainer.learner.choose_settings") as choose:
        choose.return_value = settings
        warnings.filterwarnings("ignore", "The module hierarchy tracking")  # only the totals are used
        with FakeTensorMode(allow_non_fake_inputs=True), Totals() as tracker:
            learner = Learner(config, world, workload, (scorer, _NoWeights()))
            learner.run(batch, cross_entropy, 1.0)
            learner.optim_step()
            moments = learner.engine.optimizer.state().values() if config.parallel.offload == "optimizer" else ()
            on_host = sum(piece.values.nbytes for pieces in moments for piece in pieces.values())
    return tracker.get_tracker_snapshot("peak")[CPU]["Total"] - on_host


def plan_shape(shape: str, overrides: Sequence[str], folder: Path, **changes: Any) -> tuple[Config, dict[str, Any]]:
    config = load_config([*overrides, f"model.path={save_shape(shape, folder, **changes)}"])
    return config, plan(config, folder, None)


def measure(shape: str, overrides: Sequence[str], layers: int | None = None) -> dict[str, Any]:
    """The plan, and `tracked_gib`. A model cut down to `layers` keeps the settings of the whole one."""
    with tempfile.TemporaryDirectory() as folder:
        config, planned = plan_shape(shape, overrides, Path(folder))
        if layers:
            whole = Settings(**planned["settings"])
            by_hand = [
                f"parallel={whole.engine}",
                f"packing.tokens={whole.tokens}",
                f"parallel.recompute={whole.recompute * layers // planned['blocks']}",
                f"parallel.offload_activations={whole.offload_activations}",
            ]
            config, planned = plan_shape(shape, [*overrides, *by_hand], Path(folder), num_hidden_layers=layers)
        return planned | {"tracked_gib": tracked_peak(config, Settings(**planned["settings"])) / GIB}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--layers", type=int, help="cut the models down, for a quick look")
    args = parser.parse_args()
    print("| Case | GPUs | Tokens | Engine | Recomputed | Tracked | Planned | Error | With workspace | Limit |")
    print("|---|---|---|---|---|---|---|---|---|---|")
    for name in args.cases or CASES:
        row = measure(*CASES[name], args.layers)
        settings, tracked, planned = row["settings"], row["tracked_gib"], row["peak_without_workspace_gib"]
        print(
            f"| {name} | {row['gpus']} x {row['gpu']} | {row['largest_micro_batch']:,} | {settings['engine']} "
            f"| {settings['recompute']} of {row['blocks']}{', offloaded' * settings['offload_activations']} "
            f"| {tracked:.1f} | {planned:.1f} | {planned / tracked - 1:+.1%} "
            f"| {row['peak_gib']:.1f} | {row['limit_gib']:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
