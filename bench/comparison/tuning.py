"""Finds each peer's fastest settings with short trials, one change at a time."""

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from bench.comparison.runs import Failed, Runner
from bench.comparison.workloads import Plan, arrange, length, target_count
from bench.peers.job import Options, Row

# Samples in a trial's step, and the micro-batch sizes to try. An agent sample fills a micro-batch by itself.
TRIALS = {"agent": (2, [1]), "dpo": (2, [1, 2]), "hybrid": (4, [1, 2, 4])}
USUAL = 8, [1, 2, 4, 8]
# `cot` tries every switch. The others start from its choices, and try again only what they make different.
SWITCHES = {
    "cot": ["packed", "rounded", "autocast", "keeps_freed", "compiled"],
    "rollouts": [],
    "agent": ["compiled"],
    "hybrid": ["compiled"],
    "full": ["fsdp", "compiled"],
    "dpo": [],
}
MARGIN = 1.02  # a smaller gain is noise

Trial = Callable[[Options, list[int]], list[float]]  # the speed at each micro-batch size


def fixed(workload: str, peer: str, cuda: bool) -> dict[str, bool | int]:
    """Options that are not this peer's to choose here."""
    values: dict[str, bool | int] = {}
    if peer != "plain":
        values |= {"autocast": True, "fsdp": False}
    # Packed samples leak into each other in DeltaNet layers, except in CUDA kernels that are told the bounds.
    if workload in ("agent", "dpo") or (workload == "hybrid" and (peer == "plain" or not cuda)):
        values["packed"] = False
    if workload == "hybrid" and not cuda:  # Transformers' reference scan had not compiled after four minutes
        values["compiled"] = False
    if workload == "full":
        values["autocast"] = True
    if workload == "agent":
        values["rows"] = 1
    return values | ({"liger": False} if peer == "plain" else {})


def remembered(path: Path, workload: str, peer: str, cuda: bool) -> tuple[Options, bool]:
    """The options to use, and whether they were tuned on this workload."""
    known = json.loads(path.read_bytes()).get(peer, {}) if path.exists() else {}
    if workload in known:
        return Options(**known[workload]), True
    pairs = {"rows": 1} if workload == "dpo" else {}
    return Options(**known.get("cot", {}) | pairs | fixed(workload, peer, cuda)), False


def search(options: Options, switches: list[str], sizes: list[int], trial: Trial) -> Options:
    def fastest(options: Options, sizes: list[int]) -> tuple[float, Options]:
        speed, rows = max(zip(trial(options, sizes), sizes, strict=True))
        return speed, replace(options, rows=rows)

    speed, best = fastest(options, sizes)
    for switch in switches:
        changed = replace(best, **{switch: not getattr(best, switch)})
        other, changed = fastest(changed, sizes if switch in ("packed", "liger") else [best.rows])
        if other > speed * MARGIN:
            speed, best = other, changed
    return best


def tune(runner: Runner, plan: Plan, peer: str) -> None:
    cuda, path, (count, sizes) = runner.cuda, runner.tuned, TRIALS.get(plan.name, USUAL)
    if cuda and plan.name != "agent":  # whole steps take no time there, and large micro-batches pay
        count = len(plan.rows[0]) // plan.ranks
        sizes = [size for size in range(1, count + 1) if count % size == 0]
    settled = {*fixed(plan.name, peer, cuda), *(["autocast"] if runner.fp32 else [])}
    warm_up, timed = (_typical(rows, count * plan.ranks) for rows in plan.rows[:2])

    def trial(options: Options, sizes: list[int]) -> list[float]:
        # A compiler specializes on a batch of one, so it has to see each size before the clock does.
        first = [arrange(warm_up, plan.ranks, size) for size in (sizes if options.compiled else sizes[:1])]
        changes = ", ".join(name for name, value in asdict(options).items() if value is True and name not in settled)
        try:
            result = runner.peer(peer, plan, options, first + [arrange(timed, plan.ranks, size) for size in sizes])
        except Failed as failure:
            print(f"{plan.name}, {peer}, {changes}: {failure}", flush=True)
            return [0.0] * len(sizes)
        speeds = [sum(map(target_count, timed)) / plan.ranks / each for each in result["seconds"][len(first) :]]
        shown = ", ".join(f"{speed:,.0f} with {size} rows" for size, speed in zip(sizes, speeds, strict=True))
        print(f"{plan.name}, {peer}, {changes}: {shown}", flush=True)
        return speeds

    switches = (["flash", "liger"] if cuda else []) + SWITCHES[plan.name]
    switches = [switch for switch in switches if switch not in settled]
    best = search(remembered(path, plan.name, peer, cuda)[0], switches, sizes, trial)
    known = json.loads(path.read_bytes()) if path.exists() else {}
    known.setdefault(peer, {})[plan.name] = asdict(best)
    path.write_text(json.dumps(known, indent=2))


def _typical(rows: list[Row], count: int) -> list[Row]:
    """The rows in the middle by length, which lie as close together as neighbours do in a whole sorted step."""
    start = max(len(rows) - count, 0) // 2
    return sorted(rows, key=length)[start : start + count]
