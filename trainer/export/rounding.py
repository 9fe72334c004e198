"""Trained fp32 values in the base's number type, with the update kept and the same bytes on every export.

An update is often far smaller than the gap between two 16-bit numbers, so rounding to the nearest gives the base back.
Stochastic rounding moves a matching share of the weights by a whole gap instead, which keeps the update on average.
"""

import numpy as np
import torch
from torch import Tensor

from trainer.checkpoint.store import Checkpoint
from trainer.errors import UserError
from trainer.model.build import compute_dtype
from trainer.model.weights import BaseWeights
from trainer.utils.files import digest

PIECE = 2**20  # elements that are rounded at a time
EXPONENT = 0x7F800000  # its bits in an fp32 number


def narrow(checkpoint: Checkpoint, base: BaseWeights, name: str, key: str, start: int, values: Tensor) -> Tensor:
    """`values`, the elements from `start` on of the parameter `name`, in the type of the base's tensor `key`."""
    dtype = base.files.dtype(key)
    if dtype.itemsize >= 4:
        return values.to(dtype)
    # A weight that was itself trained in this type was rounded to the nearest in every forward pass. That is the
    # model that the run evaluated, and its later gradients made up for the rounding.
    itself = name in checkpoint.shapes or f"{name.removesuffix('.weight')}.token_rows" in checkpoint.shapes
    if itself and dtype == compute_dtype(checkpoint.config):
        return values.to(dtype)
    if (largest := float(values.abs().max())) > torch.finfo(dtype).max:
        raise UserError(
            f"Training took {key} to {largest:.3g}, which the base's {dtype} cannot hold. "
            "Train again with a lower optim.lr, or from a bf16 copy of the base."
        )
    # Tied copies share their draws. A later merge onto this model has another base, and so does not.
    seed = int(digest(checkpoint.base.identity, base.keys.get(name, key)), 16)
    flat, rounded = values.flatten(), torch.empty(values.numel(), dtype=dtype)
    for low in range(0, len(flat), PIECE):
        rounded[low : low + PIECE] = round_stochastically(flat[low : low + PIECE], dtype, seed, start + low)
    return rounded.view(values.shape)


def round_stochastically(values: Tensor, dtype: torch.dtype, seed: int, start: int) -> Tensor:
    """values: [length], fp32. Each goes to one of its two neighbours in `dtype`, the nearer the likelier.

    An element's draw depends only on the seed and its place, `start` + i. What `dtype` can hold stays as it is.
    """
    generator, skipped = np.random.PCG64(seed), start % 4  # each of its numbers makes four draws
    generator.advance(start // 4)
    draws = generator.random_raw((skipped + len(values) + 3) // 4).view(np.uint16)[skipped:][: len(values)]
    limits = torch.finfo(dtype)
    # Every operation is exact, as the gap between neighbours, power * eps, is a power of two.
    power = (values.view(torch.int32) & EXPONENT).view(torch.float32).clamp_(min=limits.tiny)
    gaps = values.abs().div_(power).div_(limits.eps)
    whole = gaps.floor()
    whole += gaps.sub_(whole).mul_(2**16) > torch.from_numpy(draws.astype(np.float32))
    return whole.mul_(limits.eps).mul_(power).copysign_(values).to(dtype)


def exact_factors(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, rank] and [rank, columns] in fp64, rounded so that their matmul is exact in any order of summing.

    Otherwise its last bit would depend on the processor, the threads and the size of a piece. About fp32's precision
    is left: 24 bits below a row's or column's largest value at rank 16, and 22 at rank 256.
    """
    bits = (53 - len(right).bit_length()) // 2

    def on_grid(factor: Tensor, dim: int) -> Tensor:
        exponent = factor.abs().amax(dim, keepdim=True).frexp().exponent
        step = torch.from_numpy(np.ldexp(1.0, exponent.numpy() - bits))
        return (factor.double() / step).round_().mul_(step)

    return on_grid(left, 1), on_grid(right, 0)
