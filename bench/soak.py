"""Kills a run with SIGKILL at random moments, and checks that it still ends in an unbroken run's bytes.

    python -m bench.soak --kills 50 --ranks 2                        a tiny random model
    python -m bench.soak --kills 10 model.path=... data.path=...     any overrides, on CPU ranks

Every step is saved and one checkpoint is kept, so most of a job's life is spent with a save under way.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.launching import start_training, train
from trainer.checkpoint.store import find_checkpoint
from trainer.utils.files import DRAFTS

SAVING = ["checkpoint.every_steps=1", "checkpoint.keep=1"]
TINY = "train.batch_size=4 train.epochs=10 data.eval_fraction=0.1 eval.every_steps=10 adapter.dropout=0.1 parallel=fsdp"


def outcome(run: Path) -> tuple[object, ...]:
    """The exported weights, the last checkpoint's weights and moments, and every loss."""
    history = json.loads((run / "trainer_state.json").read_bytes())["log_history"]
    return (
        [file.read_bytes() for file in sorted(run.glob("final/*.safetensors"))],
        find_checkpoint(run).contents["checksums"],
        [(entry["step"], entry.get("loss"), entry.get("eval_loss")) for entry in history],
    )


def soak(overrides: list[str], folder: Path, ranks: int, kills: int, seed: int) -> Counter[str]:
    """A run that finishes before the kills are used up is checked, and followed by a new one."""
    rng, tally = random.Random(seed), Counter[str]()
    overrides = [*overrides, *SAVING]
    train([*overrides, f"run.dir={folder / 'warm'}", "train.max_steps=1"], ranks)  # imports and tokens
    began = time.monotonic()
    train([*overrides, f"run.dir={folder / 'unbroken'}"], ranks)
    seconds, expected = time.monotonic() - began, outcome(folder / "unbroken")

    while tally["kills"] < kills:
        run = folder / f"killed-{tally['kills']}"
        command = [*overrides, f"run.dir={run}"]
        while tally["kills"] < kills and not (run / "finished.json").exists():
            with start_training(command, ranks) as job:
                # Mostly early in a job's life, so that a run takes many kills; sometimes late, to reach the export.
                time.sleep(seconds * rng.random() ** 2 / 2)
                if not job.running:
                    assert job.wait() == [0] * ranks, job.output
                    continue
                victim = rng.choice([None, *job.processes])
                if victim:
                    victim.kill()
                    time.sleep(0.1)  # a launcher takes this long to notice
            tally["kills"] += 1
            tally["kills of one rank first"] += victim is not None
            tally["kills that left a save or a removal half done"] += any(run.glob(DRAFTS))
            tally["fall-backs from a damaged checkpoint"] += "damaged" in job.output
        train(command, ranks)
        tally["identical runs" if outcome(run) == expected else "different runs"] += 1
    return tally


def tiny_job(folder: Path) -> list[str]:
    from importlib import import_module

    model = import_module("tests.tiny").save_model("llama", folder / "model")
    data = import_module("tests.resume.kit").write_chats(folder / "chats.jsonl", 40)
    return [f"model.path={model}", f"data.path={data}", f"cache.dir={folder / 'cache'}", *TINY.split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as name:
        tally = soak(args.overrides or tiny_job(Path(name)), Path(name), args.ranks, args.kills, args.seed)
    print(json.dumps(tally, indent=2))
    sys.exit(bool(tally["different runs"] or tally["fall-backs from a damaged checkpoint"]))


if __name__ == "__main__":
    main()
