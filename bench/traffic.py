"""Bytes that kernels read and write, as the sizes of the tensors that they are given."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainer.learner.learner import Learner
from trainer.model.scorer import DeviceForest
from trainer.packing import Forest


def _bytes(values: Any) -> int:
    return sum(x.nbytes for x in tree_leaves(values) if isinstance(x, Tensor) and x.is_cuda)


@contextmanager
def compiled_bytes() -> Iterator[list[int]]:
    """Collects them for each launch of a kernel that Inductor generated."""
    launches, run = [], CachingAutotuner.run

    def counted(kernel: Any, *args: Any, **options: Any) -> Any:
        launches.append(_bytes(args))
        return run(kernel, *args, **options)

    with mock.patch.object(CachingAutotuner, "run", counted):
        yield launches


class _AroundKernels(TorchDispatchMode):
    """Counts PyTorch's own operators inside Espalier's. A library's Triton kernels do not pass through here."""

    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "espalier":
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)
        result = func(*args, **(kwargs or {}))
        if not func.is_view and "empty" not in func._opname:
            read = 0 if "zeros" in func._opname else _bytes(args[func._opname == "copy_" :])
            self.total += read + _bytes(result)
        return result


def delta_copy_bytes(learner: Learner, forest: Forest) -> float:
    """What one DeltaNet mixer moves outside fla's kernels, forward and backward, for each token of a micro-batch."""
    assert learner.engine.scorer.mixers
    shape, device = learner.engine.scorer.mixers[1], learner.world.device
    assert shape is not None
    on_device = DeviceForest(forest, device, learner.kernels)
    inputs = shape.inputs(lambda *size: torch.empty(size, dtype=torch.bfloat16, device=device), len(forest.tokens))
    wanted = [x.requires_grad_() for x in (inputs[0], *inputs[2:])]
    with _AroundKernels() as meter:
        out = shape.run(inputs, on_device.layout.handle)
        torch.autograd.grad(out, wanted, torch.empty_like(out))
    return meter.total / len(forest.tokens)
