"""Times LoRA steps of a large model with random weights, on one GPU.

pip install ".[flash,bench]"
python -m bench.throughput                                    # the suite, a process for each row
python -m bench.throughput --shape llama-3-8b precision=fp8   # one row; any overrides may follow
python -m bench.throughput --shape llama-3-8b --peer trl --switches liger --rows 1 2
python -m bench.throughput --shape llama-3-8b --workload rollouts --data DIR train.batch_size=80

With no --workload, samples are random tokens that share nothing, and all are targets. A workload's text is tokenized
by model.path, which is SmolLM2 unless given.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import numpy as np
import torch

from bench.comparison.runs import PEERS
from bench.comparison.workloads import SMOL, WORKLOADS, arrange, peer_rows
from bench.peers.job import IGNORED, Job, Options, Row
from bench.shapes import SHAPES, RandomWeights, save_shape
from trainer.config import Config, load_config
from trainer.data import Steps, load_corpus
from trainer.distributed import job
from trainer.learner.batch import Datum
from trainer.learner.learner import Learner
from trainer.model.build import build_scorer
from trainer.planner import Workload
from trainer.resources.environment import configure
from trainer.training.step import workload

WARM_UP = 2
SUITE = [
    "--shape llama-3-8b",
    "--shape llama-3-8b precision=fp8",
    "--shape qwen3.5-9b",
    *(
        f"--shape {shape} --peer {peer} --rows 1 2"
        for shape in ("llama-3-8b", "qwen3.5-9b")
        for peer in ("plain --switches compiled", "trl", "trl --switches liger")
    ),
]


def random_steps(args: argparse.Namespace) -> tuple[list[list[Row]], Workload]:
    size = WARM_UP + args.steps, args.samples, args.tokens
    steps = np.random.default_rng(0).integers(1, SHAPES[args.shape]["vocab_size"], size)
    steps[:, :, 0] = np.arange(1, args.samples + 1)  # no common prefix, even by chance
    rows = [[{"input_ids": ids, "labels": [IGNORED, *ids[1:]]} for ids in step] for step in steps.tolist()]
    return rows, Workload(args.tokens, steps[0].size)


def stored_steps(config: Config, count: int) -> tuple[list[list[Row]], Workload]:
    corpus = load_corpus(config)
    steps = Steps(corpus, config)
    return [peer_rows(steps.records(step + 1), dpo=False) for step in range(count)], workload(corpus, steps)


def espalier(folder: Path, steps: list[list[Row]], expected: Workload, config: Config) -> tuple[list[float], str]:
    """Each step's seconds, packing included, and the settings."""
    world = job.Job(config.parallel.timeout_minutes).connect()
    learner = Learner(config, world, expected, (build_scorer(config, folder), RandomWeights(world.device)))
    seconds = []
    for rows in steps:
        arrays = [(np.array(row["input_ids"]), np.array(row["labels"])) for row in rows]
        data = [Datum(ids[:-1], ids[1:], labels[1:] != IGNORED) for ids, labels in arrays]
        began = time.perf_counter()
        learner.forward_backward(data, scale=1 / sum(len(ids) for ids, _ in arrays))
        if not learner.optim_step()["update_successful:mean"]:
            raise SystemExit("The gradient is not finite, so this timing would mean nothing.")
        world.synchronize()
        seconds.append(time.perf_counter() - began)
    return seconds, " ".join(learner.describe())


def peer(folder: Path, steps: list[list[Row]], config: Config, args: argparse.Namespace) -> list[dict[str, float]]:
    """Takes the steps at each micro-batch size in turn, until memory runs out. Returns each step's record."""
    lora = {"r": config.adapter.rank, "lora_alpha": config.adapter.alpha, "target_modules": "all-linear"}
    options = Options(**dict.fromkeys(args.switches, True))
    arranged = [arrange(rows, 1, size) for size in args.rows for rows in steps]
    with suppress(torch.OutOfMemoryError):
        run = Job(str(folder), str(folder), lora, None, config.optim.lr, options, arranged, random=True)
        import_module(f"bench.peers.{PEERS[args.peer]}").main(run)
    return [json.loads(line) for file in folder.glob("rank0.jsonl") for line in file.read_bytes().splitlines()]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("overrides", nargs="*")
    add("--shape", choices=SHAPES)
    add("--layers", type=int, help="fewer than the real model's")
    add("--peer", choices=("plain", "trl"), help="in place of Espalier")
    add("--switches", nargs="+", default=[], choices=("compiled", "liger", "flash", "packed", "rounded", "recompute"))
    add("--rows", type=int, nargs="+", default=[1], help="a peer's micro-batch sizes, in rising order")
    add("--workload", choices=("cot", "rollouts", "agent"))
    add("--data", type=Path, default=Path(), metavar="DIR", help="holds the workload's file")
    add("--tokens", type=int, default=4096, help="in a random sample")
    add("--samples", type=int, default=4, help="random ones in a step")
    add("--steps", type=int, default=5, help=f"timed, after {WARM_UP} that are not")
    return parser.parse_intermixed_args()


def main() -> None:
    args = arguments()
    if args.shape is None:
        # One GPU, because TRL refuses to see several from one process.
        env = os.environ | {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
        command = [sys.executable, "-m", "bench.throughput", *sys.argv[1:]]
        sys.exit(any([subprocess.run([*command, *row.split()], env=env).returncode for row in SUITE]))  # noqa: C419

    data = WORKLOADS[args.workload].settings(args.data) if args.workload else []
    config = load_config([f"model.path={SMOL}", *data, *args.overrides])
    configure(config)  # the peers get the same allocator settings and caches
    steps, expected = stored_steps(config, WARM_UP + args.steps) if args.workload else random_steps(args)
    tokens = sum(len(row["input_ids"]) for rows in steps[WARM_UP:] for row in rows)

    def report(seconds: list[float], gib: float | None, settings: str) -> None:
        where = f"{torch.cuda.get_device_name()}, peak {gib:.1f} GiB" if gib else "CPU"
        speed = tokens / sum(seconds[WARM_UP:])
        print(f"{args.shape}, {args.workload or 'random'}: {speed:,.0f} tokens/s ({where}). {settings}", flush=True)

    with tempfile.TemporaryDirectory() as name:
        folder = save_shape(args.shape, Path(name), **({"num_hidden_layers": args.layers} if args.layers else {}))
        if not args.peer:
            seconds, settings = espalier(folder, steps, expected, config)
            return report(seconds, torch.cuda.max_memory_allocated() / 2**30, settings)
        records = peer(folder, steps, config, args)
    for number, size in enumerate(args.rows):
        settings = f"{', '.join([args.peer, *args.switches])}; micro-batches of {size}."
        if len(own := records[number * len(steps) :][: len(steps)]) < len(steps):
            return print(f"{args.shape}: out of memory. {settings}")
        report([record["seconds"] for record in own], own[-1]["device_gib"], settings)


if __name__ == "__main__":
    main()
