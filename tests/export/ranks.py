"""On two ranks: trains and saves under each sharded engine, then scores a checkpoint."""

import json

import torch

from tests.export import kit
from trainer.cli.eval import score
from trainer.config import load_config
from trainer.distributed.job import Job

CASES = [(engine, adapter) for engine in ("fsdp", "zero3") for adapter in ("lora", "none")]


def main(base, folder):
    for engine, adapter in CASES:
        name = f"{engine}-{adapter}"
        run = kit.train(base, folder / name, f"parallel={engine}", f"adapter={adapter}")
        if torch.distributed.get_rank() == 0:
            torch.save(run.live, folder / f"{name}.pt")
    overrides = [f"model.path={folder / 'zero3-lora'}", f"data.path={folder / 'data.jsonl'}", f"cache.dir={folder}"]
    metrics = score(load_config([*overrides, "precision=fp32", "parallel=fsdp"]), Job(5))
    (folder / f"score-{torch.distributed.get_rank()}.json").write_text(json.dumps(metrics))
    torch.distributed.destroy_process_group()
