"""Turns a checkpoint into a folder that PEFT, Transformers and vLLM load. It needs one process and no GPU."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from trainer.checkpoint.model_digests import model_digests
from trainer.checkpoint.records import CARD, export_damage, export_record, write_export_record
from trainer.checkpoint.store import WEIGHTS, Checkpoint
from trainer.errors import UserError
from trainer.export.card import Kind, model_card
from trainer.export.files import write_small_files
from trainer.export.model import write_model
from trainer.export.peft_adapter import PeftSettings, write_adapter
from trainer.export.reference_model import has_reference_model, write_reference_adapter
from trainer.model.skeleton import build_skeleton, read_text_config
from trainer.model.weights import BaseWeights
from trainer.utils.files import digest, drafting

RECORDED_DATA = {"renderer", "date", "add_tokens", "thinking", "train_on"}


def export(checkpoint: Checkpoint, out: Path, merge: bool = False, base_folder: Path | None = None) -> None:
    """`out` appears whole or not at all. It must be new or empty, or hold this very export already.

    `base_folder` is where the base model is now, if it has moved since training.
    """
    out, kind = Path(out).expanduser().resolve(), kind_of(checkpoint, merge)
    weights = sorted(item for item in checkpoint.contents["checksums"].items() if item[0].startswith(f"{WEIGHTS}/"))
    record = {"kind": kind, "step": checkpoint.step, "weights": digest(checkpoint.base.identity, weights)}
    if _holds(out, record):
        return
    run = checkpoint.contents.get("run")
    if run and checkpoint.step and not checkpoint.contents["optimizer_steps"]:
        raise UserError(f"{checkpoint.path} is untrained: every step up to it was skipped, as no gradient was finite.")
    folder = checkpoint.base_folder(base_folder)
    checkpoint, config = _Finite(checkpoint), checkpoint.config
    overrides, adapter = config.model.overrides, config.adapter
    base = BaseWeights(folder, build_skeleton(read_text_config(folder, overrides), torch.float32))
    with _drafting(out, checkpoint) as draft:
        write_small_files(folder, draft, checkpoint.serving, config.data.add_tokens, kind == "adapter", overrides)
        (draft / CARD).write_bytes(model_card(checkpoint, kind, base).encode())
        if kind == "adapter":
            write_adapter(checkpoint, base, draft)
            if has_reference_model(run):
                write_reference_adapter(checkpoint, base, draft)
            checks = {"base": checkpoint.base.parts, "adapter": PeftSettings(draft).arithmetic}
        else:
            write_model(checkpoint, base, draft)
            checks = {"model": model_digests(draft, None)}
        settings = {
            "checkpoint": checkpoint.identity,
            "data": config.data.model_dump(include=RECORDED_DATA),
            "overrides": overrides,
            "adapter": {"reset_ids": adapter.reset_ids} | ({"name": "qlora"} if adapter.name == "qlora" else {}),
            "objective": config.objective.model_dump(),
            "reference": has_reference_model(run),
        }
        write_export_record(draft, record | settings, checks)


class _Finite(Checkpoint):
    """Checks the weights as the export reads them, which spares it a pass of its own."""

    def __init__(self, opened: Checkpoint) -> None:
        vars(self).update(vars(opened))

    def read(self, name: str, start: int, stop: int) -> Tensor:
        values = super().read(name, start, stop)
        if not values.isfinite().all():
            raise UserError(f"{name} in {self.path} is not finite: training diverged. Export an earlier checkpoint.")
        return values


def kind_of(checkpoint: Checkpoint, merge: bool) -> Kind:
    return "full" if checkpoint.config.adapter.name == "none" else "merged" if merge else "adapter"


def _holds(out: Path, record: dict[str, Any]) -> bool:
    with suppress(UserError):
        return record.items() <= export_record(out).items() and not export_damage(out)
    return False


@contextmanager
def _drafting(out: Path, checkpoint: Checkpoint) -> Iterator[Path]:
    """A hidden folder, which becomes `out` once all of it is on the disk."""
    try:
        _check_free(out)
        with drafting(out) as draft:
            yield draft
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"Cannot write the export {out}: {getattr(error, 'strerror', None) or error}. The checkpoint is whole. "
            f"Give `trainer export` {checkpoint.path} and a folder that has room and can be written."
        ) from None


def _check_free(out: Path) -> None:
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise UserError(
            f"{out} holds something else or a damaged export, and an export overwrites nothing. "
            "Move it, or give a new folder."
        )
    if out.is_mount() or out == Path.cwd():
        raise UserError(f"An export cannot take the place of {out}. Give a new folder in it, such as {out / 'model'}.")
