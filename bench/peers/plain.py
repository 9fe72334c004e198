"""A plain Transformers + PEFT loop: python -m bench.peers.plain JOB.json"""

import os
import sys
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from peft.helpers import disable_input_dtype_casting
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence

from bench.peers.job import IGNORED, Job, Options, Recorder, Row
from bench.peers.stock import load_model

DEVICE = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")


def collate(rows: list[Row], options: Options) -> tuple[dict[str, Tensor], Tensor]:
    """The model's inputs, and labels [rows, length]. Padding is on the right, where causal layers need no mask."""

    def join(lists: list[list[int]], fill: int) -> Tensor:
        parts = [torch.tensor(each) for each in lists]
        whole = torch.cat(parts)[None] if options.packed else pad_sequence(parts, True, fill)
        return F.pad(whole, (0, -whole.shape[1] % (options.multiple or 1)), value=fill).to(DEVICE)

    inputs = {"input_ids": join([row["input_ids"] for row in rows], 0)}
    if options.packed:
        inputs["position_ids"] = join([list(range(len(row["input_ids"]))) for row in rows], 0)
    return inputs, join([[*row["labels"][1:], IGNORED] for row in rows], IGNORED)


def losses(model: Any, rows: list[Row], options: Options) -> Tensor:
    """[rows], or [1] if packed: summed cross-entropy. The head runs only where some row has a target."""
    inputs, labels = collate(rows, options)
    kept = (labels != IGNORED).any(0).nonzero()[:, 0]
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=options.autocast):
        logits = model(**inputs, logits_to_keep=kept, use_cache=False).logits
    each = F.cross_entropy(logits.flatten(0, 1).float(), labels[:, kept].flatten(), reduction="none")
    return each.view(len(labels), -1).sum(1)


def margins(model: Any, pairs: list[Row], options: Options) -> Tensor:
    """[pairs]: the chosen answer's log-probability less the rejected one's."""
    rows = [
        {"input_ids": pair["prompt_ids"] + pair[side], "labels": [IGNORED] * len(pair["prompt_ids"]) + pair[side]}
        for side in ("chosen_ids", "rejected_ids")
        for pair in pairs
    ]
    chosen, rejected = losses(model, rows, options).chunk(2)
    return rejected - chosen


def distribute(model: Any, options: Options) -> Any:
    dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo")
    if not options.fsdp:
        return DistributedDataParallel(model, gradient_as_bucket_view=True)
    policy = MixedPrecisionPolicy(None if options.fp32 else torch.bfloat16, torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mp_policy=policy, reshard_after_forward=False)
    return model


def train(job: Job, model: Any) -> None:
    options, weights = job.options, [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, job.lr, weight_decay=0, fused=True)
    if job.beta:
        with torch.no_grad():
            reference = [margins(model, micro, options) for step in job.steps for micro in step[job.rank]]
    recorder = Recorder(job)
    for step in job.steps:
        rows = [row for share in step for micro in share for row in micro]
        count = len(rows) if job.beta else sum(len(row["labels"]) - row["labels"].count(IGNORED) for row in rows)
        total = torch.zeros((), device=DEVICE)
        for micro in step[job.rank]:
            last = micro is step[job.rank][-1]
            if options.fsdp:
                model.set_requires_gradient_sync(last)
                model.set_reshard_after_backward(last)
            with model.no_sync() if isinstance(model, DistributedDataParallel) and not last else nullcontext():
                if job.beta:
                    loss = -F.logsigmoid(job.beta * (margins(model, micro, options) - reference.pop(0))).sum()
                else:
                    loss = losses(model, micro, options).sum()
                (loss * job.ranks / count).backward()
            total += loss.detach()
        norm = torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if job.ranks > 1:
            dist.all_reduce(total)
        recorder.step(total.item() / count, norm.item())


def main(job: Job) -> None:
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    model = load_model(job).to(DEVICE).train()
    with disable_input_dtype_casting(model, job.options.autocast):  # autocast would only undo PEFT's cast to fp32
        train(job, distribute(model, job.options) if job.ranks > 1 else model)
    if job.ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main(Job.read(sys.argv[1]))
