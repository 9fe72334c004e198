"""A checkpoint as a PEFT adapter."""

import math
import shutil
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from trainer.checkpoint.store import Checkpoint, modules_with
from trainer.export.files import write_json
from trainer.export.keys import TEXT_ONLY, KeyLayout, naming_of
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
        save_file(tensors, place / "adapter_model.safetensors", {"format": "pt"})
        write_json(place / "adapter_config.json", _peft_config(checkpoint, base, layout))
        # safetensors lets only the owner read, and a server often runs as someone else.
        shutil.copymode(place / "adapter_config.json", place / "adapter_model.safetensors")


def _peft_config(checkpoint: Checkpoint, base: BaseWeights, layout: KeyLayout) -> dict[str, Any]:
    adapter, naming, adapted = checkpoint.config.adapter, naming_of(base), modules_with(checkpoint.shapes, "lora_A")
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": checkpoint.base.repo or str(base.folder),
        "revision": checkpoint.base.commit,
        "r": adapter.rank,
        "lora_alpha": int(adapter.alpha) if adapter.alpha.is_integer() else adapter.alpha,
        "lora_dropout": adapter.dropout,
        # Whole names: a vision tower has its own `q_proj`, and a class of another layout must find no match.
        "target_modules": [layout.rename(module, naming.own) for module in adapted],
        "fan_in_fan_out": any(isinstance(base.lm.get_submodule(module), Conv1D) for module in adapted),
        "bias": "none",
        "inference_mode": True,
    }
    if modules_with(checkpoint.shapes, "weight"):
        config["modules_to_save"] = [module.rpartition(".")[2] for module in layout]
        config["ensure_weight_tying"] = naming.tied
    if modules := modules_with(checkpoint.shapes, "token_rows"):
        config["trainable_token_indices"] = {module.rpartition(".")[2]: adapter.token_ids for module in modules}
    return config
