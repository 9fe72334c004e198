"""Qwen3.5's Gated DeltaNet layer, over a forest."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from trainer.kernels.choose import DeltaShape
from trainer.kernels.delta import gated_delta

KEPT_IN_FP32 = ("linear_attn.A_log", "linear_attn.norm.weight")  # as they are published


class ForestDeltaNet(nn.Module):
    """Takes over the stock layer's parts under their own names."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.in_proj_qkv, self.in_proj_z = stock.in_proj_qkv, stock.in_proj_z
        self.in_proj_b, self.in_proj_a = stock.in_proj_b, stock.in_proj_a
        self.conv1d, self.dt_bias, self.A_log = stock.conv1d, stock.dt_bias, stock.A_log
        self.norm, self.out_proj = stock.norm, stock.out_proj
        self.shape = DeltaShape(
            stock.num_v_heads, stock.head_v_dim, stock.num_k_heads, stock.head_k_dim, stock.conv_kernel_size
        )

    def forward(self, hidden_states: Tensor, forest: Tensor, **_: Any) -> Tensor:
        """[1, nodes, width] -> [1, nodes, width]"""
        x = hidden_states.squeeze(0)
        mixed = gated_delta(
            self.in_proj_qkv(x),
            self.conv1d.weight.squeeze(1),
            -self.A_log.float().exp() * F.softplus(self.in_proj_a(x).float() + self.dt_bias),
            self.in_proj_b(x).sigmoid(),
            forest,
            self.shape.key_heads,
            self.shape.key_dim,
        )
        return self.out_proj(self.norm(mixed, self.in_proj_z(x).view_as(mixed)).flatten(1))[None]


def swap_delta_nets(lm: Any) -> None:
    for layer in lm.model.layers:
        if hasattr(layer, "linear_attn"):
            layer.linear_attn = ForestDeltaNet(layer.linear_attn)
