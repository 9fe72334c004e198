"""Scores a model, an adapter, a run or a checkpoint on a data set, with the code that evaluates during training."""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainer.cache import read_note
from trainer.checkpoint.base_model import BaseModel
from trainer.checkpoint.export import RECORD
from trainer.checkpoint.export_keys import TEXT_ONLY
from trainer.checkpoint.folder import FINAL, FINISHED
from trainer.checkpoint.paths import checkpoint_paths
from trainer.checkpoint.peft_adapter import SETTINGS, PeftAdapter
from trainer.checkpoint.start import Start
from trainer.checkpoint.store import MANIFEST, find_checkpoint, modules_with
from trainer.config import Config
from trainer.config.compose import validate
from trainer.config.schema import AdapterConfig
from trainer.data import Corpus, load_corpus
from trainer.distributed import Job
from trainer.errors import UserError
from trainer.hub import is_hub_id, model_folder, start_folder
from trainer.learner import Learner
from trainer.metrics import RunInfo
from trainer.metrics.entries import eval_entry
from trainer.model.build import compute_dtype, open_model
from trainer.model.skeleton import build_skeleton, read_text_config
from trainer.model.weights import BaseWeights
from trainer.planner import Workload
from trainer.reference import build_task
from trainer.run import evaluate

log = logging.getLogger(__name__)

TEMPLATE = {"renderer", "chat_template", "template_args"}
RENDERING = TEMPLATE | {"date", "add_tokens", "thinking", "train_on"}


def score(config: Config, job: Job, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """The `eval_*` metrics. Every rank calls it, and gets the same losses. `overrides` are the command's."""
    config = config.model_copy(deep=True)
    _inherit(config, _settle(config), overrides)
    corpus = _corpus(config)
    base = BaseModel.of(config)
    model = open_model(config, Path(base.folder))
    start = Start(config, base, *model) if config.train.init_from else None
    half = int(corpus.eval.column("tokens").sum()) // 2  # a forward pass is half of training's work
    workload = Workload(int(corpus.eval.column("longest").max()), run_tokens=half, trains=False)
    learner = Learner(config, job.connect(), workload, model)
    task = build_task(learner, corpus, None)  # before the tuned weights, because DPO's reference is the base
    assert task is not None
    if start:
        start.load(learner.engine)
    record = evaluate(task, corpus, 0)
    assert record is not None
    info = RunInfo(0, 1, learner.world.size, learner.world.device.type, "", None, "", {}, {}, {})
    by_token = config.objective.name == "sft"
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


def _settle(config: Config) -> dict[str, Any]:
    """Put the base in `model.path`, what was trained in `train.init_from`, and set what goes with it.

    Returns the `data.*` keys that it was trained with.
    """
    config.optim.name = "sgd"  # which keeps no state
    if config.model.path and _has_only_result(run := Path(config.model.path).expanduser()):
        config.model.path = str(run / FINAL)
    if config.model.path and _is_trained(Path(config.model.path).expanduser()):
        if config.train.init_from:
            raise UserError(f"model.path={config.model.path} is not a base model, so leave train.init_from out.")
        config.model.path, config.train.init_from = None, config.model.path
    if config.train.init_from is None:
        if config.objective.name == "dpo":
            raise UserError("objective=dpo compares a tuned model with its base. Give a run or an adapter to score.")
        config.adapter = _frozen(config)
        return _rendering(model_folder(config, weights=False))
    folder = start_folder(config)
    if (folder / SETTINGS).exists():
        _follow_adapter(config, folder)
        return _rendering(folder.parent if folder.name == TEXT_ONLY else folder, adapter=True)
    if (folder / "config.json").exists():
        raise UserError(f"train.init_from={config.train.init_from} is a whole model. Give it as model.path instead.")
    return _follow_checkpoint(config, folder)


def _has_only_result(run: Path) -> bool:
    return (run / FINISHED).exists() and not checkpoint_paths(run)


def _is_trained(folder: Path) -> bool:
    """Whether it is an adapter, a checkpoint or a run, which all need a base model."""
    marks = (folder / SETTINGS).exists() or (folder / MANIFEST).exists() or bool(checkpoint_paths(folder))
    return marks and not (folder / "config.json").exists()


def _frozen(config: Config) -> AdapterConfig:
    """The smallest new adapter. It changes nothing, and spares the base its fp32 copy and gradients."""
    return AdapterConfig(name="qlora" if config.adapter.name == "qlora" else "lora", rank=1, embeddings="none")


def _follow_checkpoint(config: Config, folder: Path) -> dict[str, Any]:
    checkpoint = find_checkpoint(folder, use=None)
    theirs = checkpoint.config
    config.train.init_from, config.adapter = str(checkpoint.path), theirs.adapter
    config.model.path = config.model.path or str(checkpoint.base_folder())
    if config.data.path is None and config.data.eval_path is None:
        config.objective = theirs.objective
        return theirs.data.model_dump()
    return theirs.data.model_dump(include=RENDERING)


def _follow_adapter(config: Config, folder: Path) -> None:
    config.adapter = _frozen(config)
    try:
        if config.model.path is None:
            settings = json.loads((folder / SETTINGS).read_bytes())
            config.model.path, config.model.revision = _named_base(settings, folder), settings.get("revision")
        adapter = PeftAdapter(folder, _plain_base(config))
    except json.JSONDecodeError as error:
        raise UserError(f"{folder / SETTINGS} is not JSON: {error}. Fix it, or copy the adapter again.") from None
    except ValueError as reason:
        raise UserError(
            f"The adapter in {folder} cannot be scored: {reason}. "
            "Merge it into its base model with PEFT's merge_and_unload, and give the result as model.path."
        ) from None
    config.adapter.targets = modules_with(adapter.shapes, "lora_A")
    config.adapter.rank = next((shape[0] for name, shape in adapter.shapes.items() if name.endswith(".lora_A")), 1)
    config.adapter.alpha, config.adapter.token_ids = adapter.scale * config.adapter.rank, adapter.token_ids
    if modules_with(adapter.shapes, "weight"):
        config.adapter.embeddings = "all"


def _named_base(settings: Any, folder: Path) -> str:
    base = settings.get("base_model_name_or_path") if isinstance(settings, dict) else None
    if isinstance(base, str) and (is_hub_id(base) or (base and Path(base).is_dir())):
        return base
    raise UserError(
        f"The adapter in {folder} names {base!r} as its base model, which is not here. "
        f"Give model.path=BASE train.init_from={folder}."
    )


def _plain_base(config: Config) -> BaseWeights:
    folder = model_folder(config)
    return BaseWeights(folder, build_skeleton(read_text_config(folder), compute_dtype(config)))


def _rendering(folder: Path, adapter: bool = False) -> dict[str, Any]:
    """How an export's data was rendered. A whole model's template is found with its tokenizer."""
    rendering = (read_note(folder / RECORD) or {}).get("data", {})
    if adapter and rendering.get("renderer") != "role_colon" and (folder / "chat_template.jinja").exists():
        rendering["chat_template"] = str(folder / "chat_template.jinja")
    return rendering


def _inherit(config: Config, trained: dict[str, Any], overrides: Sequence[str]) -> None:
    """Take the `data.*` keys that the command leaves alone. A renderer or template replaces all three."""
    named = {match[1] for word in overrides if (match := re.match(r"\+*data\.(\w+)=", word))}
    given = config.data.model_dump(exclude_defaults=True) | config.data.model_dump(include=named)
    if given.keys() & {"renderer", "chat_template"}:
        trained = {key: value for key, value in trained.items() if key not in TEMPLATE}
    config.data = validate({"data": trained | given}).data
