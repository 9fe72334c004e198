"""Raw results -> a Markdown table."""

import math
from statistics import median

from bench.comparison.runs import PEERS, Result
from bench.comparison.workloads import WORKLOADS

LOSS_TOLERANCE = {"dpo": 0.1}  # DPO's first loss is ln 2, plus the rounding of sums over whole answers
NORM_TOLERANCE = 0.25  # each trainer draws its own random LoRA matrices
HEADER = (
    "Workload",
    "Trainer",
    "Trainable tokens/s per device: median (range)",
    "Espalier's ratio",
    "Peak RSS, GiB",
    "First step done, s",
    "First loss",
    "First gradient norm",
    "Settings",
)


def speeds(result: Result) -> list[float]:
    """Of each step but the first."""
    steps = zip(result["targets"], result["seconds"], strict=True)
    return [targets / seconds / result["ranks"] for targets, seconds in steps][1:]


def objection(ours: Result, theirs: Result) -> str | None:
    """Why the two cannot be compared."""
    if "failed" in ours or "failed" in theirs:
        return "failed"
    if (ours["identity"], ours["machine"]) != (theirs["identity"], theirs["machine"]):
        return "other steps, model or machine"
    if not math.isclose(ours["losses"][0], theirs["losses"][0], rel_tol=LOSS_TOLERANCE.get(ours["workload"], 0.01)):
        return "the first loss differs"
    if not math.isclose(ours["grad_norms"][0], theirs["grad_norms"][0], rel_tol=NORM_TOLERANCE):
        return "the first gradient norm differs"
    return None


def table(results: list[Result]) -> str:
    """Shows the latest result of each trainer on each workload."""
    latest = {(result["workload"], result["trainer"]): result for result in results}
    rows, verdicts = [HEADER, ("---",) * len(HEADER)], []
    for workload in WORKLOADS:
        ours = latest.get((workload, "espalier"))
        peers = [latest[workload, peer] for peer in PEERS if (workload, peer) in latest]
        rows += [_row(result, ours) for result in ([ours] if ours else []) + peers]
        if ours and (comparable := [peer for peer in peers if not objection(ours, peer)]):
            verdicts.append(_verdict(ours, max(comparable, key=lambda peer: median(speeds(peer)))))
    machines = sorted({result["machine"] for result in latest.values()})
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", *verdicts, "", *machines])


def _ratio(ours: Result, theirs: Result) -> float:
    return median(speeds(ours)) / median(speeds(theirs))


def _memory(result: Result) -> str:
    return f"{result['rss_gib']:.2f}" + (f" (device {result['device_gib']:.2f})" if result["device_gib"] else "")


def _row(result: Result, ours: Result | None) -> tuple[str, ...]:
    names = result["workload"], result["trainer"]
    if "failed" in result:
        return (*names, *[""] * (len(HEADER) - 3), f"Failed: {result['failed']}".replace("|", "/"))
    each, ratio = speeds(result), ""
    if ours and result is not ours:
        ratio = f"none: {why}" if (why := objection(ours, result)) else f"{_ratio(ours, result):.2f}x"
    shown = {name: value for name, value in result["settings"].items() if value or result is ours}
    settings = [name if value is True else f"{name}={value}" for name, value in shown.items()] + result["notes"]
    return (
        *names,
        f"{median(each):,.0f}" + (f" ({min(each):,.0f}-{max(each):,.0f})" if len(each) > 1 else ""),
        ratio,
        _memory(result),
        f"{result['first_step']:.0f}" + (f" (cold {result['cold_start']:.0f})" if "cold_start" in result else ""),
        f"{result['losses'][0]:.4f}",
        f"{result['grad_norms'][0]:.3g}",
        ", ".join(settings),
    )


def _verdict(ours: Result, fastest: Result) -> str:
    name = fastest["trainer"] + (" in fp32" if fastest["settings"].get("fp32") else "")
    return (
        f"- {ours['workload']}: {_ratio(ours, fastest):.2f}x the fastest peer, {name} "
        f"(target {WORKLOADS[ours['workload']].target}x), in {_memory(ours)} GiB against {_memory(fastest)}."
    )
