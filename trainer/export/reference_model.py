"""The weights that a DPO run began with. The run and its exports keep a copy, so that they can be scored later."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.checkpoint.model_digests import sample_tensors
from trainer.checkpoint.records import export_damage, export_record
from trainer.checkpoint.state import HostSnapshot
from trainer.checkpoint.store import Checkpoint, open_checkpoint
from trainer.config import Config
from trainer.config.schema import ObjectiveConfig
from trainer.errors import UserError
from trainer.export.peft_adapter import SETTINGS, TENSORS, PeftSettings, write_adapter
from trainer.model.weights import BaseWeights
from trainer.resources.hub import start_folder
from trainer.utils.digests import content_digest
from trainer.utils.files import digest, remove

IN_RUN, IN_EXPORT = "reference-model", "reference"


def has_reference_model(run: dict[str, Any] | None) -> bool:
    """Whether the run with this record has a reference other than its base model."""
    return bool(run and run["start"] and ObjectiveConfig(**run["config"]["objective"]).build().reference)


def keep_reference_model(host_copy: HostSnapshot, run_dir: Path, identity: str) -> None:
    """Store the learner's weights, which must be the starting ones. Collective."""
    path, world = run_dir / IN_RUN, host_copy.learner.world
    if world.rank == 0 and path.exists():
        remove(path)
    host_copy.save(path, {"start": identity}, moments=False)


def kept_reference_model(run_dir: Path, run: dict[str, Any]) -> Path | None:
    """The run's own copy, if it is sound."""
    with suppress(UserError):
        copy = Checkpoint(run_dir / IN_RUN)
        if copy.contents["start"] == run["start"]:
            if copy.config.adapter.name != "none":  # a whole model is checked as it is loaded
                copy.check_weights()
            return copy.path
    return None


def find_reference_model(run_dir: Path, run: dict[str, Any]) -> Path | None:
    """The run's own copy, or else its `train.init_from`, if that is unchanged."""
    if kept := kept_reference_model(run_dir, run):
        return kept
    with suppress(UserError):
        source = start_folder(Config.model_validate(run["config"]), download=False)
        if run["start"] in identities_of(source):
            return source
    return None


def write_reference_adapter(checkpoint: Checkpoint, base: BaseWeights, export: Path) -> None:
    """If it is gone, the export still serves, and `trainer eval` says what it lacks."""
    if source := find_reference_model(checkpoint.path.parent, checkpoint.contents["run"]):
        (folder := export / IN_EXPORT).mkdir()
        if (source / SETTINGS).exists():
            for name in (SETTINGS, TENSORS):
                shutil.copyfile(source / name, folder / name)
        else:
            write_adapter(open_checkpoint(source), base, folder)


def identities_of(folder: Path) -> list[str]:
    """Digests of the weights in an adapter's folder, a run or a checkpoint. A new run records the first."""
    if not (folder / SETTINGS).exists():
        return [open_checkpoint(folder).identity]
    try:
        peft = PeftSettings(folder)
        sampled = digest(sample_tensors(folder / TENSORS))  # what a run in checkpoint format 1 recorded
    except ValueError as reason:
        raise UserError(f"Cannot read the adapter in {folder}: {reason}.") from None
    exported = export_record(folder).get("checkpoint")  # the same weights
    sound = exported and not export_damage(folder, only=[TENSORS])
    return [digest(content_digest(folder / TENSORS), *peft.arithmetic), sampled, *([str(exported)] if sound else [])]
