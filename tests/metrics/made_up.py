"""Records of a run that needs no model."""

import json
import random
from dataclasses import replace

from trainer.config import Config
from trainer.metrics import EvalRecord, RankStats, RowLoss, RunInfo, StepRecord

GIB = 2**30
INFO = RunInfo(
    total_steps=100,
    steps_per_epoch=50,
    world_size=2,
    device="cuda",
    device_name="NVIDIA H100 80GB HBM3",
    device_bytes=80 * GIB,
    engine="fsdp",
    kernels={"attention": "flash-attn"},
    settings={"packing.tokens": 8192},
    data={
        "records": 200,
        "epoch_records": 200,
        "rejected_records": 10,
        "truncated_records": 3,
        "sources": [{"name": "a"}],
    },
)


def config_for(folder, **sections):
    return Config.model_validate(
        {"train": {"batch_size": 4}, "run": {"name": "made-up", "dir": str(folder)}, **sections}
    )


def rank(index=0, **changes):
    sizes = {"host_rss": (4 + index) * GIB, "allocated": (40 + index) * GIB, "active": (42 + index) * GIB}
    stats = RankStats(data=0.1, compute=1.5, wait=0.2, optimizer=0.1, reserved=50 * GIB, **sizes)
    return replace(stats, **changes)


def healthy_loss(number):
    return 0.6 + 1.2 * 0.95**number + random.Random(number).gauss(0, 0.04)


def step(number, loss=None, **changes):
    loss = healthy_loss(number) if loss is None else loss
    rows = [RowLoss(f"a.jsonl:{4 * number + i}", "a", 250 * loss, 250) for i in range(4)]
    record = StepRecord(number, loss, 0.5, 1e-4, False, rows, 1000, 4000, 3000, 1978e12, 2.0, [rank(), rank(1)])
    return replace(record, **changes)


def evaluation(number, loss, **changes):
    rows = [RowLoss(f"held.jsonl:{i}", "a", 100 * loss, 100) for i in range(8)]
    ranks = [RankStats(host_rss=GIB, allocated=20 * GIB, active=21 * GIB, reserved=50 * GIB)] * 2
    return replace(EvalRecord(number, loss, rows, 2, 4.0, ranks), **changes)


def read(path):
    """As strictly as a browser would."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(path.read_text(), parse_constant=refuse)
