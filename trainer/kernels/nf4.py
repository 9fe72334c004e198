"""Frozen weights in bitsandbytes' NF4. codes: [blocks, 32], two weights a byte. scales: [blocks].

A block is quantized by itself, so a rank can produce its shard from its own part of the file.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainer.kernels.bnb import bnb_functional

BLOCK = 64
Reader = Callable[[int, int], Tensor]  # a stretch of the flattened original


def read_codes(original: Reader, start: int, stop: int) -> Tensor:
    first = start * 2 // BLOCK * BLOCK
    values = original(first, math.ceil(stop * 2 / BLOCK) * BLOCK)
    codes, _ = bnb_functional().quantize_4bit(values, blocksize=BLOCK, quant_type="nf4")
    return codes.flatten()[start - first // 2 : stop - first // 2]


def read_scales(original: Reader, start: int, stop: int) -> Tensor:
    """A block's scale is one of its weights, so the compute type holds it exactly."""
    return original(start * BLOCK, stop * BLOCK).view(-1, BLOCK).abs().amax(1)


@torch.library.custom_op("espalier::nf4_product", mutates_args=())
def nf4_product(x: Tensor, codes: Tensor, scales: Tensor, transpose: bool, start: Tensor | None) -> Tensor:
    """start + x @ weight, or weight.T, rounded once. An operator, so that nothing keeps the dequantized weight."""
    bnb = bnb_functional()
    other = len(codes) * BLOCK // x.shape[1]
    shape = torch.Size((other, x.shape[1]) if transpose else (x.shape[1], other))
    state = bnb.QuantState(scales.float(), shape, blocksize=BLOCK, quant_type="nf4", dtype=x.dtype)
    weight = bnb.dequantize_4bit(codes.view(-1, 1), state).view(shape)
    weight = weight.T if transpose else weight
    return x @ weight if start is None else torch.addmm(start, x, weight)


@nf4_product.register_fake
def _(x: Tensor, codes: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], codes.shape[0] * BLOCK // x.shape[1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, codes, scales, ctx.transpose, start = inputs
    ctx.start_shape = None if start is None else start.shape
    ctx.save_for_backward(codes, scales)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    codes, scales = ctx.saved_tensors
    by_start = None if ctx.start_shape is None else grad.sum_to_size(ctx.start_shape)
    return nf4_product(grad, codes, scales, not ctx.transpose, None), None, None, None, by_start


nf4_product.register_autograd(_differentiate, setup_context=_save)
