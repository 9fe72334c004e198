"""Follows a module's memory through a forward and a backward pass on the meta device, which computes nothing.

The pass has a prime number of tokens, so a tensor's size shows whether it grows with them, and one pass
answers for every budget.
"""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

TOKENS = 100_003
MATMULS = ("mm", "addmm", "bmm", "baddbmm", "_scaled_mm")


class Size(NamedTuple):
    """Bytes, as a function of the token count."""

    fixed: float = 0
    token: float = 0
    pair: float = 0

    @classmethod
    def of(cls, sizes: Iterable[int]) -> Size:
        """Of tensors in a traced pass, from their bytes."""
        return cls.total(cls(fixed=n) if n % TOKENS else cls(token=n // TOKENS) for n in sizes)

    @classmethod
    def total(cls, sizes: Iterable[Size]) -> Size:
        return cls(*map(sum, zip(*sizes, strict=True)))

    def at(self, tokens: int) -> float:
        return self.fixed + tokens * (self.token + tokens * self.pair)


class Moment(NamedTuple):
    live: Size
    gradients: int = 0  # bytes of weight gradients finished by now, which `live` leaves out
    operator: str = ""  # the opaque operator that is running, if one is
    operand: int = 0  # elements in its second argument


@dataclass(frozen=True, eq=False)
class Trace:
    moments: tuple[Moment, ...]  # those that can be the peak
    kept: Size = Size()  # noqa: RUF009  # between the two passes
    attention: Size = Size()  # noqa: RUF009  # attention's output, which a compiled block can keep as it recomputes


def is_opaque(func: Any) -> bool:
    """Whether the compiler calls this operator as it is."""
    return func.namespace == "espalier" or func._opname in MATMULS


def moment_of(func: Any, args: Any) -> Moment:
    """What is running, without what is live."""
    if func.namespace == "espalier":
        return Moment(Size(), operator=func._opname, operand=args[1].numel() if isinstance(args[1], Tensor) else 0)
    return Moment(Size())


class _Meter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.sizes = [0, 0]  # fixed, per token
        self.gradients = 0
        self.moments: set[Moment] = set()
        self._storages: dict[int, Any] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = {id(x.untyped_storage()) for x in args if isinstance(x, Tensor)}
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, Tensor) and id(tensor.untyped_storage()) not in given:
                self._watch(tensor.untyped_storage())
        self.moments.add(moment_of(func, args)._replace(live=Size(*self.sizes), gradients=self.gradients))
        return result

    def _watch(self, storage: torch.UntypedStorage) -> None:
        key, grows = id(storage), storage.nbytes() % TOKENS == 0
        if key in self._storages:
            return
        size = storage.nbytes() // (TOKENS if grows else 1)

        def release(_: Any) -> None:
            self.sizes[grows] -= size
            del self._storages[key]

        self.sizes[grows] += size
        self._storages[key] = weakref.ref(storage, release)

    def finish(self, parameter: Tensor) -> None:
        self.gradients += parameter.nbytes
        parameter.grad = None


def trace(forward: Callable[[Tensor], Tensor], like: Tensor, parameters: Iterable[Tensor] = ()) -> Trace:
    """like: [..., TOKENS, width], the input. It counts for as long as the module holds on to it."""
    meter = _Meter()
    for parameter in parameters:
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(meter.finish)
    with torch.enable_grad(), meter:
        loss = (forward(like.clone()) * 2).sum()  # so that the backward pass starts from a gradient of full size
        kept = Size(*meter.sizes)
        if loss.requires_grad:
            loss.backward()
    return Trace(peak_candidates(meter.moments), kept)


def peak_candidates(moments: set[Moment]) -> tuple[Moment, ...]:
    """Without those that another moment exceeds at every token count."""
    chosen: list[Moment] = []
    for moment in sorted(moments, key=lambda each: (each.live, each.gradients), reverse=True):
        if moment.operator or not any(
            other.live.token >= moment.live.token and other.gradients >= moment.gradients for other in chosen
        ):
            chosen.append(moment)
    return tuple(chosen)
