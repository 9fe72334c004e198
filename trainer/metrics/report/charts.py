"""Draws the report's charts as SVG. Names go in HTML legends, so that no user's text reaches matplotlib."""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FormatStrFormatter, MaxNLocator

from trainer.metrics.entries import SPEED
from trainer.metrics.report.runs import Run

COLOURS = ["#2f7d5b", "#d9782d", "#3b6fb6", "#b0457e", "#8a6fc7", "#b89b1d", "#2a9db0", "#7a6a5a"]
MOST_POINTS = 400
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "report",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.edgecolor": "#c9cec9",
    "axes.labelcolor": "#66706a",
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "#e9ece8",
    "xtick.color": "#c9cec9",
    "xtick.labelcolor": "#66706a",
    "ytick.labelcolor": "#66706a",
    "ytick.left": False,
}
CURVES = {
    "grad_norm": "Gradient norm, before clipping",
    "learning_rate": "Learning rate",
    "rewards/accuracies": "Preference accuracy",
    "rewards/margins": "Reward margin",
    SPEED: "Trained tokens per second, per device",
    "time/step": "Seconds per step",
    "memory/max_allocated (GiB)": "Peak device memory (GiB)",
    "memory/host_rss (GiB)": "Peak host memory (GiB)",
}
BY_RANK = {
    "memory/rank{}/max_allocated (GiB)": "device memory (GiB)",
    "memory/rank{}/host_rss (GiB)": "host memory (GiB)",
}


@dataclass(frozen=True)
class Line:
    label: str
    colour: str
    values: dict[int, float]  # by step
    evaluation: bool = False


@dataclass(frozen=True)
class Chart:
    title: str
    svg: str
    legend: Sequence[Line] = ()
    note: str = ""


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def curves(runs: dict[str, Run]) -> Iterator[Chart]:
    """Each metric that any run has, with the runs laid over one another."""

    def lines(metric: str) -> list[Line]:
        evaluation = metric.startswith("eval_")
        return [
            Line(name, colour(index), run.series[metric], evaluation)
            for index, (name, run) in enumerate(runs.items())
            if metric in run.series
        ]

    if len(runs) == 1:
        losses = [Line("training", colour(0), line.values) for line in lines("loss")]
        losses += [Line("evaluation", colour(1), line.values, True) for line in lines("eval_loss")]
        if losses:
            yield Chart("Loss", _lines(losses), losses)
    titles = CURVES if len(runs) == 1 else {"loss": "Training loss", "eval_loss": "Evaluation loss"} | CURVES
    for metric, title in titles.items():
        if metric == "memory/host_rss (GiB)" and lines("memory/max_allocated (GiB)"):
            continue
        if found := lines(metric):
            foreign = metric == SPEED and not all(runs[line.label].is_ours for line in found)
            yield Chart(
                title,
                _lines(found, from_zero="loss" not in metric, log=metric == "grad_norm"),
                found if len(runs) > 1 else (),
                "As each trainer logged it. Their formulas differ, so do not compare them." if foreign else "",
            )


def sources(run: Run) -> Iterator[Chart]:
    for prefix, title in (("loss/", "Training loss by source"), ("eval_loss/", "Evaluation loss by source")):
        names = sorted(
            (name for name in run.series if name.startswith(prefix)), key=lambda name: -len(run.series[name])
        )
        found = [
            Line(name.removeprefix(prefix), colour(index), run.series[name], prefix != "loss/")
            for index, name in enumerate(sorted(names[: len(COLOURS)]))
        ]
        if found:
            note = f"The {len(found)} most frequent of {len(names)}." if len(names) > len(found) else ""
            yield Chart(title, _lines(found), found, note)


def ranks(run: Run) -> Iterator[Chart]:
    """For a run on several ranks: their memory over time, their peaks and their working times."""
    for pattern, title in BY_RANK.items():
        if len(by_rank := _by_rank(run, pattern)) > 1:
            found = [Line(f"rank {rank}", colour(rank), values) for rank, values in by_rank.items()]
            yield Chart(title[0].upper() + title[1:], _lines(found, True), found if len(found) <= 8 else ())
            yield Chart(f"Peak {title}", _bars({rank: max(v.values()) for rank, v in by_rank.items()}))
    if len(busy := _by_rank(run, "time/rank{}/busy")) > 1:
        means = {rank: sum(values.values()) / len(values) for rank, values in busy.items()}
        yield Chart("Mean seconds at work per step", _bars(means))


def _by_rank(run: Run, pattern: str) -> dict[int, dict[int, float]]:
    matcher = re.compile(r"(\d+)".join(map(re.escape, pattern.split("{}"))))
    return {int(match[1]): values for name, values in run.series.items() if (match := matcher.fullmatch(name))}


def _axes(label: str) -> Axes:
    axes = Figure(figsize=(4.6, 2.6)).add_axes((0.125, 0.16, 0.85, 0.81))
    axes.set_xlabel(label, labelpad=2)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))
    return axes


@matplotlib.style.context(["default", STYLE])
def _lines(lines: Sequence[Line], from_zero: bool = False, log: bool = False) -> str:
    axes = _axes("step")
    for line in lines:
        steps, values = np.array(sorted(line.values.items())).T
        if len(steps) > MOST_POINTS:  # means, in a band that keeps every extreme visible
            starts = np.linspace(0, len(steps), MOST_POINTS, endpoint=False).astype(int)
            sizes = np.diff(starts, append=len(steps))
            low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
            steps, values = np.add.reduceat(steps, starts) / sizes, np.add.reduceat(values, starts) / sizes
            axes.fill_between(steps, low, high, color=line.colour, alpha=0.2, linewidth=0)
        marked = len(steps) == 1 or (line.evaluation and len(steps) <= 30)
        axes.plot(steps, values, color=line.colour, linewidth=1.3, marker="o" if marked else "", markersize=4)
    least, most = axes.dataLim.intervaly
    if log and most > 100 * least > 0:
        axes.set_yscale("log")
    elif from_zero and least >= 0 and most > 0:
        axes.set_ylim(0, 1.08 * most)
    axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    if most >= 10_000:
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    elif 0 < most < 0.01:
        axes.yaxis.set_major_formatter(lambda value, _: re.sub(r"\.?0*e-0", "e-", f"{value:.2e}") if value else "0")
    return _svg(axes)


@matplotlib.style.context(["default", STYLE])
def _bars(values: dict[int, float]) -> str:
    axes = _axes("rank")
    axes.bar(list(values), list(values.values()), width=0.7, color=colour(0))
    axes.set_xlim(-0.6, max(values) + 0.6)
    if len(values) <= 8:
        axes.set_xticks(list(values))
    return _svg(axes)


def _svg(axes: Axes) -> str:
    text = io.StringIO()
    figure = axes.get_figure(root=True)
    assert figure is not None
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    # Without the XML prologue, and without ids that would repeat from one chart to the next.
    return re.sub(r'<g id="[^"]*"', "<g", text.getvalue()[text.getvalue().index("<svg") :])
