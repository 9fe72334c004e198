"""`trainer eval` scores a model, an adapter, a run or a checkpoint on a data set, as training evaluates."""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from trainer.checkpoint.base_model import BaseModel
from trainer.checkpoint.records import FINISHED, export_record
from trainer.checkpoint.store import MANIFEST, open_checkpoint
from trainer.config import Config
from trainer.config.compose import INHERITABLE, validate
from trainer.config.schema import AdapterConfig
from trainer.data import Corpus, load_corpus
from trainer.distributed.job import Job
from trainer.errors import UserError
from trainer.export.keys import export_root
from trainer.export.peft_adapter import SETTINGS
from trainer.export.reference_model import IN_EXPORT, IN_RUN, find_reference_model, has_reference_model
from trainer.metrics import RunInfo
from trainer.metrics.entries import eval_entry
from trainer.planner import Workload
from trainer.resources.hub import model_folder, start_folder
from trainer.resources.run_paths import checkpoint_paths
from trainer.training.assembly import StartedLearner, default_precision, settle_precision
from trainer.training.divergence import Divergence
from trainer.training.inheritance import read_heritage, record_of, with_heritage
from trainer.training.reference import build_task
from trainer.training.run_folder import FINAL
from trainer.training.step import evaluate

log = logging.getLogger(__name__)

RENDERING = {"date", "thinking", "train_on"}
INHERITED = {"renderer", "chat_template", "template_args", "add_tokens"}  # as in training, from `with_heritage`


class Trained(NamedTuple):
    """What scoring takes from the source of the weights."""

    data: dict[str, Any]  # the `data.*` keys that it was trained with
    objective: dict[str, Any] | None = None
    reference: Path | None = None  # the weights that DPO compares it with, unless those are the base's


def run(config: Config, job: Job, overrides: list[str]) -> None:
    metrics = score(config, job, overrides)
    if job.rank == 0:
        print(json.dumps(metrics, indent=2))


