"""A decoder's linear layers, with their weight kept plain, in NF4 or in FP8."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trainer.kernels import fp8, nf4

Form = Literal["plain", "nf4", "fp8"]


def find_linears(lm: Any) -> dict[str, nn.Module]:
    """The decoder's linear layers that can be replaced."""
    left_alone = {lm.get_output_embeddings()}
    for module in lm.modules():
        if hasattr(module, "ssm_state_size"):  # Mamba's kernels read these weights without calling the layers
            left_alone |= {getattr(module, name, None) for name in ("x_proj", "dt_proj", "out_proj")}
    return {name: m for name, m in lm.named_modules() if type(m) in (nn.Linear, Conv1D) and m not in left_alone}


class Projection(nn.Module):
    """Replaces a linear layer. One whose sizes do not suit `form` stays plain."""

    def __init__(self, base: Any, form: Form) -> None:
        super().__init__()
        self.weight, self.bias = base.weight, base.bias
        self.transposed = isinstance(base, Conv1D)  # its weight is [in, out]
        self.out_features, self.in_features = base.weight.shape[:: -1 if self.transposed else 1]
        blocks, rest = divmod(base.weight.numel(), nf4.BLOCK)
        unaligned = self.in_features % fp8.ALIGNMENT or self.out_features % fp8.ALIGNMENT
        self.form = "plain" if (rest if form == "nf4" else unaligned) else form
        self.weight_scales: nn.Parameter | None
        self.register_parameter("weight_scales", None)
        if self.form == "nf4":
            self._store_quantized(blocks, nf4.BLOCK // 2)
        elif self.form == "fp8" and not (self.weight.requires_grad or self.transposed):
            self._store_quantized(self.out_features, self.in_features)

    def _store_quantized(self, rows: int, row_bytes: int) -> None:
        self.weight_scales = nn.Parameter(self.weight.new_empty(rows), False)
        self.weight = nn.Parameter(self.weight.new_empty(rows, row_bytes, dtype=torch.uint8), False)

    def read_quantized(self, original: nf4.Reader, name: str, start: int, stop: int) -> Tensor:
        """A stretch of the flattened `weight` or `weight_scales`, made from the original weight."""
        if self.form == "nf4":
            return (nf4.read_codes if name == "weight" else nf4.read_scales)(original, start, stop)
        return (fp8.read_codes if name == "weight" else fp8.read_scales)(original, self.in_features, start, stop)

    def forward(self, x: Tensor) -> Tensor:
        return self.project(x.reshape(-1, self.in_features)).view(*x.shape[:-1], self.out_features)

    @property
    def matrix(self) -> Tensor:
        """[out, in], unless it is kept in NF4."""
        return self.weight.T if self.transposed else self.weight

    def project(self, rows: Tensor) -> Tensor:
        """[rows, in] -> [rows, out]"""
        if self.form == "fp8":
            return fp8.Fp8Linear.apply(rows, self.matrix, self.weight_scales, self.bias)
        return F.linear(rows, self.matrix, self.bias) if self.form == "plain" else self.nf4_product(rows, self.bias)

    def nf4_product(self, rows: Tensor, start: Tensor | None) -> Tensor:
        return nf4.nf4_product(rows, self.weight, self.weight_scales, not self.transposed, start)
