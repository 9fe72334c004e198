"""A learner joined to its data: one step or one evaluation in, one record out."""

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict

import torch

from trainer.config.schema import OptimConfig
from trainer.data import Corpus, Steps
from trainer.data.steps import eval_batches
from trainer.learner.learner import Learner, Output
from trainer.metrics import EvalRecord, RankStats, RowLoss, RunInfo, StepRecord
from trainer.planner import Workload
from trainer.training.meters import MemoryMeter
from trainer.training.task import StepSource, Task

SAMPLED_STEPS = 16  # the first so many steps show how much the samples share


def workload(corpus: Corpus, steps: Steps) -> Workload:
    summary = corpus.summary
    step_tokens = max(steps.epoch_tokens // steps.per_epoch, 1)
    first = (steps.records(step + 1) for step in range(min(steps.per_epoch, SAMPLED_STEPS)))
    return Workload(
        longest=max(summary["longest"], summary["eval"]["longest"]),
        step_tokens=step_tokens,
        run_tokens=step_tokens * steps.total,
        typical=summary["tokens"] // summary["samples"],
        trained=summary["targets"] / summary["tokens"],
    ).with_sharing([sample.tokens for record in records for sample in record.samples] for records in first)


class Run:
    def __init__(self, task: Task, source: StepSource, corpus: Corpus, steps: Steps) -> None:
        self.task, self.learner, self.corpus, self.steps = task, task.learner, corpus, steps
        self._source, self._memory = source, MemoryMeter(self.learner.world.device)

    def step(self, step: int) -> StepRecord:
        began, learner = time.perf_counter(), self.learner
        work = self._source(step)
        packed = time.perf_counter()

        count, rate = sum(work.counts), learning_rate(learner.config.optim, step, self.steps.total)
        output = learner.run(work.batch, self.task.objective.loss, scale=1 / count)
        computed = time.perf_counter()
        update = learner.optim_step(rate)
        learner.world.synchronize()

        times = packed - began, output.compute_seconds, output.wait_seconds, time.perf_counter() - computed
        ours = (
            RankStats(*times, **self._memory.read()),
            *_work_done(learner, output),
            time.perf_counter() - began,
        )
        ranks, tokens, flops, seconds = zip(*learner.world.gather(ours), strict=True)
        return StepRecord(
            step=step,
            loss=float(output.losses.sum()) / count,
            grad_norm=update["grad_norm:mean"],
            learning_rate=rate,
            skipped=not update["update_successful:mean"],
            rows=work.rows(output),
            targets=len(output.flat),
            tokens=sum(len(sample.tokens) for record in work.records for sample in record.samples),
            computed=sum(tokens),
            flops=sum(flops),
            seconds=max(seconds),
            ranks=list(ranks),
            extra={name: total / count for name, total in self.task.objective.metrics(output).items()},
        )

    def info(self) -> RunInfo:
        learner, device = self.learner, self.learner.world.device
        gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
        return RunInfo(
            total_steps=self.steps.total,
            steps_per_epoch=self.steps.per_epoch,
            world_size=learner.world.size,
            device=device.type,
            device_name=gpu.name if gpu else "cpu",
            device_bytes=gpu.total_memory if gpu else None,
            engine=learner.engine.name,
            kernels=learner.kernels_in_use,
            settings=asdict(learner.settings) | {"packing": learner.packer.mode, "compiled": learner.compiled},
            data=self.corpus.summary | {"epoch_records": self.steps.epoch_records},
        )


def evaluate(
    task: Task, corpus: Corpus, step: int, interrupted: Callable[[], bool] = lambda: False
) -> EvalRecord | None:
    """Score the held-out records. `interrupted` must agree on all ranks; if it turns true, the result is None."""
    began, learner = time.perf_counter(), task.learner
    memory = MemoryMeter(learner.world.device)
    rows: list[RowLoss] = []
    sums: Counter[str] = Counter()
    micro_batches, compute, wait = 0, 0.0, 0.0
    for indices in eval_batches(learner.config, corpus):
        if interrupted():
            return None
        work = task.pack([corpus.eval[i] for i in indices], "eval")
        output = learner.run(work.batch, task.objective.loss, scale=None)
        rows += work.rows(output)
        sums.update(task.objective.metrics(output))
        micro_batches += len(work.batch.micro_batches)
        compute, wait = compute + output.compute_seconds, wait + output.wait_seconds
    count = sum(row.count for row in rows)
    return EvalRecord(
        step=step,
        loss=sum(row.loss for row in rows) / count,
        rows=rows,
        micro_batches=micro_batches,
        seconds=time.perf_counter() - began,
        ranks=learner.world.gather(RankStats(compute=compute, wait=wait, **memory.read())),
        extra={name: total / count for name, total in sums.items()},
    )


def _work_done(learner: Learner, output: Output) -> tuple[int, float]:
    """This rank's computed tokens and FLOPs, fillers aside."""
    forests = [micro.forest for micro in output.batch.micro_batches if len(micro.index)]
    return sum(len(forest.tokens) for forest in forests), sum(map(learner.flops.of, forests))


def learning_rate(optim: OptimConfig, step: int, total: int) -> float:
    """Of `step`, counted from 1. As in Transformers, with a warm-up the first step's is 0."""
    done = step - 1
    if done < optim.warmup_steps:
        return optim.lr * done / optim.warmup_steps
    if optim.schedule == "constant":
        return optim.lr
    decay_from = optim.warmup_steps
    if optim.schedule == "wsd":
        decay_from = max(decay_from, total - math.ceil(optim.decay_fraction * total))
    progress = max(done - decay_from, 0) / max(total - decay_from, 1)
    return optim.lr * ((1 + math.cos(math.pi * progress)) / 2 if optim.schedule == "cosine" else 1 - progress)
