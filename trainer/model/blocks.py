"""How the decoder blocks run: compiled or not, and with which activations kept."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def find_blocks(module: nn.Module, kinds: set[str]) -> list[nn.Module]:
    if type(module).__name__ in kinds:
        return [module]
    return [block for child in module.children() for block in find_blocks(child, kinds)]


def compile_rows(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function whose row counts are marked by `mark_rows`. A single row would get a graph of its own."""
    # Each kind of block needs a graph with gradients and one without, and so does each further model.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    # Norms and activations are cheaper to work out again than to keep, which saves 30% of a block's memory.
    # This holds for the whole process: torch.compile's options do not reach it.
    torch._functorch.config.ban_recompute_materialized_backward = False
    # That fusion is decided by the row count, so it would compile again in the middle of a run.
    return torch.compile(function, fullgraph=True, options={"triton.mix_order_reduction": False})


def mark_rows(dim: int, *tensors: Tensor) -> None:
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)


class BlockRunner:
    """Stands in for each block's `forward`, inside the engine's hooks. Its settings may change between steps."""

    def __init__(self, blocks: list[nn.Module]) -> None:
        self.blocks = blocks
        self.recompute = 0  # the first so many blocks keep only their input
        self.offload = False  # and keep it in host memory
        self._compiled: Callable[..., Any] | None = None
        for index, block in enumerate(blocks):
            block.forward = partial(self._run, index)
            block.register_forward_pre_hook(_require_grad)

    def compile(self) -> None:
        """One graph serves all blocks of a kind: their weights are its inputs."""
        self._compiled = compile_rows(_forward)

    def _run(self, index: int, *args: Any, **kwargs: Any) -> Any:
        run = partial(self._call, self.blocks[index], **kwargs)
        if index >= self.recompute or not torch.is_grad_enabled():
            return run(*args)
        offload = torch.autograd.graph.save_on_cpu(pin_memory=args[0].is_cuda) if self.offload else nullcontext()
        with offload:
            return checkpoint(run, *args, use_reentrant=False)

    def _call(self, block: nn.Module, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._compiled is None:
            return _forward(block, hidden, *args, **kwargs)
        mark_rows(1, hidden, *kwargs["position_embeddings"])
        return self._compiled(block, hidden, *args, **kwargs)


def _forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(block).forward(block, *args, **kwargs)


def _require_grad(block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Behind frozen embeddings, ZeRO-3 would release the first block too early, and it would compile apart."""
    if args and torch.is_grad_enabled() and not args[0].requires_grad:
        return args[0].detach().requires_grad_(), *args[1:]
    return args
