"""A small run, and what its folder holds."""

import json
import math
import random

import torch
import yaml

from trainer.checkpoint.store import find_checkpoint
from trainer.config.compose import validate
from trainer.resources.run_paths import checkpoint_paths

# 22 records, 5 a step: two epochs of 5 steps, the last of each short.
SETTINGS = [
    "precision=fp32",
    "train.batch_size=5",
    "train.epochs=2",
    "optim.lr=0.003",
    "optim.warmup_steps=2",
    "optim.weight_decay=0.1",
    "adapter.rank=3",
    "adapter.alpha=5",
    "eval.every_steps=4",
    "compile=off",
]
TIMELESS = ("step", "loss", "grad_norm", "learning_rate", "eval_loss", "tokens/trainable", "tokens/total")


def write_chats(path, count, seed=0, pairs=False):
    rng = random.Random(seed)

    def text():
        return " ".join(rng.choices(["ash", "elm", "fir", "oak", "yew", "box"], k=rng.randint(1, 6)))

    def row(number):
        question = f"{number} {text()}?"
        if pairs:
            return {"prompt": question, "chosen": text(), "rejected": f"no {text()}"}
        return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": text()}]}

    path.write_text("".join(json.dumps(row(number)) + "\n" for number in range(count)))
    return path


def with_shadows(folder):
    """A working folder whose own modules have the names of ours and of libraries, and do nothing but exit with 0."""
    for name in ("trainer", "torch", "yaml"):
        (folder / f"{name}.py").write_text("raise SystemExit\n")
    return folder


def read_config(path):
    return validate(yaml.safe_load(path.read_bytes()))


def steps_saved(run):
    return sorted(checkpoint_paths(run))


def tensors(run, kinds=("weights", "exp_avg", "exp_avg_sq")):
    """All that the newest checkpoint holds, flat."""
    checkpoint, found = find_checkpoint(run), {}
    for kind in kinds:
        for name, shape in checkpoint.shapes.items():
            found[kind, name] = torch.full((math.prod(shape),), torch.nan)
            checkpoint.fill(found[kind, name], name, 0, kind)
    return found


def state(run):
    return json.loads((run / "trainer_state.json").read_text())


def metrics(run):
    return json.loads((run / "training_metrics.json").read_text())


def history(run):
    return [{key: entry[key] for key in TIMELESS if key in entry} for entry in state(run)["log_history"]]


def assert_identical(run, unbroken):
    assert history(run) == history(unbroken)
    torch.testing.assert_close(tensors(run), tensors(unbroken), rtol=0, atol=0)
    ours, theirs = ([file.read_bytes() for file in sorted(r.glob("final/*.safetensors"))] for r in (run, unbroken))
    assert ours and ours == theirs


def flip_a_weight(checkpoint, name="__0_0.distcp"):
    """Change one bit of one stored number."""
    content = bytearray((checkpoint / name).read_bytes())
    last_values = next(iter(tensors(checkpoint, ["weights"]).values()))[-2:]
    content[content.index(last_values.numpy().tobytes())] ^= 1
    (checkpoint / name).write_bytes(content)
