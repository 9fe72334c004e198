"""A checkpoint as a PEFT adapter."""

import math
import shutil
from pathlib import Path

from peft import LoraConfig
from safetensors.torch import save_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from trainer.checkpoint.store import Checkpoint, modules_with
from trainer.export.keys import TEXT_ONLY, KeyLayout, naming_of
from trainer.export.peft_adapter import SETTINGS, TENSORS
from trainer.export.rounding import narrow
from trainer.model.weights import BaseWeights


def whole(checkpoint: Checkpoint, name: str) -> Tensor:
    shape = checkpoint.shapes[name]
    return checkpoint.read(name, 0, math.prod(shape)).view(shape)


def write_adapter(checkpoint: Checkpoint, base: BaseWeights, folder: Path) -> None:
    naming, weights = naming_of(base), {}
    for name in checkpoint.shapes:
        # LoRA's matrices stay in fp32, as PEFT keeps them. It loads a whole matrix in the base's type.
        values = whole(checkpoint, name)
        weights[name] = narrow(checkpoint, base, name, base.keys[name], 0, values) if name in base.keys else values
    for layout, place in zip(naming.layouts, [folder, folder / TEXT_ONLY], strict=False):
        tensors: dict[str, Tensor] = {}
        for name, tensor in weights.items():
            first, *copies = naming.keys(name, layout)
            tensors |= {first: tensor} | {key: tensor.clone() for key in copies}
        if place != folder:
            place.mkdir()
        save_file(tensors, place / TENSORS, {"format": "pt"})
        _peft_config(checkpoint, base, layout).save_pretrained(place)
        # safetensors lets only the owner read, and a server often runs as someone else.
        shutil.copymode(place / SETTINGS, place / TENSORS)


def _peft_config(checkpoint: Checkpoint, base: BaseWeights, layout: KeyLayout) -> LoraConfig:
    adapter, naming, adapted = checkpoint.config.adapter, naming_of(base), modules_with(checkpoint.shapes, "lora_A")
    embeddings, rows = (modules_with(checkpoint.shapes, leaf) for leaf in ("weight", "token_rows"))
    config = LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=checkpoint.base.repo or str(base.folder),
        revision=checkpoint.base.commit,
        r=adapter.rank,
        lora_alpha=int(adapter.alpha) if adapter.alpha.is_integer() else adapter.alpha,
        lora_dropout=adapter.dropout,
        fan_in_fan_out=any(isinstance(base.lm.get_submodule(module), Conv1D) for module in adapted),
        inference_mode=True,
        modules_to_save=[module.rpartition(".")[2] for module in layout] if embeddings else None,
        ensure_weight_tying=bool(embeddings) and naming.tied,
        trainable_token_indices={module.rpartition(".")[2]: adapter.token_ids for module in rows} or None,
    )
    # Whole names: a vision tower has its own `q_proj`, and a class of another layout must find no match.
    # The constructor would make them a set, whose order differs from one process to the next.
    config.target_modules = [layout.rename(module, naming.own) for module in adapted]
    return config
