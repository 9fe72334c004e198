"""How long a save blocks training, against writing the same state synchronously.

    python bench/save.py model.path=HuggingFaceTB/SmolLM2-135M-Instruct adapter=none
    torchrun --nproc-per-node 8 bench/save.py model.path=... adapter=none parallel=fsdp run.dir=/shared/disk

The checkpoints go to a temporary folder in `run.dir`, or in the working directory. `dcp_save` is PyTorch's own
synchronous save of the same tensors, each rank to its own folder, with no checksums and no copy.
"""

import argparse
import json
import shutil
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch.distributed.checkpoint as dcp

from trainer.checkpoint.base_model import BaseModel
from trainer.checkpoint.state import HostSnapshot
from trainer.config import load_config
from trainer.learner.batch import Datum
from trainer.learner.learner import Learner


def measure(learner: Learner, folder: Path, repeats: int, tokens: int) -> dict[str, Any]:
    world, seconds = learner.world, defaultdict(list)
    stage, writers = HostSnapshot(learner, BaseModel.of(learner.config), None), world.aside()
    ids = np.random.default_rng(0).integers(learner.vocabulary, size=(world.size, tokens + 1))
    data = [Datum(row[:-1], row[1:], np.ones(tokens, np.float32)) for row in ids]

    def timed(name: str, action: Callable[[], object]) -> None:
        began = time.perf_counter()
        action()
        seconds[name].append(max(world.gather(time.perf_counter() - began)))

    def step() -> None:
        learner.forward_backward(data)
        learner.optim_step()

    def capture() -> None:
        stage.capture(folder / "checkpoint", {})

    def synchronous() -> None:
        capture()
        stage.write(world)

    def dcp_save() -> None:
        state = {"weights": learner.engine.masters()} | learner.engine.optimizer.state()
        tensors = {f"{kind}/{name}": piece.values for kind in state for name, piece in state[kind].items()}
        dcp.save(tensors, checkpoint_id=folder / "checkpoint" / str(world.rank), no_dist=True)

    def clear() -> None:
        if world.rank == 0:
            shutil.rmtree(folder / "checkpoint")
        world.gather(None)

    step()
    timed("first_blocked", capture)  # this one allocates the buffers
    for _ in range(repeats):
        timed("step", step)
        timed("blocked", capture)
        with ThreadPoolExecutor(1) as thread:
            writing = thread.submit(stage.write, writers)
            timed("step_during_write", step)
        writing.result()
        size = sum(file.stat().st_size for file in (folder / "checkpoint").iterdir())
        world.gather(None)
        clear()
        for name, action in {"synchronous": synchronous, "dcp_save": dcp_save}.items():
            timed(name, action)
            clear()
    medians = {name: median(values) for name, values in seconds.items()}
    shares = {f"blocked/{name}": medians["blocked"] / medians[name] for name in ("synchronous", "dcp_save")}
    return {"engine": learner.engine.name, "ranks": world.size, "bytes": size, "median_seconds": medians} | shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="+")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=256, help="of each rank's step")
    args = parser.parse_intermixed_args()
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    config = load_config(["compile=off", *args.overrides])
    learner = Learner(config)
    with tempfile.TemporaryDirectory(dir=config.run.dir or ".") as name:
        result = measure(learner, Path(learner.world.gather(name)[0]), args.repeats, args.tokens)
    if learner.world.rank == 0:
        print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
