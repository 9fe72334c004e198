"""A decoder's linear layers, with their weight kept plain, in NF4, or multiplied in FP8."""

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
        if self.form == "nf4":
            self.weight = nn.Parameter(base.weight.new_empty(blocks, nf4.BLOCK // 2, dtype=torch.uint8), False)
            self.weight_scales = nn.Parameter(base.weight.new_empty(blocks), False)

    def forward(self, x: Tensor) -> Tensor:
        return self.project(x.reshape(-1, self.in_features)).view(*x.shape[:-1], self.out_features)

    @property
    def matrix(self) -> Tensor:
        """[out, in], unless it is kept in NF4."""
        return self.weight.T if self.transposed else self.weight

    def project(self, rows: Tensor) -> Tensor:
        """[rows, in] -> [rows, out]"""
        return F.linear(rows, self.matrix, self.bias) if self.form == "plain" else self.quantized(rows, self.bias)

    def quantized(self, rows: Tensor, start: Tensor | None) -> Tensor:
        """The NF4 or FP8 product, plus `start`."""
        if self.form == "nf4":
            return nf4.nf4_product(rows, self.weight, self.weight_scales, not self.transposed, start)
        out = fp8.Fp8Linear.apply(rows, self.matrix)
        return out if start is None else out + start
