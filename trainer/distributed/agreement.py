"""Refuses a call that differs between ranks. Each computes a part of one batch, so they must all be given that batch.

Ranks compare a few bytes over the control group, which never waits for a device.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainer.distributed.job import World
from trainer.errors import UserError

ROUNDING = 1e-4  # relative: nodes with other CPUs or thread counts round a custom loss differently
SAME_CALLS = "Every rank must make the same calls in the same order, with the same arguments."
SAME_DATA = (
    "Give every rank the whole batch, which the learner divides: use no DistributedSampler, and seed whatever "
    "shuffles or samples alike on all ranks, as with torch.manual_seed(0)."
)


@dataclass(frozen=True, eq=False)
class Rounded:
    """Stands for a tensor, and equals those that differ from it by rounding."""

    norm: float
    projection: float  # onto one fixed random direction

    @classmethod
    def of(cls, values: Tensor) -> Rounded:
        values = values.detach().cpu().double().flatten().nan_to_num(1e30, 1e30, -1e30)
        direction = torch.rand(len(values), generator=torch.Generator().manual_seed(0), dtype=torch.float64) - 0.5
        return cls(float(values.norm()), float(values @ direction))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Rounded):
            return NotImplemented
        gap = max(abs(self.norm - other.norm), abs(self.projection - other.projection))
        return gap <= ROUNDING * max(self.norm, other.norm)


@contextmanager
def agreeing(world: World, call: str) -> Iterator[dict[str, Any]]:
    """Collective. The block checks this rank's input, and puts what must match into the dictionary.

    All ranks raise if it fails on any, or if they differ in `call` or in an entry. It must hold no collective.
    """
    arguments: dict[str, Any] = {}
    failure = None
    try:
        yield arguments
    except Exception as error:
        failure = error
    reason = failure and (str(failure) if isinstance(failure, UserError) else repr(failure))
    calls, given, reasons = zip(*world.gather((call, arguments, reason)), strict=True)
    if failure and (all(reasons) or not isinstance(failure, UserError)):
        raise failure
    for rank, theirs in enumerate(calls):
        if theirs != calls[0]:
            raise UserError(f"Rank 0 called {calls[0]}, but rank {rank} called {theirs}. {SAME_CALLS}")
    for rank, reason in enumerate(reasons):
        if reason:
            raise UserError(f"{call} failed on rank {rank}, and not on all ranks: {reason} {SAME_CALLS}")
    for rank, theirs in enumerate(given):
        for name, first in given[0].items():
            if theirs[name] != first:
                raise UserError(_difference(call, name, rank, first, theirs[name]))


def agree(world: World, call: str, **arguments: Any) -> None:
    """For a call with no input to check."""
    with agreeing(world, call) as ours:
        ours.update(arguments)


def _difference(call: str, name: str, rank: int, first: Any, theirs: Any) -> str:
    values = "" if isinstance(first, bytes | Rounded) else f" ({first} and {theirs})"
    advice = SAME_DATA if name == "data" else SAME_CALLS
    return f"In {call}, the {name} differs between ranks 0 and {rank}{values}. {advice}"
