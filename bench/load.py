"""How much each rank's private memory grows while a model is loaded and sharded, on CPU ranks, and how long
the loading takes beside the hashing of the model's every byte.

    python -m bench.load                    # a random 4.5 GB model on 4 ranks
    python -m bench.load --model FOLDER parallel=zero3

Private memory is the kernel's count of a process's anonymous pages, read every millisecond. The pages of a
mapped weight file belong to the page cache, which all ranks share and the kernel can drop.
"""

import argparse
import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file

from bench.shapes import save_shape
from trainer.checkpoint.base_model import BaseModel
from trainer.config import Config, load_config
from trainer.distributed.job import Job, World
from trainer.learner.learner import Learner
from trainer.model.skeleton import build_skeleton, read_text_config
from trainer.planner import Workload
from trainer.utils.digests import SETTLED_SECONDS


def write_model(folder: Path, shape: str, **changes: int) -> None:
    """Random bf16 weights, one file for each, so that writing holds little."""
    lm = build_skeleton(read_text_config(save_shape(shape, folder, **changes)), torch.bfloat16)
    files = {name: f"{name}.safetensors" for name, _ in lm.named_parameters()}
    for name, parameter in lm.named_parameters():
        row = torch.randn(parameter.shape[-1], dtype=torch.bfloat16)
        save_file({name: row.expand(parameter.shape).contiguous()}, folder / files[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def private_bytes() -> int:
    sizes = re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * sum(map(int, sizes))


def growth(action: Callable[[], object]) -> int:
    """The most that private memory rose during an action."""
    readings, done = [private_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.001):
            readings.append(private_bytes())

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    held = action()
    readings.append(private_bytes())
    done.set()
    watcher.join()
    del held
    return max(readings) - readings[0]


def seconds(world: World, action: Callable[[], object]) -> float:
    """From when all ranks begin until the last has ended."""
    world.gather(None)
    began = time.perf_counter()
    action()
    return round(max(world.gather(time.perf_counter() - began)), 3)


def timings(config: Config, world: World) -> dict[str, float]:
    """The files are in the page cache by now, which is where hashing weighs the most."""
    time.sleep(SETTLED_SECONDS)  # a file that was written just now is not remembered
    with tempfile.TemporaryDirectory() as empty:
        fresh = config.model_copy(deep=True)
        fresh.cache.dir = world.gather(empty)[0]
        first, again = (seconds(world, lambda: BaseModel.of(fresh, world)) for _ in range(2))
    loading = seconds(world, lambda: Learner(config, world, Workload(128)))
    return {"loading_s": loading, "hashing_s": first, "hashing_remembered_s": again}


def on_rank(folder: Path, overrides: list[str]) -> None:
    config = load_config([f"model.path={folder}", "parallel=fsdp", "compile=off", *overrides])
    world = Job(config.parallel.timeout_minutes).connect()
    importlib.import_module(
        "trainer.engines.deepspeed" if config.parallel.name.startswith("zero") else "trainer.engines.fsdp"
    )
    grown = world.gather(growth(lambda: Learner(config, world, Workload(128))))
    times = timings(config, world)
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    if world.rank == 0:
        shares = [round(each / size, 3) for each in grown]
        print(json.dumps({"engine": config.parallel.name, "model_gb": round(size / 1e9, 2), "growth": shares} | times))
    torch.distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--model", type=Path, help="a model folder, instead of a random model")
    parser.add_argument("--layers", type=int, default=25, help="of the random model, which has Qwen2.5-3B's widths")
    parser.add_argument("--ranks", type=int, default=4)
    args = parser.parse_intermixed_args()
    if "RANK" in os.environ:
        on_rank(args.model, args.overrides)
        return
    with tempfile.TemporaryDirectory() as scratch:
        if not args.model:
            write_model(Path(scratch), "qwen2.5-3b", num_hidden_layers=args.layers)
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        rank = ["-m", "bench.load", f"--model={args.model or scratch}", *args.overrides]
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        subprocess.run([*torchrun, f"--nproc-per-node={args.ranks}", *rank], env=environment, check=True)


if __name__ == "__main__":
    main()
