"""LoRA: PEFT's arithmetic, in one step."""

import math
import zlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trainer.config.schema import AdapterConfig
from trainer.errors import UserError, suggest


class LoraLinear(nn.Module):
    """weight: [out, in], or [in, out] if `transposed`. lora_A: [rank, in]. lora_B: [out, rank]."""

    def __init__(self, base: Any, config: AdapterConfig) -> None:
        super().__init__()
        self.weight, self.bias = base.weight, base.bias
        self.transposed = isinstance(base, Conv1D)
        self.out_features, self.in_features = base.weight.shape[:: -1 if self.transposed else 1]
        self.lora_A = nn.Parameter(base.weight.new_empty(config.rank, self.in_features))
        self.lora_B = nn.Parameter(base.weight.new_empty(self.out_features, config.rank))
        self.scale, self.dropout = config.alpha / config.rank, config.dropout

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features)
        low = F.linear(F.dropout(rows, self.dropout, self.training) if self.dropout else rows, self.lora_A)
        out = F.linear(rows, self.weight.T if self.transposed else self.weight, self.bias)
        return torch.addmm(out, low * self.scale, self.lora_B.T).view(*x.shape[:-1], -1)


def add_lora(lm: Any, config: AdapterConfig) -> None:
    """Freeze the model, and adapt the linear layers whose names end in one of the targets (default: all)."""
    head = lm.get_output_embeddings()
    linears = {name: m for name, m in lm.named_modules() if type(m) in (nn.Linear, Conv1D) and m is not head}
    chosen = linears if config.targets is None else {}
    for target in config.targets or []:
        matches = {name: m for name, m in linears.items() if f".{name}".endswith(f".{target}")}
        if not matches:
            known = sorted({name.rpartition(".")[2] for name in linears})
            raise UserError(
                f"adapter.targets: '{target}' matches no linear layer of the decoder. "
                f"{suggest(target, known)} Choices: {', '.join(known)}."
            )
        chosen |= matches
    if not chosen:
        raise UserError("This model has no linear layer that LoRA can adapt. Use adapter=none.")
    lm.requires_grad_(False)
    for name, module in chosen.items():
        lm.set_submodule(name, LoraLinear(module, config))


def out_of_reach(blocks: list[nn.Module]) -> list[str]:
    """The blocks' matrices that belong to no linear layer, such as stacked experts."""
    names = {
        f"{prefix}.{name}".lstrip(".")
        for block in blocks
        for prefix, module in block.named_modules()
        if type(module) not in (LoraLinear, nn.Linear, Conv1D, nn.Conv1d)
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.ndim > 1
    }
    return sorted(names)


def initial_lora(name: str, shape: torch.Size, seed: int) -> Tensor:
    """PEFT's starting values. They depend on the name and the seed alone, so not on the rank that asks."""
    if name.endswith("lora_B"):
        return torch.zeros(shape)
    bound = 1 / math.sqrt(shape[1])
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed}/{name}".encode()))
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)
