"""PEFT adapters, read and written under our names. One that could not be continued exactly is a ValueError."""

import json
import math
import shutil
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from safetensors.torch import save_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from trainer.checkpoint.store import Checkpoint, modules_with
from trainer.errors import UserError
from trainer.export.files import write_json
from trainer.export.keys import PREFIX, SUFFIXES, TEXT_ONLY, KeyLayout, adapter_keys, is_tied, naming_of
from trainer.export.rounding import narrow
from trainer.model.weights import BaseWeights, TensorFiles
from trainer.resources.hub import ADAPTER_CONFIG

SETTINGS, TENSORS = ADAPTER_CONFIG, "adapter_model.safetensors"
# PEFT's options that change what the tensors mean.
MUST_BE_OFF = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "rank_pattern",
    "alpha_pattern",
    "target_parameters",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
)
READ = "r lora_alpha lora_dropout use_rslora base_model_name_or_path revision trainable_token_indices".split()  # noqa: SIM905
MUST_BE_AMONG = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # the others rewrite the base weights
}


class PeftSettings:
    """What adapter_config.json says."""

    token_ids: list[int]  # whose embeddings it trains

    def __init__(self, folder: Path) -> None:
        try:
            settings = json.loads((folder / SETTINGS).read_bytes())
        except ValueError as error:
            raise UserError(f"{folder / SETTINGS} is not JSON: {error}. Fix it, or copy the adapter again.") from None
        settings = settings if isinstance(settings, dict) else {}
        variants = [key for key in MUST_BE_OFF if settings.get(key)] + [
            f"{key}={settings[key]}" for key, plain in MUST_BE_AMONG.items() if settings.get(key, plain[0]) not in plain
        ]
        if variants:
            raise ValueError(f"it uses {', '.join(variants)}")
        if not all(isinstance(n, int | float) and 0 < n < math.inf for n in map(settings.get, ("r", "lora_alpha"))):
            raise ValueError(f"its {SETTINGS} needs positive numbers for `r` and `lora_alpha`")
        peft = LoraConfig(**{key: settings[key] for key in READ if key in settings})
        self.rank, self.dropout, self.revision = peft.r, peft.lora_dropout or 0.0, peft.revision
        self.scale: float = peft.lora_alpha / (math.sqrt(peft.r) if peft.use_rslora else peft.r)
        self.base, rows = str(peft.base_model_name_or_path or ""), peft.trainable_token_indices or []
        self.token_ids, *others = rows.values() if isinstance(rows, dict) else [rows]
        if not isinstance(self.token_ids, list) or not all(type(token) is int for token in self.token_ids):
            raise ValueError(f"`trainable_token_indices` in its {SETTINGS} must list token ids")
        if any(ids != self.token_ids for ids in others):
            raise ValueError("it trains other tokens in the head than in the embeddings")
        if not (folder / TENSORS).exists():
            raise ValueError(f"it has no {TENSORS}, and other formats are not read")

    @property
    def arithmetic(self) -> list[object]:
        """All that its output depends on, beside its tensors."""
        return [self.scale, self.token_ids]


class PeftAdapter(PeftSettings):
    def __init__(self, folder: Path, base: BaseWeights) -> None:
        super().__init__(folder)
        self._files = TensorFiles([folder / TENSORS])
        self._keys = self._match_keys(base)
        self.shapes = {name: self._files.shapes[key] for name, key in self._keys.items()}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        return self._files.read(self._keys[name], start, stop)

    def _match_keys(self, base: BaseWeights) -> dict[str, str]:
        """An adapter of a multimodal model may be in the published layout or in the text decoder's own."""
        embeddings = base.lm.get_input_embeddings().weight, base.lm.get_output_embeddings().weight
        names: dict[str, str] = {}
        for name, parameter in base.lm.named_parameters():
            module, _, leaf = name.rpartition(".")
            leaves = ("weight", "token_rows") if any(parameter is each for each in embeddings) else ("lora_A", "lora_B")
            for each in leaves if leaf == "weight" else ():
                keys = [f"{PREFIX}{module}.{SUFFIXES.get(each, each)}", *adapter_keys(base, f"{module}.{each}")]
                names |= dict.fromkeys(keys, f"{module}.{each}")
        if strange := [key for key in self._files.shapes if key not in names]:
            raise ValueError(f"{len(strange)} of its tensors, such as {strange[0]}, have no place in this decoder")
        copies = defaultdict(list)
        for key in self._files.shapes:
            copies[names[key]].append(key)
        for name, (first, *others) in copies.items():
            alone = name.endswith(".weight") and is_tied(base.lm) and not others
            if alone or any(not torch.equal(self._files.tensor(first), self._files.tensor(key)) for key in others):
                raise ValueError("it unties the embeddings from the head")
        return {name: keys[0] for name, keys in copies.items()}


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
        write_json(place / SETTINGS, _peft_config(checkpoint, base, layout))
        # safetensors lets only the owner read, and a server often runs as someone else.
        shutil.copymode(place / SETTINGS, place / TENSORS)


def _peft_config(checkpoint: Checkpoint, base: BaseWeights, layout: KeyLayout) -> dict[str, Any]:
    """As PEFT writes it, less the options that are not used: older releases refuse a key that they do not know."""
    adapter, naming, adapted = checkpoint.config.adapter, naming_of(base), modules_with(checkpoint.shapes, "lora_A")
    used: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": checkpoint.base.repo or str(base.folder),
        "revision": checkpoint.base.commit,
        "r": adapter.rank,
        "lora_alpha": int(adapter.alpha) if adapter.alpha.is_integer() else adapter.alpha,
        "lora_dropout": adapter.dropout,
        "fan_in_fan_out": any(isinstance(base.lm.get_submodule(module), Conv1D) for module in adapted),
        "bias": "none",
        "inference_mode": True,
    }
    if modules_with(checkpoint.shapes, "weight"):
        used |= {"modules_to_save": [each.rpartition(".")[2] for each in layout], "ensure_weight_tying": naming.tied}
    if modules := modules_with(checkpoint.shapes, "token_rows"):
        used["trainable_token_indices"] = {module.rpartition(".")[2]: adapter.token_ids for module in modules}
    # Whole names: a vision tower has its own `q_proj`, and a class of another layout must find no match.
    targets = {"target_modules": [layout.rename(module, naming.own) for module in adapted]}  # PEFT's set has no order
    return {key: value for key, value in LoraConfig(**used | targets).to_dict().items() if key in used} | targets