def score(config: Config, job: Job, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """The `eval_*` metrics. Every rank calls it, and gets the same losses. `overrides` are the command's."""
    config = config.model_copy(deep=True)
    settle_precision(config, job.share("precision", default_precision()))
    trained = _settle(config)
    _follow_data(config, trained.data, overrides)
    if trained.objective and trained.objective["name"] == config.objective.name:
        config.objective = validate({"objective": trained.objective | _given(config, "objective", overrides)}).objective
    config = with_heritage(config, read_heritage(config))
    corpus = _corpus(config)
    half = int(corpus.eval.column("tokens").sum()) // 2  # a forward pass is half of training's work
    workload = Workload(int(corpus.eval.column("longest").max()), run_tokens=half, trains=False)
    base = BaseModel.of(config, job)
    learner = StartedLearner(config, base, job, workload, trained.reference, later=config.train.init_from)
    task = build_task(learner, corpus, None)  # a reference is scored here, before the tuned weights are loaded
    assert task is not None
    if learner.later:
        learner.later.load(learner.engine)
    record = evaluate(task, corpus, 0)
    assert record is not None
    Divergence(learner, job).check_evaluation(record, corpus.eval)
    info = RunInfo(0, 1, learner.world.size, learner.world.device.type, "", None, "", {}, {}, {})
    by_token = task.objective.perplexity
    entry = eval_entry(record, info, perplexity=by_token)
    counts = {"records": len(record.rows)} | ({"targets": sum(row.count for row in record.rows)} if by_token else {})
    return {key: value for key, value in entry.items() if key.startswith("eval_")} | counts


def _corpus(config: Config) -> Corpus:
    """`eval` is the held-out data, or all the data if none is held out."""
    data = config.data
    if data.eval_path is not None and data.eval_path != data.path:
        data.path = None
    corpus = load_corpus(config)
    log.info("\n".join(corpus.describe()))
    if len(corpus.eval):
        log.info("Scoring the %d held-out records.", len(corpus.eval))
        return corpus
    log.info("Nothing is held out, so all %d records are scored.", len(corpus.train))
    return replace(corpus, eval=corpus.train)


def _settle(config: Config) -> Trained:
    """Put the base in `model.path` and what was trained in `train.init_from`, whose own adapter settings count."""
    config.optim.name = "sgd"  # which keeps no state
    if config.model.path and _has_only_result(folder := Path(config.model.path).expanduser()):
        config.model.path = str(folder / FINAL)
    if config.model.path and _is_trained(Path(config.model.path).expanduser()):
        if config.train.init_from:
            raise UserError(f"model.path={config.model.path} is not a base model, so leave train.init_from out.")
        config.model.path, config.train.init_from = None, config.model.path
    if config.train.init_from is None:
        if config.objective.build().reference:
            what = f"objective={config.objective.name} compares a tuned model with its base"
            raise UserError(f"{what}. Give a run or an adapter to score.")
        # The smallest new adapter. It changes nothing, and spares the base its fp32 copy and gradients.
        config.adapter = AdapterConfig(**_quantization(config), rank=1, embeddings="none")
        return Trained(export_record(model_folder(config, weights=False)).get("data", {}))
    folder = start_folder(config)
    if (folder / SETTINGS).exists():
        return _follow_adapter(config, export_root(folder))
    return Trained({}) if (folder / "config.json").exists() else _follow_checkpoint(config, folder)


def _has_only_result(run: Path) -> bool:
    return (run / FINISHED).exists() and not checkpoint_paths(run)


def _is_trained(folder: Path) -> bool:
    """Whether it is an adapter, a checkpoint or a run, which all need a base model."""
    marks = (folder / SETTINGS).exists() or (folder / MANIFEST).exists() or bool(checkpoint_paths(folder))
    return marks and not (folder / "config.json").exists()


def _quantization(config: Config) -> dict[str, Any]:
    """All that counts of the command's adapter settings: whether it asks for a 4-bit or a 16-bit base."""
    return config.adapter.model_dump(include={"name"}, exclude_unset=True) if config.adapter.name != "none" else {}


def _follow_checkpoint(config: Config, folder: Path) -> Trained:
    checkpoint = open_checkpoint(folder)
    theirs, own_data = checkpoint.config, config.data.path is None and config.data.eval_path is None
    config.train.init_from, config.adapter = str(checkpoint.path), AdapterConfig()
    config.model.path = config.model.path or str(checkpoint.base_folder())
    if own_data:
        config.objective.name = theirs.objective.name
    reference = _reference(config, checkpoint.path.parent, checkpoint.contents.get("run"))
    return Trained(
        theirs.data.model_dump(include=None if own_data else RENDERING), theirs.objective.model_dump(), reference
    )


def _follow_adapter(config: Config, folder: Path) -> Trained:
    config.adapter = AdapterConfig(**_quantization(config))
    record, reference = export_record(folder), None
    if config.objective.build().reference and record.get("reference", (folder / IN_EXPORT).exists()):
        if not (reference := folder / IN_EXPORT).exists():
            raise UserError(
                f"{folder} lacks the adapter that its DPO run began with, which is its reference. "
                f"Copy that adapter to {reference}."
            )
    elif record and "reference" not in record:  # an export of version 0.1.0, of which only its run's folder knows
        reference = _reference(config, folder.parent, record_of(folder.parent))
    return Trained(record.get("data", {}), record.get("objective"), reference)


def _reference(config: Config, run_dir: Path, run: dict[str, Any] | None) -> Path | None:
    if not (config.objective.build().reference and run and has_reference_model(run)):
        return None
    if found := find_reference_model(run_dir, run):
        return found
    raise UserError(
        f"The reference of this DPO run is the weights that it began with. {run_dir / IN_RUN} is missing or damaged, "
        f"and {run['config']['train']['init_from']} is gone or has changed. Put either back."
    )


def _follow_data(config: Config, trained: dict[str, Any], overrides: Sequence[str]) -> None:
    """Take the `data.*` keys that the command leaves alone."""
    given = _given(config, "data", overrides) | config.data.model_dump(
        include={*INHERITABLE["data"]}, exclude_unset=True
    )
    config.data = validate({"data": {key: trained[key] for key in trained.keys() - INHERITED} | given}).data


def _given(config: Config, section: str, overrides: Sequence[str]) -> dict[str, Any]:
    """A section's keys that the command names, or that differ from their defaults."""
    named = {match[1] for word in overrides if (match := re.match(rf"\+*{section}\.(\w+)=", word))}
    values: dict[str, Any] = getattr(config, section).model_dump(exclude_defaults=True)
    return values | getattr(config, section).model_dump(include=named)
