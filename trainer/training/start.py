"""`train.init_from`: a new run's starting weights, from an earlier run or from a PEFT adapter."""

import logging
import math
import shlex
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from trainer.checkpoint.base_model import BaseModel
from trainer.checkpoint.records import export_check
from trainer.checkpoint.store import Checkpoint, modules_with, open_checkpoint
from trainer.config import Config
from trainer.engines import Engine, Piece
from trainer.errors import UserError
from trainer.export.files import read_serving
from trainer.export.keys import export_root
from trainer.export.peft_adapter import SETTINGS, PeftAdapter
from trainer.export.reference_model import identities_of
from trainer.model.scorer import Scorer
from trainer.model.weights import BaseWeights
from trainer.resources.hub import start_folder

log = logging.getLogger(__name__)

Shapes = dict[str, tuple[int, ...]]
Origin = str | Path  # the value of `train.init_from`, or a folder that takes its place
PEFT_MERGE = "PEFT's merge_and_unload"


class Start:
    """Opened and checked before any weights load. A weight that the source lacks keeps the base's values."""

    def __init__(self, config: Config, base: BaseModel, scorer: Scorer, weights: BaseWeights, source: Origin) -> None:
        self._config, self._name = config, str(source)
        self._modules = {name for name, _ in scorer.lm.named_modules()}
        self._trained = {name: tuple(p.shape) for name, p in scorer.lm.named_parameters() if p.requires_grad}
        folder = source if isinstance(source, Path) else start_folder(config)
        self._source: Checkpoint | PeftAdapter
        if (folder / SETTINGS).exists():
            self._source = self._open_adapter(folder, base, weights)
            self._token_ids, self.serving = self._source.token_ids, read_serving(export_root(folder))
        else:
            self._source = self._open_checkpoint(folder, base)
            self._token_ids, folder = self._source.config.adapter.token_ids, self._source.path
            self.serving = self._source.serving
        self.identities = identities_of(folder)
        for name, shape in self._source.shapes.items():
            ours = self._trained.get(name)
            if ours and name.endswith(".token_rows"):  # this run may train more tokens
                ours = (len(self._token_ids), ours[1])
            if shape != ours:
                self._refuse(f"was made for another model: {name} has shape {shape}, not {ours}.")

    def load(self, engine: Engine) -> None:
        for name, piece in engine.masters().items():
            if name in self._source.shapes and name.endswith(".token_rows"):
                self._load_rows(piece, name)
            elif name in self._source.shapes:
                piece.load(self._source, name)
        engine.refresh()
        log.info("Loaded the weights of %s.", self._name)

    def _load_rows(self, piece: Piece, name: str) -> None:
        """Each of the source's rows goes to its token's place among ours, as far as this rank holds that."""
        width = piece.shape[1]
        for row, token in enumerate(self._token_ids):
            place = self._config.adapter.token_ids.index(token) * width - piece.start
            low, high = max(place, 0), min(place + width, len(piece.values))
            if low < high:
                start = row * width + low - place
                piece.values[low:high].copy_(self._source.read(name, start, start + high - low))

    def _open_checkpoint(self, folder: Path, base: BaseModel) -> Checkpoint:
        checkpoint = open_checkpoint(folder)
        theirs, export = checkpoint.config.adapter, f"trainer export {shlex.quote(str(checkpoint.path))} OUT"
        if changes := checkpoint.base.changes_in(base):
            self._refuse(f"was trained on another base model, the one that was in {checkpoint.base.folder}: {changes}.")
        if theirs.name != "none":
            self._check_adapter(checkpoint.shapes, theirs.alpha / theirs.rank, theirs.token_ids, f"`{export} --merge`")
        elif self._config.adapter.name != "none":
            self._refuse(f"is a full fine-tune. Use adapter=none, or run `{export}` and give OUT as model.path.")
        return checkpoint

    def _open_adapter(self, folder: Path, base: BaseModel, weights: BaseWeights) -> PeftAdapter:
        try:
            adapter = PeftAdapter(folder, weights)
        except ValueError as reason:
            raise unusable_adapter(self._config, reason) from None
        # Any other model.path is the user's own choice.
        named = adapter.base == base.folder or (adapter.base, adapter.revision) == (base.repo, base.commit)
        parts = export_check(export_root(folder), "base")
        if named and parts and (changes := replace(base, parts=parts).changes_in(base)):
            self._refuse(f"was trained on another base model: {changes}. Put the original back.")
        self._check_adapter(adapter.shapes, adapter.scale, adapter.token_ids, PEFT_MERGE)
        return adapter

    def _check_adapter(self, shapes: Shapes, scale: float, token_ids: list[int], how: str) -> None:
        ours, adapted = self._config.adapter, _with(shapes, "lora_A")
        if not adapted or adapted != _with(shapes, "lora_B"):
            self._refuse("does not hold both LoRA matrices of each of its layers. Save or copy it again.")
        rank = shapes[f"{min(adapted)}.lora_A"][0]
        overrides = ["adapter=lora"] if ours.name == "none" else []
        if overrides or rank != ours.rank or not math.isclose(scale, ours.alpha / ours.rank):
            overrides += [f"adapter.rank={rank}", f"adapter.alpha={scale * rank:.15g}"]
        if adapted != _with(self._trained, "lora_A"):
            overrides.append(f"adapter.targets=[{','.join(short_targets(adapted, self._modules))}]")
        if _with(shapes, "weight") and ours.embeddings != "all":
            overrides.append("adapter.embeddings=all")
        if not set(token_ids) <= set(ours.token_ids):
            overrides += ["adapter.embeddings=auto"]
        if overrides:
            self._refuse(
                f"is another adapter than this run's. To continue it, add: {shlex.join(overrides)}\n"
                f"Or train a new one on top of it. {merge_advice(how)}"
            )

    def _refuse(self, reason: str) -> NoReturn:
        raise UserError(f"train.init_from={self._name} {reason}") from None


def short_targets(adapted: set[str], modules: set[str]) -> list[str]:
    """`adapter.targets` for the adapted modules: short names, where every module of that name is adapted."""
    partly = {module.rpartition(".")[2] for module in modules - adapted}
    return sorted({module if (leaf := module.rpartition(".")[2]) in partly else leaf for module in adapted})


def unusable_adapter(config: Config, reason: ValueError) -> UserError:
    return UserError(
        f"The adapter {config.train.init_from} cannot be used, because {reason}. {merge_advice(PEFT_MERGE)}"
    )


def _with(shapes: Shapes, leaf: str) -> set[str]:
    return set(modules_with(shapes, leaf))


def merge_advice(how: str) -> str:
    return f"Merge it into its base model with {how}, and give the result as model.path."
