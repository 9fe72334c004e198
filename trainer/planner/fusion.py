"""The memory of a compiled module, worked out from an eager pass on the meta device. Compiling would take a minute.

The compiler fuses the element-wise work between matmuls and mixers. So only what those read and write is ever in
memory, and the backward pass keeps their results and derives the rest again.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainer.planner.trace import Moment, Size, Trace, is_opaque, moment_of, peak_candidates

REDUCTIONS = ("amax", "mean", "sum")


@dataclass(eq=False)
class _Buffer:
    size: Size
    first: int  # the kernels that write it, and that read it last
    last: int


class _Schedule(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.kernels: list[Moment] = []
        self.buffers: list[_Buffer] = []
        self.attention, self._pass_start = Size(), 0
        self._sources: dict[torch.UntypedStorage, set[_Buffer]] = {}  # what each tensor is derived from
        self._stored: dict[torch.UntypedStorage, _Buffer] = {}  # the results of matmuls and mixers
        self._derived: dict[torch.UntypedStorage, _Buffer] = {}  # their operands, in the present pass

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        inputs, outputs = ([x for x in tree_leaves(each) if isinstance(x, Tensor)] for each in ([args, kwargs], result))
        if is_opaque(func):
            self.kernel(inputs, outputs, moment_of(func, args))
            if func._opname == "attention":
                self.attention = Size.of(x.nbytes for x in outputs)
                # The rotary embedding concatenates, which the compiler does not repeat.
                self._stored |= {
                    key: self._derived[key] for x in inputs if (key := x.untyped_storage()) in self._derived
                }
        elif not func.is_view:
            each = [self._read(x) for x in inputs]
            sources = set[_Buffer]().union(*each)
            self._sources |= {x.untyped_storage(): sources for x in outputs}
            # One tensor is kept in place of what it is made from, where that is less.
            if func._opname in REDUCTIONS:
                self._replace(sources, outputs[0], Size.of([outputs[0].nbytes]))
            elif func._opname == "add" and len(each) == 2 and all(each) and not each[0] & each[1]:
                self._replace(
                    sources, outputs[0], max((buffer.size for buffer in sources), key=lambda size: size.token)
                )
        return result

    def _replace(self, sources: set[_Buffer], tensor: Tensor, size: Size) -> None:
        self._use(sources)
        self._stored[tensor.untyped_storage()] = self._allocate(size)

    def _read(self, tensor: Tensor) -> set[_Buffer]:
        storage = tensor.untyped_storage()
        buffer = self._stored.get(storage) or self._derived.get(storage)
        return {buffer} if buffer else self._sources.get(storage, set())

    def _use(self, buffers: Iterable[_Buffer]) -> None:
        for buffer in buffers:
            buffer.last = len(self.kernels)

    def _allocate(self, size: Size) -> _Buffer:
        self.buffers.append(_Buffer(size, len(self.kernels), len(self.kernels)))
        return self.buffers[-1]

    def kernel(self, inputs: list[Tensor], outputs: list[Tensor], moment: Moment = Moment(Size())) -> None:  # noqa: B008
        """One fused kernel that writes the operands which are not in memory yet, and then the opaque one."""
        for tensor in inputs:
            storage = tensor.untyped_storage()
            self._use(sources := self._read(tensor))
            if storage in self._sources and storage not in self._stored and storage not in self._derived:
                self._derived[storage] = buffer = self._allocate(Size.of([storage.nbytes()]))
                # All that is derived from a new result is written at once, by the kernel that follows it.
                if (newest := max((source.first for source in sources), default=0)) > self._pass_start:
                    buffer.first = min(buffer.first, newest + 1)
        self.kernels.append(Moment(Size()))
        self._use(buffer for tensor in inputs for buffer in self._read(tensor))
        self._stored |= {tensor.untyped_storage(): self._allocate(Size.of([tensor.nbytes])) for tensor in outputs}
        self.kernels.append(moment)

    def end_pass(self, results: list[Tensor]) -> None:
        self.kernel(results, [])
        self._derived.clear()
        self._pass_start = len(self.kernels)

    def live(self, kernel: int) -> Size:
        return Size.total(buffer.size for buffer in self.buffers if buffer.first <= kernel <= buffer.last)


def trace_compiled(forward: Callable[[Tensor], Tensor], like: Tensor, parameters: Iterable[Tensor] = ()) -> Trace:
    """As `trace`. A compiled backward pass returns all of its gradients together."""
    schedule, x = _Schedule(), like.detach().clone().requires_grad_(like.requires_grad)
    schedule.kernel([], [x])
    with torch.enable_grad(), schedule:
        out = forward(x)
        schedule.end_pass([out])
        between = len(schedule.kernels)
        schedule.kernels.append(Moment(Size()))
        if out.requires_grad:
            grad = torch.empty_like(out)
            schedule.kernel([], [grad])
            out.backward(grad)
            schedule.end_pass([leaf.grad for leaf in (x, *parameters) if leaf.grad is not None])
    moments = {moment._replace(live=schedule.live(kernel)) for kernel, moment in enumerate(schedule.kernels)}
    return Trace(peak_candidates(moments), schedule.live(between), schedule.attention)
