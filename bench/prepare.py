"""Times data preparation. Each measurement is a fresh process, and imports are left out on both sides.

    python bench/prepare.py trl FILE.jsonl --rows 20000     against TRL's SFTTrainer, on the same cores
    python bench/prepare.py scale FILE.jsonl                time, memory and a warm start as the rows grow
    python bench/prepare.py turns                           one chat of 25, 50 and 100 turns

FILE.jsonl holds one-turn `messages` rows, which are repeated, numbered, up to the count that is asked for.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil


def time_espalier(model: str, data: str, cache: str, *overrides: str) -> dict[str, Any]:
    from transformers import AutoConfig, AutoTokenizer  # noqa: F401

    from trainer.config import load_config
    from trainer.data import Steps, build, load_corpus  # noqa: F401

    AutoConfig.from_pretrained(model)  # imports the family's modules, as building TRL's model does
    config = load_config([f"model.path={model}", f"data.path={data}", f"cache.dir={cache}", *overrides])
    start = time.perf_counter()
    corpus = load_corpus(config)
    Steps(corpus, config).records(1)
    return {"seconds": time.perf_counter() - start, "tokens": corpus.summary["tokens"]}


def time_trl(model: str, data: str, cache: str, processes: str) -> dict[str, Any]:
    from datasets import load_dataset
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    stub = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model, num_hidden_layers=1))
    settings = SFTConfig(cache, use_cpu=True, max_length=4096, dataset_num_proc=int(processes) or None)
    start = time.perf_counter()
    rows = load_dataset("json", data_files=data, split="train", cache_dir=cache)
    trainer = SFTTrainer(stub, settings, train_dataset=rows, processing_class=AutoTokenizer.from_pretrained(model))
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "tokens": sum(map(len, trainer.train_dataset["input_ids"]))}


def measure(label: str, *arguments: object, memory: bool = False) -> float:
    """Run one timing in a new process and print it, with the peak memory of all its processes if asked."""
    command = [sys.executable, __file__, "--one", *map(str, arguments)]
    process, peak = psutil.Popen(command, stdout=subprocess.PIPE), 0
    while memory and process.poll() is None:
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(each.memory_full_info().pss for each in family))
        time.sleep(0.5)
    result = json.loads(process.communicate()[0].splitlines()[-1])
    line = f"{label:<28}{result['seconds']:9.2f} s{result['tokens']:>14,} tokens"
    print(line + (f"{peak / 2**30:8.2f} GiB" if memory else ""), flush=True)
    return float(result["seconds"])


def write_rows(source: Path, count: int, path: Path) -> Path:
    rows = [json.loads(line)["messages"] for line in source.read_bytes().splitlines()]
    with path.open("w") as file:
        for number, (first, *rest) in zip(range(count), itertools.cycle(rows)):
            messages = [first | {"content": f"{number}. {first['content']}"}, *rest]
            print(json.dumps({"messages": messages}), file=file)
    return path


def against_trl(args: argparse.Namespace, model: Path, work: Path) -> None:
    cores = len(os.sched_getaffinity(0))
    for count in args.rows or [20_000]:
        data = write_rows(args.data, count, work / f"{count}.jsonl")
        ours = measure(f"Espalier, {count:,} rows", "espalier", model, data, work / "cache")
        theirs = [measure(f"TRL, num_proc={n or None}", "trl", model, data, work / f"trl{n}", n) for n in (0, cores)]
        print(f"{min(theirs) / ours:.2f}x the faster TRL setting, on {cores} cores")


def scale(args: argparse.Namespace, model: Path, work: Path) -> None:
    for count in args.rows or [100_000, 1_000_000]:
        data = write_rows(args.data, count, work / f"{count}.jsonl")
        for start in ("cold", "warm"):
            measure(f"{count:,} rows, {start}", "espalier", model, data, work / "cache", memory=True)


def turns(args: argparse.Namespace, model: Path, work: Path) -> None:
    for count in (25, 50, 100):
        messages = [
            {"role": role, "content": f"Turn {turn}. " + "Some more words follow here. " * 10}
            for turn in range(count)
            for role in ("user", "assistant")
        ]
        data = work / f"{count}.jsonl"
        with data.open("w") as file:
            for row in range((args.rows or [100])[0]):
                numbered = [each | {"content": f"{row}. {each['content']}"} for each in messages]
                print(json.dumps({"messages": numbered}), file=file)
        measure(f"chats of {count} turns", "espalier", model, data, work / "cache", "data.max_length=131072")


def main() -> None:
    if sys.argv[1:2] == ["--one"]:
        timer: Any = {"espalier": time_espalier, "trl": time_trl}[sys.argv[2]]
        print(json.dumps(timer(*sys.argv[3:])))
        return
    modes = {"trl": against_trl, "scale": scale, "turns": turns}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, nargs="+")
    args = parser.parse_args()
    if args.data is None and args.mode != "turns":
        parser.error(f"{args.mode} needs a JSONL file")

    from trainer.config import load_config
    from trainer.resources import environment, hub

    config = load_config([f"model.path={args.model}"])
    environment.configure(config)
    with tempfile.TemporaryDirectory() as work:
        modes[args.mode](args, hub.model_folder(config, weights=False), Path(work))


if __name__ == "__main__":
    main()
