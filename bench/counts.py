"""Counts a GPU's work at full size and with default settings, beside a plain Transformers + PEFT loop.

    python -m tests.nullgpu -m bench.counts            # the table in docs/performance.md
    python -m tests.nullgpu -m bench.counts llama70b_lora

It runs on the stand-in GPU, which computes nothing: these are counts, not speeds.
"""

import argparse
import gc
import multiprocessing
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import peft
import torch
import transformers
from torch._dynamo.utils import counters

from bench.shapes import shape_config
from bench.traffic import compiled_bytes, delta_copy_bytes
from tests.nullgpu import counts, measure
from tests.nullgpu.weightless import weightless_learner
from trainer.config import load_config
from trainer.learner.batch import Datum
from trainer.learner.learner import Learner
from trainer.learner.losses import cross_entropy
from trainer.planner import Workload
from trainer.resources.environment import configure

Figures = dict[str, float | str]
HEADER = 3  # tokens that all chats begin with
STEPS = 4  # the first warms up, and of the others the one with the most launches is reported


@dataclass(frozen=True)
class Job:
    """Every token is a target. Lengths are log-normal around `typical`, or all `longest` with nothing shared."""

    shape: str
    overrides: tuple[str, ...]
    ranks: int
    longest: int
    typical: int | None = None

    def steps(self) -> Iterator[list[np.ndarray]]:
        generator, size = np.random.default_rng(0), load_config(self.overrides).train.batch_size
        while True:
            if self.typical is None:
                yield [np.full(self.longest, number, np.int32) for number in range(size)]
                continue
            lengths = (self.typical * generator.lognormal(-0.12, 0.5, size)).astype(int).clip(1, self.longest - HEADER)
            yield [
                np.concatenate([np.arange(HEADER), generator.integers(1000, size=n)], dtype=np.int32) for n in lengths
            ]

    def workload(self) -> Workload:
        steps = [step for step, _ in zip(self.steps(), range(16), strict=False)]
        tokens = sum(len(sample) for step in steps for sample in step) // len(steps)
        return Workload(self.longest, tokens, 50 * tokens, self.typical).with_sharing(steps)


def espalier(job: Job, *more: str, **changes: int) -> Figures:
    """`changes` go into the model's config."""
    with tempfile.TemporaryDirectory() as cache:
        overrides = [*job.overrides, *more, f"cache.dir={cache}"]
        start = partial(weightless_learner, job.shape, overrides, job.ranks, job.workload(), **changes)
        before = counts()
        learner = start()
        first = counts() - before
        figures = _worst_step(job, partial(_our_step, learner)) | {"settings": learner.describe()[2]}
        del learner
        gc.collect()
        again = measure(start)
    return figures | {"start-up TFLOP": first.matmul_flops / 1e12, "requeue TFLOP": again.matmul_flops / 1e12}


def _our_step(learner: Learner, samples: list[np.ndarray]) -> Figures:
    batch = learner.pack([Datum(sample, np.roll(sample, -1)) for sample in samples])
    forests, graphs = [micro.forest for micro in batch.micro_batches], counters["stats"]["unique_graphs"]
    with compiled_bytes() as moved:
        figures = _count(lambda: (learner.run(batch, cross_entropy, 1.0), learner.optim_step()))
    tokens, targets = (sum(len(getattr(forest, part)) for forest in forests) for part in ("tokens", "nodes"))
    figures |= {"tokens": tokens, "micro-batches": len(forests), "compiled kernels' GB": sum(moved) / 1e9}
    figures["compilations"] = counters["stats"]["unique_graphs"] - graphs
    if "delta" in learner.kernels_in_use:
        return figures | {"DeltaNet's copies, kB a token": delta_copy_bytes(learner, forests[0]) / 1e3}
    needed = (tokens * learner.flops.token + targets * learner.flops.target) / 1e12
    return figures | {"recomputed, %": 100 * (float(figures["matmul TFLOP"]) / needed - 1)}


def plain(job: Job, recompute: bool = False) -> Figures:
    """One rank's share of the samples, one at a time, so with no padding. Nothing is compiled."""
    configure(load_config())
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(shape_config(job.shape), dtype=torch.bfloat16)
    if recompute:
        model.gradient_checkpointing_enable()
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, fused=True)

    def step(samples: list[np.ndarray]) -> None:
        for sample in samples:
            ids = torch.from_numpy(sample).long().pin_memory().cuda(non_blocking=True)[None]
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    def counted(samples: list[np.ndarray]) -> Figures:
        ours = samples[:: job.ranks]
        return _count(partial(step, ours)) | {"tokens": sum(map(len, ours)), "micro-batches": len(ours)}

    return _worst_step(job, counted)


def _count(step: Callable[[], object]) -> Figures:
    torch.cuda.reset_peak_memory_stats()
    work = measure(step)
    peak = torch.cuda.memory_stats()["active_bytes.all.peak"] / 2**30
    flops = {"matmul TFLOP": work.matmul_flops / 1e12, "of which in FP8": work.fp8_flops / 1e12}
    return {"launches": work.launches, "syncs": work.syncs, "peak GiB": peak, **flops}


def _worst_step(job: Job, step: Callable[[list[np.ndarray]], Figures]) -> Figures:
    _, *steps = (step(samples) for samples, _ in zip(job.steps(), range(STEPS), strict=False))
    return max(steps, key=lambda figures: figures["launches"])


COT = Job("qwen3.5-9b", ("+exp=qwen9b_cot",), ranks=8, longest=4096, typical=1050)
LLAMA = Job("llama-3-8b", ("train.batch_size=2",), ranks=1, longest=4096)
LARGE = Job("llama-3.3-70b", ("+exp=llama70b_lora",), ranks=4, longest=16384, typical=1050)
ROWS: dict[str, Callable[[], Figures]] = {
    "qwen9b_cot": partial(espalier, COT),
    "qwen9b_cot_fp8": partial(espalier, COT, "precision=fp8"),
    "qwen9b_cot_plain": partial(plain, COT),
    "llama8b": partial(espalier, LLAMA),
    "llama8b_plain": partial(plain, LLAMA),
    "llama8b_recomputed": partial(espalier, LLAMA, "parallel.recompute=all"),
    "llama8b_recomputed_plain": partial(plain, LLAMA, recompute=True),
    "llama70b_lora": partial(espalier, LARGE),
    "llama70b_lora_long": partial(espalier, Job(LARGE.shape, LARGE.overrides, LARGE.ranks, LARGE.longest, 4000)),
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    names = parser.parse_args(argv).rows or list(ROWS)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as apart:
        for name in names:
            figures = apart.submit(ROWS[name]).result()
            shown = (
                f"{key}: {value:,.1f}" if isinstance(value, float) else f"{key}: {value}"
                for key, value in figures.items()
            )
            print(name, *shown, sep="\n  ", flush=True)


if __name__ == "__main__":
    main()
