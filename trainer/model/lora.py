"""LoRA: PEFT's arithmetic, in one step."""

import math
import zlib
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.config.schema import AdapterConfig
from trainer.errors import UserError, suggest
from trainer.model.projection import Form, Projection, find_linears


class LoraLinear(Projection):
    """lora_A: [rank, in]. lora_B: [out, rank]."""

    def __init__(self, base: Any, form: Form, config: AdapterConfig) -> None:
        super().__init__(base, form)
        self.lora_A = nn.Parameter(base.weight.new_empty(config.rank, self.in_features))
        self.lora_B = nn.Parameter(base.weight.new_empty(self.out_features, config.rank))
        self.scale, self.dropout = config.alpha / config.rank, config.dropout

    def project(self, rows: Tensor) -> Tensor:
        low = F.linear(F.dropout(rows, self.dropout, self.training) if self.dropout else rows, self.lora_A)
        update = F.linear(low * self.scale, self.lora_B)
        if self.form != "plain" or torch.compiler.is_compiling():  # the compiler fuses the sum into what reads it
            return super().project(rows) + update
        # Summed in the product's fp32 accumulator. Added to its bf16 result, a small update would be rounded away.
        update = update if self.bias is None else update + self.bias
        return update.addmm_(rows, self.weight if self.transposed else self.weight.T)


def lora_targets(linears: Collection[str], targets: list[str] | None) -> set[str]:
    """The linear layers whose names end in one of the targets; with no targets, all of them."""
    if not linears:
        raise UserError("This model has no linear layer that LoRA can adapt. Use adapter=none.")
    chosen = set(linears if targets is None else ())
    for target in targets or []:
        matches = {name for name in linears if f".{name}".endswith(f".{target}")}
        if not matches:
            known = sorted({name.rpartition(".")[2] for name in linears})
            raise UserError(
                f"adapter.targets: '{target}' matches no linear layer of the decoder. "
                f"{suggest(target, known)} Choices: {', '.join(known)}."
            )
        chosen |= matches
    return chosen


def out_of_reach(lm: nn.Module, blocks: list[nn.Module]) -> list[str]:
    """The blocks' matrices that no choice of targets adapts, such as stacked experts."""
    linears = set(find_linears(lm).values())
    names = {
        f"{prefix}.{name}".lstrip(".")
        for block in blocks
        for prefix, module in block.named_modules()
        if module not in linears and not isinstance(module, Projection | nn.Conv1d)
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
