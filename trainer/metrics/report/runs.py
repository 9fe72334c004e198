"""Reads a run's files, whether Espalier, Axolotl or Transformers wrote them."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, BeforeValidator, ValidationError

from trainer.config.compose import flatten
from trainer.errors import UserError
from trainer.metrics.entries import SPEED, Entry
from trainer.metrics.files import METRICS, STATE
from trainer.metrics.findings import Machines, Watch, clipping
from trainer.utils.credentials import redact, shareable

OLDER_NAMES = {
    "memory/max_mem_allocated(gib)": "memory/max_allocated (GiB)",
    "memory/max_mem_active(gib)": "memory/max_active (GiB)",
    "memory/device_mem_reserved(gib)": "memory/device_reserved (GiB)",
    "tokens_per_second_per_gpu": SPEED,
    "total_tokens": "tokens/total",
}


def _numbers(entry: Any) -> Entry:
    """A log entry's numbers under their present names. None stands for a non-finite one."""
    if not isinstance(entry, dict):
        raise ValueError("an entry must be an object")
    numbers: dict[Any, float | None] = {}
    for name, value in entry.items():
        try:
            number = math.nan if value is None else float(value)
        except TypeError, ValueError:
            if name in ("loss", "eval_loss", "grad_norm", "learning_rate"):
                raise ValueError(f"{name} is {value!r}, not a number") from None
            continue
        numbers[OLDER_NAMES.get(name, name)] = number if math.isfinite(number) else None
    if (step := numbers.get("step")) is None:
        raise ValueError("the entry has no step")
    return numbers | {"step": int(step)}


class State(BaseModel):
    log_history: list[Annotated[Any, BeforeValidator(_numbers)]] = []
    global_step: int | None = None
    max_steps: int | None = None
    num_train_epochs: float | None = None
    train_batch_size: int | None = None


class EpochNorms(BaseModel):
    epoch: int
    steps: int
    mean: float
    max: float
    clipped_steps: int


class StoredFinding(BaseModel):
    text: str
    advice: str
    rows: list[str] = []


class Metrics(BaseModel):
    wall_seconds: float | None = None
    optimizer_steps: int | None = None
    forward_tokens: int | None = None
    step_seconds: list[float] = []
    optimizer_seconds: float = 0.0
    resume_seconds: list[float] = []
    backbone_save_seconds: float = 0.0
    grad_norm: list[EpochNorms] = []
    peak_device_bytes: int | None = None
    peak_rss_bytes: int | None = None
    world_size: int | None = None
    weights: str | None = None
    dtype: str | None = None
    device: str | None = None
    batch: int | None = None
    # Only Espalier writes the rest.
    time_seconds: dict[str, float] | None = None
    flops_per_sec_per_gpu: float | None = None
    utilisation: float | None = None
    findings: list[StoredFinding] | None = None
    device_name: str | None = None
    engine: str | None = None
    kernels: dict[str, str] = {}
    settings: dict[str, Any] = {}


@dataclass
class Run:
    path: Path
    state: State
    metrics: Metrics
    config: dict[str, Any]
    series: dict[str, dict[int, float]] = field(init=False)  # metric -> step -> value

    def __post_init__(self) -> None:
        series: dict[str, dict[int, float]] = defaultdict(dict)
        for entry in self.state.log_history:
            for name, value in entry.items():
                # An evaluation's memory is no part of the training curve.
                if value is not None and ("eval_loss" not in entry or name.startswith("eval_")):
                    series[name][entry["step"]] = value
        if self.metrics.step_seconds and "time/step" not in series:
            series["time/step"] = dict(enumerate(self.metrics.step_seconds, 1))
        self.series = dict(series)

    @property
    def is_ours(self) -> bool:
        return self.metrics.findings is not None

    def last(self, name: str) -> float | None:
        values = self.series.get(name)
        return values[max(values)] if values else None

    def settings(self) -> dict[str, Any]:
        """Dotted keys: the config and what start-up chose, or else the little that the other files tell."""
        known = self.metrics.model_dump(include={"world_size", "engine", "device_name"}, exclude_none=True)
        known |= dict(flatten({"chosen": self.metrics.settings, "kernels": self.metrics.kernels}))
        if not self.config:
            known |= self.state.model_dump(exclude={"log_history", "global_step"}, exclude_none=True)
            known |= self.metrics.model_dump(include={"weights", "dtype", "device", "batch"}, exclude_none=True)
        return dict(flatten(self.config)) | {key: redact(value) for key, value in known.items() if value != {}}

    def findings(self) -> list[StoredFinding]:
        """Those made during the run, or for another trainer's run, the same rules over its log."""
        if self.metrics.findings is not None:
            return self.metrics.findings
        watch, machines = Watch(), Machines()
        for entry in self.state.log_history:
            found = list(machines.memory(entry))
            if "loss" in entry:
                found += watch.step(entry)
            if "eval_loss" in entry:
                found += watch.evaluation(entry)
            for finding in found:
                watch.keep(finding)
        norms = [epoch.model_dump() for epoch in self.metrics.grad_norm]
        return [StoredFinding.model_validate(found) for found in [*clipping(norms, 0), *watch.findings]]


def read_run(path: Path) -> Run:
    """`path` is a run folder, a state file or a metrics file."""
    if not path.is_dir():
        document = _read_json(path)
        if not {"log_history", "step_seconds"} & document.keys():
            raise UserError(
                f"{path} has neither log_history nor step_seconds. Give a run folder, {STATE} or {METRICS}."
            )
        if path.name not in (STATE, METRICS):
            return Run(path, _checked(State, path, document), _checked(Metrics, path, document), {})
    folder = path.absolute() if path.is_dir() else path.absolute().parent
    # Transformers keeps the state of an unfinished run in its checkpoints only.
    saved = sorted(folder.glob(f"checkpoint-*/{STATE}"), key=lambda file: (len(str(file)), file), reverse=True)
    state = next((file for file in [folder / STATE, *saved] if file.is_file()), None)
    metrics = folder / METRICS
    if not state and not metrics.is_file():
        raise UserError(f"{path} holds no {STATE} or {METRICS}. Give the folder of a run that has saved.")
    return Run(
        folder,
        _checked(State, state, _read_json(state)) if state else State(),
        _checked(Metrics, metrics, _read_json(metrics)) if metrics.is_file() else Metrics(),
        _read_config(folder / "config.yaml"),
    )


def _checked[Model: BaseModel](model: type[Model], path: Path, document: dict[str, Any]) -> Model:
    try:
        return model.model_validate(document)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        place, reason = ".".join(map(str, error["loc"])), error["msg"].removeprefix("Value error, ")
        raise UserError(f"{path}, at {place}: {reason}. Give the file as the trainer wrote it.") from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Give a run folder or a state file.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}. Give the file as the trainer wrote it.") from None
    return document if isinstance(document, dict) else {}


def _read_config(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        values = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        mark = getattr(error, "problem_mark", None)  # the error's own text quotes the file, secrets and all
        raise UserError(f"Cannot read {path}{f', line {mark.line + 1}' if mark else ''}. Repair or move it.") from None
    return shareable(values) if isinstance(values, dict) else {}
