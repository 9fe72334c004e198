"""How the decoder blocks run: compiled or not, and with which activations kept."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts


def find_blocks(module: nn.Module, kinds: set[str]) -> list[nn.Module]:
    if type(module).__name__ in kinds:
        return [module]
    return [block for child in module.children() for block in find_blocks(child, kinds)]


def compile_rows(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function whose row counts are marked by `mark_rows`. A single row would get a graph of its own."""
    # That fusion is decided by the row count, so it would compile again in the middle of a run.
    compiled = torch.compile(function, fullgraph=True, options={"triton.mix_order_reduction": False})
    # Each kind of block needs a graph with gradients and one without, and so does each further model.
    # LoRA's siblings hand their outputs over through an attribute, which is empty again when the block returns.
    dynamo = torch._dynamo.config.patch(recompile_limit=64, skip_fwd_side_effects_in_bwd_under_checkpoint=True)
    # Norms and activations are cheaper to work out again than to keep, which saves 30% of a block's memory.
    return dynamo(torch._functorch.config.patch(ban_recompute_materialized_backward=False)(compiled))


def mark_rows(dim: int, *tensors: Tensor) -> None:
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)


class BlockRunner:
    """Stands in for each block's `forward`, inside the engine's hooks. Its settings may change between passes."""

    def __init__(self, blocks: list[nn.Module]) -> None:
        self.blocks = blocks
        self.recompute = 0  # the first so many blocks keep only their input
        self.offload = False  # and keep it in host memory
        self.keep_attention = False  # and, if compiled, attention's output too
        self._compiled = False
        self._plain: Callable[..., Any] = _forward
        self._checkpointed: Callable[..., Any] = _checkpointed
        for index, block in enumerate(blocks):
            block.forward = partial(self._run, index)
            block.register_forward_pre_hook(_require_grad)

    def compile(self) -> None:
        """One graph serves all blocks of a kind: their weights are its inputs.

        With the checkpoint inside the graph, the backward pass recomputes only what it reads. That spares the
        block's last matmul, a quarter of its forward pass.
        """
        # It warns against in-place operators in a selective checkpoint, which is nothing that a user could act on.
        logging.getLogger("torch._higher_order_ops.wrap").setLevel(logging.ERROR)
        self._compiled, self._plain, self._checkpointed = True, compile_rows(_forward), compile_rows(_checkpointed)

    def _run(self, index: int, *args: Any, **kwargs: Any) -> Any:
        if self._compiled:
            mark_rows(1, args[0], *kwargs["position_embeddings"])
        if index >= self.recompute or not torch.is_grad_enabled():
            return self._plain(self.blocks[index], *args, **kwargs)
        with _offloading(args[0]) if self.offload else nullcontext():
            return self._checkpointed(self.blocks[index], self.keep_attention and self._compiled, args, kwargs)


def _forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(block).forward(block, *args, **kwargs)


def _keeping_attention() -> tuple[Any, Any]:
    return create_selective_checkpoint_contexts([torch.ops.espalier.attention.default])


def _checkpointed(block: nn.Module, keep_attention: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    options: dict[str, Any] = {"context_fn": _keeping_attention} if keep_attention else {}
    return checkpoint(lambda *inputs: _forward(block, *inputs, **kwargs), *args, use_reentrant=False, **options)


def _offloading(hidden: Tensor) -> AbstractContextManager[Any]:
    """Of what is saved, moves `hidden` alone to the host: a compiled block saves its weights too.

    Both copies are in the order of the device's stream, so the host waits for neither.
    """
    address = hidden.data_ptr()  # autograd keeps the hooks, so they must not hold the tensor

    def pack(saved: Tensor) -> tuple[Tensor, torch.device]:
        return saved.to("cpu", non_blocking=True) if saved.data_ptr() == address else saved, saved.device

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[0].to(packed[1], non_blocking=True))


def _require_grad(block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Behind frozen embeddings, ZeRO-3 would release the first block too early, and it would compile apart."""
    if args and torch.is_grad_enabled() and not args[0].requires_grad:
        return args[0].detach().requires_grad_(), *args[1:]
    return args
