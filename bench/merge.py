"""Peak memory and time of `trainer export --merge` on a random-weight Llama of several GB.

    python bench/merge.py                  # 4.3 GB in shards of 1 GB
    python bench/merge.py --shard-gb 100   # the same model as one file
    python bench/merge.py --peft           # also PEFT's merge_and_unload

The peak is the whole process's resident set, with the interpreter, its libraries and mapped files.
It fails unless that stays below two shards.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

GB = 1e9
PEFT_MERGE = """
import sys, peft
peft.AutoPeftModelForCausalLM.from_pretrained(sys.argv[1]).merge_and_unload().save_pretrained(sys.argv[2])
"""


def prepare(folder: Path, args: argparse.Namespace) -> None:
    """Write the base model, and a checkpoint of an adapter on every linear layer."""
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    from trainer.checkpoint.state import save_state
    from trainer.config import load_config
    from trainer.learner.learner import Learner

    shape = LlamaConfig(
        hidden_size=args.width, intermediate_size=args.width * 7 // 2, num_hidden_layers=args.layers, vocab_size=32000
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.uniform_(-0.03, 0.03)
    model.save_pretrained(folder / "base", max_shard_size=int(args.shard_gb * GB))
    del model
    learner = Learner(load_config([f"model.path='{folder / 'base'}'", "parallel=ddp", "compile=off"]))
    for piece in learner.engine.masters().values():
        piece.values.normal_(std=0.02)
    save_state(learner, folder / "checkpoint")


def measure(*arguments: str | Path) -> tuple[float, float]:
    """A Python process's peak in GB, and its seconds."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed.")
    return usage.ru_maxrss * 1024 / GB, time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--shard-gb", type=float, default=1.0)
    parser.add_argument("--dir", help="a folder on a disk with room for the model twice, or three times with --peft")
    parser.add_argument("--peft", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.dir) as name:
        folder = Path(name).absolute()
        # In a process of its own, because a child's peak starts from its parent's.
        maker = multiprocessing.get_context("spawn").Process(target=prepare, args=(folder, args))
        maker.start()
        maker.join()
        if maker.exitcode:
            sys.exit("The model could not be made.")
        shards = [path.stat().st_size / GB for path in (folder / "base").glob("*.safetensors")]
        print(f"Model: {sum(shards):.2f} GB in {len(shards)} shards of at most {max(shards):.2f} GB")
        export: list[str | Path] = ["-m", "trainer", "export", folder / "checkpoint"]
        rows = {
            "trainer export (the adapter alone)": measure(*export, folder / "adapter"),
            "trainer export --merge": (merge := measure(*export, folder / "merged", "--merge")),
        }
        if args.peft:
            rows["PEFT's merge_and_unload"] = measure("-c", PEFT_MERGE, folder / "adapter", folder / "peft")
    for label, (peak, seconds) in rows.items():
        print(f"{label:<36} peak {peak:5.2f} GB = {peak / max(shards):5.2f} shards  {seconds:6.1f} s")
    if merge[0] >= 2 * max(shards):
        sys.exit("The merge peaked above two shards.")


if __name__ == "__main__":
    main()
