"""A checkpoint as a PEFT adapter."""

import math
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from trainer.checkpoint.export_files import write_json
from trainer.checkpoint.export_keys import adapter_keys, is_tied, loaded_names
from trainer.checkpoint.store import Checkpoint
from trainer.model.weights import BaseWeights


def whole(checkpoint: Checkpoint, name: str) -> Tensor:
    shape = checkpoint.shapes[name]
    return checkpoint.read(name, 0, math.prod(shape)).view(shape)


def modules_with(checkpoint: Checkpoint, leaf: str) -> list[str]:
    """The modules that have a trainable weight called `leaf`."""
    return [name.removesuffix(f".{leaf}") for name in checkpoint.shapes if name.endswith(f".{leaf}")]


def write_adapter(checkpoint: Checkpoint, base: BaseWeights, folder: Path) -> None:
    tensors = {}
    for name in checkpoint.shapes:
        tensor = whole(checkpoint, name)
        if name in base.keys:  # a whole matrix, which PEFT loads in the base's type
            tensor = tensor.to(base.files.dtype(base.keys[name]))
        first, *copies = adapter_keys(base, name)
        tensors |= {first: tensor} | {key: tensor.clone() for key in copies}
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    write_json(folder / "adapter_config.json", _peft_config(checkpoint, base))


def _peft_config(checkpoint: Checkpoint, base: BaseWeights) -> dict[str, Any]:
    adapter, adapted = checkpoint.config.adapter, modules_with(checkpoint, "lora_A")
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": checkpoint.base.repo or str(base.folder),
        "revision": checkpoint.base.commit,
        "r": adapter.rank,
        "lora_alpha": int(adapter.alpha) if adapter.alpha.is_integer() else adapter.alpha,
        "lora_dropout": adapter.dropout,
        # Whole names, because a vision tower has its own `q_proj`.
        "target_modules": [name for module in adapted for name in loaded_names(base, module)],
        "fan_in_fan_out": any(isinstance(base.lm.get_submodule(module), Conv1D) for module in adapted),
        "bias": "none",
        "inference_mode": True,
    }
    if modules := modules_with(checkpoint, "weight"):
        config["modules_to_save"] = [module.rpartition(".")[2] for module in modules]
        config["ensure_weight_tying"] = is_tied(base.lm)
    if modules := modules_with(checkpoint, "token_rows"):
        config["trainable_token_indices"] = {module.rpartition(".")[2]: adapter.token_ids for module in modules}
    return config
