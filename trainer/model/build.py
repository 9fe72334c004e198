"""From a config to a scorer with no weights, and the source that its weights will be read from."""

from pathlib import Path

import torch
from torch import Tensor

from trainer.config import Config
from trainer.model.lora import add_lora, initial_lora
from trainer.model.scorer import Scorer
from trainer.model.skeleton import build_skeleton, read_text_config
from trainer.model.weights import BaseWeights, Weights


def compute_dtype(config: Config) -> torch.dtype:
    return torch.float32 if config.precision == "fp32" else torch.bfloat16


def adapt(lm: torch.nn.Module, config: Config) -> Scorer:
    scorer = Scorer(lm)
    if config.adapter.name != "none":
        add_lora(lm, config.adapter)
    return scorer


def build_scorer(config: Config, folder: Path) -> Scorer:
    """Needs only the model's config.json."""
    return adapt(build_skeleton(read_text_config(folder), compute_dtype(config)), config)


def open_model(config: Config, folder: Path) -> tuple[Scorer, BaseWeights]:
    """A scorer, and the checkpoint checked against it."""
    lm = build_skeleton(read_text_config(folder), compute_dtype(config))
    base = BaseWeights(folder, lm)
    for name, buffer in lm.named_buffers():
        if name in base.keys:
            buffer.copy_(base.files.tensor(base.keys[name]))
    return adapt(lm, config), base


class FreshWeights:
    """The base weights, and a new adapter."""

    def __init__(self, scorer: Scorer, base: Weights, seed: int) -> None:
        self.base, self.seed = base, seed
        self.lora = {name: p.shape for name, p in scorer.lm.named_parameters() if ".lora_" in name}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if name in self.lora:
            return initial_lora(name, self.lora[name], self.seed).flatten()[start:stop]
        return self.base.read(name, start, stop)
