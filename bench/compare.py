"""Runs Espalier, Axolotl, TRL and a plain Transformers + PEFT loop in turn, on the same steps.

    python -m bench.compare --setup              make Axolotl's environment
    python -m bench.compare --data DIR --tune    find each peer's fastest settings, and remember them
    python -m bench.compare --data DIR           time the trainers, and print the table
    python -m bench.compare                      print the table of the latest results

DIR holds cot.jsonl, rollouts.jsonl, agent.jsonl and sharegpt_pairs.json. The --work folder keeps the tuning,
results.jsonl with every run's raw figures, and each trainer's last log.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

from bench.comparison import tuning
from bench.comparison.runs import PEERS, ROOT, Failed, Result, Runner
from bench.comparison.table import table
from bench.comparison.workloads import WORKLOADS, Plan, arrange, make_plan
from trainer.errors import UserError
from trainer.resources.environment import NO_TELEMETRY

TRAINERS = ["espalier", *PEERS]


def setup(venv: Path) -> None:
    """Axolotl gets this interpreter and this release of PyTorch, so that only the trainers differ."""
    install = [str(venv / "bin/python"), "-m", "pip", "install"]
    subprocess.run([sys.executable, "-m", "venv", str(venv)], check=True)
    subprocess.run([*install, f"torch=={version('torch').split('+')[0]}", "triton"], check=True)
    pinned = ROOT / "bench/peers/axolotl.txt"
    subprocess.run([*install, "--no-deps", "--ignore-requires-python", "-r", str(pinned)], check=True)


def measure(runner: Runner, plan: Plan, trainer: str, args: argparse.Namespace) -> Result:
    if trainer == "espalier":
        cold = {} if args.no_cold else {"cold_start": runner.espalier_cold_start(plan)}
        return runner.espalier(plan) | cold | {"notes": args.set}
    options, tuned = tuning.remembered(runner.tuned, plan.name, trainer, runner.cuda)
    steps = [arrange(rows, plan.ranks, options.rows) for rows in plan.rows]
    return runner.peer(trainer, plan, options, steps) | {"notes": [] if tuned else ["not tuned"]}


def run(args: argparse.Namespace) -> None:
    os.environ.update(NO_TELEMETRY)
    import torch

    from trainer.distributed.devices import lacks_bf16

    cuda = torch.cuda.is_available()
    fp32 = lacks_bf16() and not args.bf16_peers
    runner = Runner(args.work, args.axolotl / "bin/python", args.threads, cuda, fp32)
    if "axolotl" in args.trainers and not runner.axolotl_python.exists():
        raise UserError(
            f"{args.axolotl} is not a virtual environment. Run --setup, or leave axolotl out of --trainers."
        )
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or ["CPU"]
    machine = f"{torch.cuda.get_device_name() if cuda else names[0]}, {args.threads} threads, torch {torch.__version__}"
    for name in (name for name in WORKLOADS if name in args.workloads):
        plan = make_plan(name, args.data.absolute(), args.work, args.model, args.steps, args.set)
        for trainer in args.trainers:
            if args.tune:
                if trainer in PEERS:
                    tuning.tune(runner, plan, trainer)
                continue
            print(f"{name}, {trainer}", file=sys.stderr, flush=True)
            result = {"workload": name, "trainer": trainer, "machine": machine, "time": time.strftime("%F %T")}
            result |= {"identity": plan.identity, "ranks": plan.ranks, "targets": plan.targets}
            try:
                result |= measure(runner, plan, trainer, args)
            except Failed as failure:
                result["failed"] = str(failure)
            with (args.work / "results.jsonl").open("a") as file:
                print(json.dumps(result), file=file)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, metavar="DIR")
    add("--setup", action="store_true")
    add("--tune", action="store_true")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--trainers", nargs="+", choices=TRAINERS, default=TRAINERS)
    add("--work", type=Path, default=Path("outputs/compare"), help="default: %(default)s")
    add("--axolotl", type=Path, metavar="VENV", help="default: axolotl, in the --work folder")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="Espalier's overrides; peers follow data and rank")
    add("--model", help="replaces each workload's model")
    add("--steps", type=int, help="timed steps, after one that warms up; default: each workload's own")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)), help="over all ranks; default: %(default)s")
    add("--bf16-peers", action="store_true", help="even on a CPU without bf16 products, where they are faster in fp32")
    add("--no-cold", action="store_true", help="keep Espalier's compile cache, and do not time a cold start")
    args = parser.parse_args()
    if args.tune and not args.data:
        parser.error("--tune needs --data")
    args.work = args.work.absolute()
    args.axolotl = (args.axolotl or args.work / "axolotl").absolute()
    args.model = os.path.abspath(args.model) if args.model and os.path.exists(args.model) else args.model
    return args


def main() -> None:
    args = arguments()
    args.work.mkdir(parents=True, exist_ok=True)
    if args.setup:
        setup(args.axolotl)
    if args.data:
        run(args)
    if not args.tune and (results := args.work / "results.jsonl").exists():
        print(table(list(map(json.loads, results.read_bytes().splitlines()))))
    elif not (args.setup or args.data):
        raise UserError(f"{args.work} holds no results yet. Give --data to make some.")


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"error: {error}")
