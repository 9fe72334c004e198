"""From a config to a scorer with no weights, and the source that its weights will be read from."""

from pathlib import Path

import torch
from torch import Tensor

from trainer.config import Config
from trainer.model.embeddings import ResetRows
from trainer.model.families import why_unpacked
from trainer.model.families.qwen3_5 import KEPT_IN_FP32
from trainer.model.lora import LoraLinear, initial_lora, join_siblings, lora_targets
from trainer.model.projection import Form, Projection, find_linears
from trainer.model.scorer import PackedScorer, Scorer, UnpackedScorer
from trainer.model.skeleton import build_skeleton, read_text_config
from trainer.model.token_rows import train_embeddings
from trainer.model.weights import BaseWeights, Weights


def compute_dtype(config: Config) -> torch.dtype:
    return torch.float32 if config.precision == "fp32" else torch.bfloat16


def adapt(lm: torch.nn.Module, config: Config) -> Scorer:
    scorer = UnpackedScorer(lm) if why_unpacked(lm.config) else PackedScorer(lm)
    adapter, linears = config.adapter, find_linears(lm)
    form: Form = "nf4" if adapter.name == "qlora" else "fp8" if config.precision == "fp8" else "plain"
    adapted: set[str] = set()
    if adapter.name != "none":
        adapted = lora_targets(linears, adapter.targets)
        lm.requires_grad_(False)
        train_embeddings(scorer, adapter)
    for name, linear in linears.items():
        if name in adapted or form != "plain":
            lm.set_submodule(name, LoraLinear(linear, form, adapter) if name in adapted else Projection(linear, form))
    if scorer.packs:
        join_siblings(scorer.runner.blocks)
    return scorer


def build_scorer(config: Config, folder: Path) -> Scorer:
    """Needs only the model's config.json."""
    return adapt(build_skeleton(read_text_config(folder, config.model.overrides), compute_dtype(config)), config)


def open_model(config: Config, folder: Path, resuming: bool = False) -> tuple[Scorer, BaseWeights]:
    """A scorer, and the checkpoint checked against it."""
    lm = build_skeleton(read_text_config(folder, config.model.overrides), compute_dtype(config))
    base = BaseWeights(folder, lm)
    if not (resuming or config.train.init_from):  # trained weights keep the model that they began with
        base.refuse_unused(config.model.overrides)
    for name, buffer in lm.named_buffers():
        if name in base.keys:
            buffer.copy_(base.files.tensor(base.keys[name]))
    scorer = adapt(lm, config)
    for name, parameter in list(lm.named_parameters()):
        if name.endswith(KEPT_IN_FP32) and not parameter.requires_grad:  # engines round parameters, but not buffers
            module, _, attribute = name.rpartition(".")
            delattr(lm.get_submodule(module), attribute)
            lm.get_submodule(module).register_buffer(attribute, base.read(name, 0, len(parameter)).float())
    return scorer, base


class FreshWeights:
    """Every parameter's starting values: the base weights, quantized where asked for, and a new adapter."""

    def __init__(self, scorer: Scorer, base: Weights, config: Config, device: torch.device) -> None:
        self.base = ResetRows(base, scorer.lm, reset) if (reset := config.adapter.reset_ids) else base
        self.config, self.device = config, device
        self.shapes = {name: p.shape for name, p in scorer.lm.named_parameters()}
        projections = {name: module for name, module in scorer.lm.named_modules() if isinstance(module, Projection)}
        self.quantized = {name: each for name, each in projections.items() if each.weight_scales is not None}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        shape, (module, _, kind) = self.shapes[name], name.rpartition(".")

        def weight(start: int, stop: int) -> Tensor:
            return self.base.read(f"{module}.weight", start, stop).to(self.device, compute_dtype(self.config))

        if kind in ("lora_A", "lora_B"):
            return initial_lora(name, shape, self.config.train.seed).flatten()[start:stop]
        if kind == "token_rows":
            rows = [
                self.base.read(f"{module}.weight", i * shape[1], (i + 1) * shape[1])
                for i in self.config.adapter.token_ids
            ]
            return torch.cat(rows)[start:stop]
        if module in self.quantized and kind != "bias":
            return self.quantized[module].read_quantized(weight, kind, start, stop)
        return self.base.read(name, start, stop)
