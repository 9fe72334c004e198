"""Gated DeltaNet's mixing over a forest, as one operator that the compiler does not look into.

Only its inputs are stored. The backward pass runs it again, gathers included.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from trainer.kernels.layout import Layout
from trainer.kernels.recurrent import Fla, Reference

RECURRENT: dict[str, type[Fla | Reference]] = {"fla-core": Fla, "reference": Reference}


def _mix(
    qkv: Tensor, weight: Tensor, decay: Tensor, beta: Tensor, forest: Tensor, key_heads: int, key_dim: int
) -> Tensor:
    layout = Layout.of(forest)
    kernel = RECURRENT[layout.kernels.delta]
    plan = layout.recurrence(history=weight.shape[1] - 1)
    widths = [key_heads * key_dim] * 2 + [qkv.shape[1] - 2 * key_heads * key_dim]
    # The convolution reads a slice in place. Slices of its result would be copied, as the scan needs them dense.
    q, k, v = (
        plan.trim(kernel.convolve(x, taps, plan.windows.bounds)).unflatten(1, (heads, -1))
        for x, taps, heads in zip(
            plan.windows.gather(qkv).split(widths, 1),
            weight.split(widths),
            (key_heads, key_heads, beta.shape[1]),
            strict=True,
        )
    )
    inputs, sizes = (q, k, v, plan.gather(decay), plan.gather(beta)), [sum(w.bounds.lengths) for w in plan.waves]
    parts = zip(*(x.split(sizes) for x in inputs), strict=True) if len(sizes) > 1 else [inputs]
    outs, state = [], None
    for wave, (q, k, v, decay, beta) in zip(plan.waves, parts, strict=True):
        out, state = kernel.scan(q, k, v, decay, beta, None if state is None else state[wave.sources], wave.bounds)
        outs.append(out)
    return plan.nodes(torch.cat(outs) if len(outs) > 1 else outs[0])


@torch.library.custom_op("espalier::gated_delta", mutates_args=())
def gated_delta(
    qkv: Tensor, weight: Tensor, decay: Tensor, beta: Tensor, forest: Tensor, key_heads: int, key_dim: int
) -> Tensor:
    """The convolution, then the gated delta rule, along each node's path.

    qkv: [nodes, channels]. weight: [channels, width]. decay, beta: [nodes, heads].
    forest: a Layout's handle. Returns [nodes, heads, dim].
    """
    return _mix(qkv, weight, decay, beta, forest, key_heads, key_dim).contiguous()


@contextmanager
def _autograd() -> Iterator[None]:
    """The dispatcher switches autograd off inside an operator; the kernels' gradients need it."""
    keys = torch._C.DispatchKey
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    with (
        torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded),
        torch.enable_grad(),
    ):
        yield


@torch.library.custom_op("espalier::gated_delta_backward", mutates_args=())
def _backward(
    grad: Tensor, inputs: list[Tensor], needed: list[bool], forest: Tensor, key_heads: int, key_dim: int
) -> list[Tensor]:
    with _autograd():
        qkv, weight, decay, beta = (x.detach().requires_grad_(n) for x, n in zip(inputs, needed, strict=True))
        out = _mix(qkv, weight, decay, beta, forest, key_heads, key_dim)
        grads = torch.autograd.grad(out, [x for x in (qkv, weight, decay, beta) if x.requires_grad], grad)
    return [x.contiguous() for x in grads]


@gated_delta.register_fake
def _(qkv: Tensor, weight: Tensor, decay: Tensor, beta: Tensor, forest: Tensor, heads: int, dim: int) -> Tensor:
    return qkv.new_empty((*beta.shape, (qkv.shape[1] - 2 * heads * dim) // beta.shape[1]))


@_backward.register_fake
def _(grad: Tensor, inputs: list[Tensor], needed: list[bool], *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, need in zip(inputs, needed, strict=True) if need]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, forest = ctx.saved_tensors
    grads = iter(_backward(grad, inputs, list(ctx.needs_input_grad[:4]), forest, *ctx.options))
    return tuple(next(grads) if needed else None for needed in ctx.needs_input_grad)


gated_delta.register_autograd(_differentiate, setup_context=_save)
