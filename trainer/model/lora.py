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
from trainer.kernels import fp8
from trainer.kernels.lora import FusedLora
from trainer.model.families import READS_INPUT
from trainer.model.projection import Form, Projection, find_linears


class LoraLinear(Projection):
    """lora_A: [rank, in]. lora_B: [out, rank]."""

    def __init__(self, base: Any, form: Form, config: AdapterConfig) -> None:
        super().__init__(base, form)
        self.lora_A = nn.Parameter(base.weight.new_empty(config.rank, self.in_features))
        self.lora_B = nn.Parameter(base.weight.new_empty(self.out_features, config.rank))
        self.scale, self.dropout = config.alpha / config.rank, config.dropout
        self.ready: Tensor | None = None  # the output, once it was computed together with its siblings'

    def project(self, rows: Tensor) -> Tensor:
        if self.ready is not None:
            out, self.ready = self.ready, None
            return out
        dropped = F.dropout(rows, self.dropout) if self.dropout and self.training else None
        if self.form != "nf4":
            return _fused([self], rows, dropped)[0]
        low = F.linear(rows if dropped is None else dropped, self.lora_A)
        return self.nf4_product(rows, F.linear(low * self.scale, self.lora_B, self.bias))

    def parts(self) -> tuple[Tensor | None, ...]:
        """As `FusedLora` takes them."""
        unquantized = self.form == "fp8" and self.weight_scales is None
        weight = fp8.quantize(self.matrix) if unquantized else (self.matrix, self.weight_scales)
        return *weight, self.bias, self.lora_A, self.lora_B


def _fused(layers: list[LoraLinear], rows: Tensor, dropped: Tensor | None = None) -> tuple[Tensor, ...]:
    return FusedLora.apply(rows, dropped, layers[0].scale, *(part for layer in layers for part in layer.parts()))


def join_siblings(blocks: list[nn.Module]) -> None:
    """In a packed family, have the projections of a mixer's or an MLP's input computed in one step."""
    for module in (module for block in blocks for module in block.children()):
        if len(_siblings(module)) > 1:
            module.register_forward_pre_hook(_project_input, with_kwargs=True)


def _siblings(parent: nn.Module) -> list[LoraLinear]:
    """Those of the first one's form. With dropout, each one reads an input of its own."""
    named = [getattr(parent, name, None) for name in READS_INPUT]
    layers = [each for each in named if isinstance(each, LoraLinear) and each.form != "nf4" and not each.dropout]
    return [each for each in layers if each.form == layers[0].form]


def _project_input(parent: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> None:
    layers, x = _siblings(parent), args[0] if args else kwargs["hidden_states"]
    for layer, out in zip(layers, _fused(layers, x.flatten(0, -2)), strict=True):
        layer.ready = out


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
