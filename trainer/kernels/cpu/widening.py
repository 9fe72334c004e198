"""bf16 matrix products on a CPU that has no instructions for them, where PyTorch's own take up to 70 times as long.

The factors are widened to fp32 and the result is rounded once, which is what bf16 hardware computes.
"""

import platform
import warnings
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.library import Library, get_kernel

PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
IN_PLACE = ("addmm_", "baddbmm_")
ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


@cache
def has_bf16_products() -> bool:
    """Of this machine's CPU. oneDNN also claims them for older AVX-512 processors, where it emulates them."""
    claimed = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return bool(claimed and (platform.machine() != "x86_64" or torch.cpu._is_avx512_bf16_supported()))


def is_widened(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.bfloat16 and not has_bf16_products()


def as_factor(x: Tensor) -> Tensor:
    """For a kernel of many products, which would otherwise convert in each of them."""
    return x.float() if is_widened(x) else x


@cache  # the kernels stay registered for as long as the library lives
def widen_products() -> Library:
    """In PyTorch's dispatcher, so that it reaches autograd, compiled blocks and models that are not packed."""
    names = [*PRODUCTS, *(f"{name}.out" for name in PRODUCTS), *IN_PLACE, ATTENTION, f"{ATTENTION}_backward"]
    library = Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
        for name in names:
            library.impl(name, partial(_kernel, name, get_kernel(f"aten::{name}", "CPU")), "CPU", with_keyset=True)
    return library


def _kernel(name: str, stock: Any, keys: Any, *args: Any, **options: Any) -> Any:
    if any(tensor.dtype != torch.bfloat16 for tensor in (*args[:3], options.get("out", args[0]))):
        return stock.call_boxed(keys, *args, **options)
    out, operator = options.pop("out", None), getattr(torch.ops.aten, name.removesuffix(".out"))
    result = operator(*map(_wide, args), **{key: _wide(value) for key, value in options.items()})
    if name in IN_PLACE:
        return args[0].copy_(result)
    if out is not None:
        return out.resize_(result.shape).copy_(result)
    if name == ATTENTION:
        return result[0].bfloat16(), result[1]  # the log-sum is fp32 anyway
    return result.bfloat16() if isinstance(result, Tensor) else tuple(each.bfloat16() for each in result)


def _wide(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) else value
