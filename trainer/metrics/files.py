"""trainer_state.json and training_metrics.json."""

import contextlib
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from trainer.config import Config
from trainer.metrics.entries import peak_flops
from trainer.metrics.findings import Finding
from trainer.metrics.records import RunInfo
from trainer.metrics.totals import Saves, Totals
from trainer.utils.credentials import redact
from trainer.utils.files import write_atomically

STATE, METRICS, REPORT = "trainer_state.json", "training_metrics.json", "report.html"


def trainer_state(config: Config, info: RunInfo, totals: Totals, best: Path | None, stop: bool) -> dict:
    """Transformers' `TrainerState`, less its log. That class refuses keys of our own."""
    control = {
        "should_epoch_stop": False,
        "should_evaluate": False,
        "should_log": False,
        "should_save": False,
        "should_training_stop": stop or totals.step >= info.total_steps,
    }
    callbacks: dict[str, Any] = {"TrainerControl": {"args": control, "attributes": {}}}
    if config.eval.patience:
        callbacks["EarlyStoppingCallback"] = {
            "args": {
                "early_stopping_patience": config.eval.patience,
                "early_stopping_threshold": config.eval.threshold,
            },
            "attributes": {"early_stopping_patience_counter": totals.evals_without_gain},
        }
    return {
        "best_global_step": totals.best_step,
        "best_metric": totals.best_metric,
        "best_model_checkpoint": str(best) if best else None,
        "epoch": totals.step / info.steps_per_epoch,
        "eval_steps": config.eval.every_steps or info.total_steps,
        "global_step": totals.step,
        "is_hyper_param_search": False,
        "is_local_process_zero": True,
        "is_world_process_zero": True,
        "logging_steps": 1,
        "max_steps": info.total_steps,
        "num_input_tokens_seen": totals.tokens,
        "num_train_epochs": math.ceil(info.total_steps / info.steps_per_epoch),
        "save_steps": config.checkpoint.every_steps or info.total_steps,
        "stateful_callbacks": callbacks,
        "total_flos": totals.flops,
        "train_batch_size": config.train.batch_size,
        "trial_name": None,
        "trial_params": None,
    }


def training_metrics(
    config: Config,
    info: RunInfo,
    totals: Totals,
    saves: Saves,
    step_seconds: Sequence[float],
    findings: Sequence[Finding],
) -> dict:
    """A copy, which later steps do not change."""
    flops = totals.flops / totals.device_seconds if totals.device_seconds else None
    epochs, rest = divmod(info.total_steps, info.steps_per_epoch)
    peak = peak_flops(info.device_name)
    return {
        "wall_seconds": totals.wall_seconds,
        "records_seen": totals.records,
        "requested_records": epochs * info.data.get("epoch_records", 0) + rest * config.train.batch_size,
        "truncated_records": info.data.get("truncated_records", 0),
        "rejected_records": info.data.get("rejected_records", 0),
        "optimizer_steps": totals.step - totals.skipped,
        "skipped_steps": totals.skipped,
        "forward_tokens": totals.computed,
        "optimizer_seconds": totals.seconds.get("optimizer", 0.0),
        **asdict(saves),
        "world_size": info.world_size,
        "grad_norm": [dict(epoch) for epoch in totals.grad_norm],
        "weights": "full" if config.adapter.name == "none" else config.adapter.name,
        "peak_device_bytes": totals.peak_device_bytes,
        "peak_rss_bytes": totals.peak_rss_bytes,
        "device": info.device,
        "dtype": config.precision,
        "batch": config.train.batch_size,
        "time_seconds": {
            **totals.seconds,
            "saving": sum(saves.resume_seconds) + saves.backbone_save_seconds,
        },
        "flops_per_sec_per_gpu": flops,
        "utilisation": flops / peak if flops and peak else None,
        "findings": redact(findings),
        "device_name": info.device_name,
        "engine": info.engine,
        "kernels": info.kernels,
        "settings": redact(info.settings),
        "data": redact(info.data),
        "step_seconds": list(step_seconds),
    }


def latest_saves(folder: Path, saves: Saves) -> Saves:
    """A checkpoint cannot hold the time of its own save, but the file written after it does."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        metrics = json.loads((folder / METRICS).read_bytes())
        written = Saves(**{field.name: metrics[field.name] for field in fields(Saves)})
        if len(written.resume_seconds) >= len(saves.resume_seconds):
            return written
    return saves


@dataclass(frozen=True)
class Documents:
    """The two files at one moment. `history` is the log's entries as JSON."""

    state: dict
    history: Sequence[str]
    metrics: dict

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / STATE, self._state_text())
        write_atomically(folder / METRICS, [json.dumps(self.metrics, indent=2, default=str), "\n"])

    def _state_text(self) -> Iterator[str]:
        yield json.dumps(self.state, indent=2).removesuffix("\n}") + ',\n  "log_history": ['
        for index, line in enumerate(self.history):
            yield f"{',' if index else ''}\n    {line}"
        yield "\n  ]\n}\n"
