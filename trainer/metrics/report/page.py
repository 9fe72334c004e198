"""Puts runs' figures, findings and charts into the page's template."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2

from trainer.errors import UserError
from trainer.metrics.entries import GIB
from trainer.metrics.report import charts
from trainer.metrics.report.runs import Run, read_run
from trainer.utils.files import write_atomically

PHASES = {
    "compute": "Forward and backward",
    "data": "Waiting for data",
    "wait": "Waiting for the slowest rank",
    "optimizer": "Optimizer",
    "evaluation": "Evaluation",
    "saving": "Saving",
    "other": "Other",
    "steps": "Training steps",
}


def write_report(paths: Sequence[Path], output: Path) -> dict[str, Run]:
    """Returns the runs, by their names on the page."""
    runs = _named([read_run(path) for path in paths])
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    cards = [_card(name, index, run) for index, (name, run) in enumerate(runs.items())]
    page = environment.get_template("page.html").render(
        runs=cards,
        figures=list(dict.fromkeys(label for card in cards for label in card["figures"])),
        curves=list(charts.curves(runs)),
        settings=_settings(list(runs.values())),
    )
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(output, [page])
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error.strerror}. Choose another file with -o.") from None
    return runs


def _named(runs: Sequence[Run]) -> dict[str, Run]:
    """By the shortest ending of their paths that tells them apart."""
    by_path = {Path(os.path.abspath(run.path)): run for run in runs}
    parts = 2 if any(path.name.startswith("checkpoint-") for path in by_path) else 1
    while len({path.parts[-parts:] for path in by_path}) < len(by_path):
        parts += 1
    return {str(Path(*path.parts[-parts:])): run for path, run in by_path.items()}


def _card(name: str, index: int, run: Run) -> dict[str, Any]:
    settings, metrics = run.settings(), run.metrics
    device = metrics.device_name or metrics.device
    about = [
        settings.get("model.path"),
        metrics.weights,
        metrics.dtype,
        metrics.engine,
        device and f"{metrics.world_size or 1} \N{MULTIPLICATION SIGN} {device}",
    ]
    return {
        "name": name,
        "colour": charts.colour(index),
        "about": list(filter(None, about)),
        "figures": dict(_figures(run)),
        "findings": run.findings(),
        "time": _time(run),
        "norms": metrics.grad_norm,
        "sources": list(charts.sources(run)),
        "ranks": list(charts.ranks(run)),
    }


def _figures(run: Run) -> Iterator[tuple[str, str]]:
    state, metrics = run.state, run.metrics
    step = state.global_step or metrics.optimizer_steps or 0
    yield "Steps", f"{step:,} of {state.max_steps:,}" if state.max_steps else f"{step:,}"
    if (loss := run.last("loss")) is not None:
        yield "Last loss", f"{loss:.4f}"
    if evaluations := run.series.get("eval_loss"):
        best = min(evaluations, key=evaluations.__getitem__)
        yield "Best evaluation loss", f"{evaluations[best]:.4f} at {best:,}"
    if metrics.wall_seconds:
        yield "Time", _duration(metrics.wall_seconds)
    total, computed = run.last("tokens/total"), run.last("tokens/computed")
    if tokens := total or metrics.forward_tokens:
        yield "Tokens", f"{tokens:,.0f}"
    if total and computed:
        yield "Saved by sharing", f"{max(0, 1 - computed / total):.0%}"
    if metrics.flops_per_sec_per_gpu:
        share = f" ({metrics.utilisation:.0%})" if metrics.utilisation else ""
        yield "TFLOP/s per device", f"{metrics.flops_per_sec_per_gpu / 1e12:.3g}{share}"
    logged = max(run.series.get("memory/max_allocated (GiB)", {}).values(), default=0)
    if peak := (metrics.peak_device_bytes or 0) / GIB or logged:
        yield "Peak device memory", f"{peak:.1f} GiB"
    elif metrics.peak_rss_bytes:
        yield "Peak host memory", f"{metrics.peak_rss_bytes / GIB:.1f} GiB"


def _time(run: Run) -> list[dict[str, Any]]:
    metrics = run.metrics
    seconds = metrics.time_seconds or {
        "steps": sum(metrics.step_seconds) - metrics.optimizer_seconds,
        "optimizer": metrics.optimizer_seconds,
        "saving": sum(metrics.resume_seconds) + metrics.backbone_save_seconds,
    }
    spent = {phase: seconds[phase] for phase in PHASES if seconds.get(phase, 0) > 0}
    return [
        {"label": PHASES[phase], "time": _duration(spent[phase]), "share": spent[phase] / sum(spent.values())}
        for phase in sorted(spent, key=spent.__getitem__, reverse=True)
    ]


def _duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def _settings(runs: Sequence[Run]) -> dict[str, list[str]]:
    """One run's settings, or those on which several runs differ."""
    each = [run.settings() for run in runs]
    keys = dict.fromkeys(key for settings in each for key in settings)
    rows = {key: [_shown(settings[key]) if key in settings else "" for settings in each] for key in keys}
    return {key: values for key, values in rows.items() if len(runs) == 1 or len(set(values)) > 1}


def _shown(value: Any) -> str:
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
