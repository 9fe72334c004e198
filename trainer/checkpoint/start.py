"""`train.init_from`: a new run's starting weights, from an earlier run or from a PEFT adapter."""

import logging
import math
import shlex
from pathlib import Path
from typing import NoReturn

from trainer.cache import digest
from trainer.checkpoint.base_model import BaseModel, sample_tensors
from trainer.checkpoint.peft_adapter import SETTINGS, TENSORS, PeftAdapter
from trainer.checkpoint.store import Checkpoint, find_checkpoint, modules_with
from trainer.config import Config
from trainer.engines import Engine
from trainer.errors import UserError
from trainer.hub import start_folder
from trainer.model.scorer import Scorer
from trainer.model.weights import BaseWeights

log = logging.getLogger(__name__)

Shapes = dict[str, tuple[int, ...]]


class Start:
    """Opened and checked before any weights load. A weight that the source lacks keeps the base's values."""

    def __init__(self, config: Config, base: BaseModel, scorer: Scorer, weights: BaseWeights) -> None:
        self._config, self._name = config, str(config.train.init_from)
        self._modules = {name for name, _ in scorer.lm.named_modules()}
        self._trained = {name: tuple(p.shape) for name, p in scorer.lm.named_parameters() if p.requires_grad}
        folder = start_folder(config)
        self._source: Checkpoint | PeftAdapter
        if (folder / SETTINGS).exists():
            self._source = self._open_adapter(folder, weights)
            self.identity = digest(sample_tensors(folder / TENSORS))
        elif (folder / "config.json").exists():
            self._refuse("is a whole model. Give it as model.path instead.")
        else:
            self._source = self._open_checkpoint(folder, base)
            self.identity = digest(self._source.contents["checksums"])
        for name, shape in self._source.shapes.items():
            if shape != self._trained.get(name):
                self._refuse(f"was made for another model: {name} has shape {shape}, not {self._trained.get(name)}.")

    def load(self, engine: Engine) -> None:
        for name, piece in engine.masters().items():
            if name in self._source.shapes:
                piece.load(self._source, name)
        engine.refresh()
        log.info("The starting weights are those of %s.", self._name)

    def _open_checkpoint(self, folder: Path, base: BaseModel) -> Checkpoint:
        checkpoint = find_checkpoint(folder, use=None)
        theirs, export = checkpoint.config.adapter, f"trainer export {shlex.quote(str(checkpoint.path))} OUT"
        if checkpoint.base.identity != base.identity:
            self._refuse(f"was trained on another base model, the one that was in {checkpoint.base.folder}.")
        if theirs.name != "none":
            self._check_adapter(checkpoint.shapes, theirs.alpha / theirs.rank, theirs.token_ids, f"`{export} --merge`")
        elif self._config.adapter.name != "none":
            self._refuse(f"is a full fine-tune. Use adapter=none, or run `{export}` and give OUT as model.path.")
        return checkpoint

    def _open_adapter(self, folder: Path, weights: BaseWeights) -> PeftAdapter:
        how = "PEFT's merge_and_unload"
        try:
            adapter = PeftAdapter(folder, weights)
        except ValueError as reason:
            self._refuse(f"cannot be continued, because {reason}. {_merge(how)}")
        self._check_adapter(adapter.shapes, adapter.scale, adapter.token_ids, how)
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
            overrides.append(f"adapter.targets=[{','.join(self._targets(adapted))}]")
        if _with(shapes, "weight") and ours.embeddings != "all":
            overrides.append("adapter.embeddings=all")
        if token_ids and token_ids != ours.token_ids:
            overrides += ["adapter.embeddings=none", f"adapter.token_ids=[{','.join(map(str, token_ids))}]"]
        if overrides:
            self._refuse(
                f"is another adapter than this run's. To continue it, add: {shlex.join(overrides)}\n{_merge(how)}"
            )

    def _targets(self, adapted: set[str]) -> list[str]:
        """Short names, where every layer of that name is adapted."""
        partly = {module.rpartition(".")[2] for module in self._modules - adapted}
        return sorted({module if (leaf := module.rpartition(".")[2]) in partly else leaf for module in adapted})

    def _refuse(self, reason: str) -> NoReturn:
        raise UserError(f"train.init_from={self._name} {reason}") from None


def _with(shapes: Shapes, leaf: str) -> set[str]:
    return set(modules_with(shapes, leaf))


def _merge(how: str) -> str:
    return f"To train on top of it, merge it into its base model with {how}, and give the result as model.path."
