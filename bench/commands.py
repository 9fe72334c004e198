"""Times each command as a user calls it, from launch to exit, on a small and a large input.

python -m bench.commands DIR            DIR holds cot.jsonl and agent.jsonl
python -m bench.commands DIR --engines  each engine's steps on 2 ranks, with LoRA and in full
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

from huggingface_hub import constants

from bench.comparison.workloads import SMOL

ENGINES = ["ddp", "fsdp", "zero1", "zero2", "zero3"]
COPIES = 50  # of cot.jsonl, in the large file
LONG_RUN = 50_000  # steps


def timed(*command: object) -> float:
    """DeepSpeed looks for ninja on the PATH."""
    began, path = time.perf_counter(), f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, env=os.environ | {"PATH": path})
    if done.returncode:
        sys.exit(done.stderr.decode())
    return time.perf_counter() - began


def steps_of(run: Path) -> list[dict[str, float]]:
    return [entry for entry in json.loads((run / "trainer_state.json").read_bytes())["log_history"] if "loss" in entry]


def commands(data: Path, work: Path) -> Iterator[tuple[str, list[object]]]:
    """In order, since some use what others made."""
    model, small, large = f"model.path={SMOL}", data / "cot.jsonl", work / "large.jsonl"
    large.write_bytes(small.read_bytes() * COPIES)
    chats = [
        f"data.path={data / 'agent.jsonl'}",
        f"data.chat_template={files('trl')}/chat_templates/qwen3_5_think.jinja",
    ]
    yield "help", ["--help"]
    for name, given in [
        ("2,000 rows", [f"data.path={small}"]),
        ("100,000 rows", [f"data.path={large}"]),
        ("chats", chats),
    ]:
        for state in ("new", "cached"):
            yield f"inspect {name}, {state}", ["inspect", model, *given, f"cache.dir={work}"]
    yield "plan, 135M with data", ["plan", model, f"data.path={small}", "plan.gpu=cpu"]
    for adapter, rows in [("lora", small), ("none", large)]:
        run, name = work / adapter, f"adapter={adapter}"
        train: list[object] = ["train", model, f"data.path={rows}", name, "train.batch_size=1", f"run.dir={run}"]
        yield f"train 1 step, save and export, {name}", [*train, "train.max_steps=1"]
        yield f"resume for 1 more, {name}", [*train, "train.max_steps=2", "train.extend=true"]
        yield f"export, {name}", ["export", run, run / "again"]
        for limit in (1, 200):
            yield f"eval {limit} rows, {name}", ["eval", run, f"data.path={small}", f"data.limit={limit}"]
    yield "export --merge", ["export", work / "lora", work / "merged", "--merge"]
    yield "report, 2 steps", ["report", work / "lora"]
    history = [steps_of(work / "lora")[-1] | {"step": step + 1} for step in range(LONG_RUN)]
    (work / "trainer_state.json").write_text(json.dumps({"log_history": history}))
    yield f"report, {LONG_RUN:,} steps", ["report", work / "trainer_state.json"]


def engines(data: Path, work: Path) -> None:
    launch = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2 -m trainer train"
    job = [f"model.path={SMOL}", f"data.path={data / 'cot.jsonl'}", "train.batch_size=8", "train.max_steps=3"]
    for adapter in ("lora", "none"):
        for engine in ENGINES:
            with tempfile.TemporaryDirectory(dir=work) as run:
                timed(*launch.split(), *job, f"adapter={adapter}", f"parallel={engine}", f"run.dir={run}")
                seconds = statistics.median(entry["time/step"] for entry in steps_of(Path(run))[1:])
            print(f"{engine}, adapter={adapter}: {seconds:.1f} s a step", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DIR")
    parser.add_argument("--engines", action="store_true")
    args = parser.parse_args()
    data = args.data.absolute()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        if args.engines:
            return engines(data, work)
        os.chdir(work)
        os.environ["HF_HOME"] = constants.HF_HOME  # so that a new cache.dir leaves the model where it is
        for name, words in commands(data, work):
            print(f"{name}: {timed('-m', 'trainer', *words):.2f} s", flush=True)


if __name__ == "__main__":
    main()
