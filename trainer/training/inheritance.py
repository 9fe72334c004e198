"""What a run takes over with the weights in `train.init_from`: base model, adapter settings, template, added tokens."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.checkpoint.records import FINISHED, export_record, read_record
from trainer.config import Config
from trainer.config.compose import validate
from trainer.errors import UserError
from trainer.resources.hub import start_folder
from trainer.resources.model_config import LAYER_COUNTS, joined_overrides
from trainer.resources.run_paths import checkpoint_paths
from trainer.utils.files import digest, write_file

log = logging.getLogger(__name__)

# JSON values: keys of the sections `model`, `adapter` and `data`, and the chat `template`'s text.
Heritage = dict[str, Any]


def preview(config: Config, download: bool = True) -> Config:
    """The config that a run would have, for commands that may look ahead to a stage whose source is yet to come."""
    try:
        heritage = run_heritage(config, download)
    except UserError as error:
        log.warning("The run's settings may differ, because nothing can be inherited now: %s", error)
        return config
    return with_heritage(config, heritage)


def has_begun(config: Config) -> bool:
    """Whether the run's folder holds a run from the same `train.init_from`."""
    past = _past(config)
    return past is not None and past["config"]["train"]["init_from"] == config.train.init_from


def run_heritage(config: Config, download: bool = True) -> Heritage:
    """A run that has begun keeps what it inherited then, so that it resumes without its source."""
    if (config.train.init_from or _own_export(config)) and (past := _past(config)):
        return past.get("heritage", {})
    return read_heritage(config, download)


def read_heritage(config: Config, download: bool = True) -> Heritage:
    if not config.train.init_from:  # a whole model's template and tokens are found with its tokenizer
        record = _own_export(config)
        heritage: Heritage = {}
        if record.get("data", {}).get("renderer") == "role_colon":
            heritage["data"] = {"renderer": "role_colon"}
        if cut := {key: value for key, value in record.get("overrides", {}).items() if key in LAYER_COUNTS}:
            heritage["model"] = {"overrides": cut}  # its files still hold the layers that were left out
        return heritage
    # Imported here, as they load PyTorch, which `trainer inspect` otherwise does without.
    from trainer.training.start_settings import settings_in

    return settings_in(start_folder(config, download), config, download)


def with_heritage(config: Config, heritage: Heritage) -> Config:
    """Keys that were given stay. Tokens add up, the inherited ones first, so that their ids do not move."""
    if not heritage:
        return config
    values = config.model_dump(exclude={"optim": {"lr"} - config.optim.model_fields_set})
    if "precision" not in config.model_fields_set:
        del values["precision"]
    model, adapter, data = values["model"], values["adapter"], values["data"]

    theirs = heritage.get("model", {})
    if model["path"] in (None, theirs.get("path")):
        model |= {"path": theirs.get("path"), "revision": model["revision"] or theirs.get("revision")}
    model["overrides"] = joined_overrides(theirs.get("overrides", {}), model["overrides"])

    theirs = heritage.get("adapter", {})
    adapter |= {key: value for key, value in theirs.items() if key not in config.adapter.model_fields_set}
    adapter["token_ids"] = config.adapter.token_ids
    if adapter["name"] != "none" and adapter["embeddings"] != "all":
        adapter["token_ids"] = _joined(theirs.get("token_ids", []), adapter["token_ids"])

    theirs = heritage.get("data", {})
    data["add_tokens"] = _joined(theirs.get("add_tokens", []), data["add_tokens"])
    if "renderer" not in config.data.model_fields_set and not data["chat_template"]:
        data["renderer"] = theirs.get("renderer", data["renderer"])
    template = heritage.get("template")
    if template and data["renderer"] == "chat_template" and "chat_template" not in config.data.model_fields_set:
        data["template_args"] = theirs.get("template_args", {}) | data["template_args"]
        path = config.cache_dir / "templates" / f"{digest(template)}.jinja"
        if not path.exists() or path.read_bytes() != template.encode():  # a prepared cache may be read-only
            write_file(path, template)
        data["chat_template"] = str(path)
    return validate(values)


def _past(config: Config) -> dict[str, Any] | None:
    past = record_of(config.run_dir)
    return past if past and bool(past["config"]["train"]["init_from"]) == bool(config.train.init_from) else None


def _joined(inherited: list[Any], given: list[Any]) -> list[Any]:
    return inherited + [each for each in given if each not in inherited]


def _own_export(config: Config) -> dict[str, Any]:
    """The record of the export that `model.path` names, if it names one."""
    return export_record(Path(config.model.path).expanduser()) if config.model.path else {}


def record_of(run_dir: Path) -> dict[str, Any] | None:
    """What a run's folder says of its run. Damage is left to `RunFolder`, which reports it."""
    for path in checkpoint_paths(run_dir).values():
        from trainer.checkpoint.store import Checkpoint, Damaged

        with suppress(Damaged):
            return Checkpoint(path).contents.get("run")
    with suppress(ValueError):
        return read_record(run_dir / FINISHED)
    return None
