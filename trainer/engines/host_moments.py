"""Optimizer state that lives in host memory, and visits the device one window at a time for its update."""

import math
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from trainer.engines.pieces import Piece
from trainer.engines.pinned import host_zeros

ALIGNMENT = 4  # elements; the fused kernel is vectorized only on 16-byte boundaries
LANES = 2  # one window is copied to the device while the one before it is copied back


def _aligned(length: float) -> int:
    return ALIGNMENT * math.ceil(length / ALIGNMENT)


class HostMoments:
    """One flat buffer for each kind of moment, with the pieces in the order of `masters`."""

    def __init__(self, masters: dict[str, Piece], kinds: int, window: int) -> None:
        self._device = next(iter(masters.values())).values.device
        self._spans, total = {}, 0
        for name, piece in masters.items():
            self._spans[name] = total, total + len(piece.values)
            total += _aligned(len(piece.values))
        self._flat = host_zeros(kinds * total, self._device).view(kinds, total)
        self._window = min(window, _aligned(total / LANES))
        self._runtime = torch.get_device_module(self._device)
        self._lanes = [self._runtime.Stream() for _ in range(LANES)]

    def of(self, name: str) -> Tensor:
        """[kinds, length], a live view."""
        return self._flat[:, slice(*self._spans[name])]

    def update(self, names: list[str], others: list[list[Tensor]], rule: Callable[[list[list[Tensor]]], None]) -> None:
        """Calls `rule([*others, *moments])` on matching parts of the pieces. `others` are lists in `names`' order.

        A window's upload, update and download are queued on one stream, and each stream has its own staging
        buffer. So the only order to keep across streams is at the start and at the end.
        """
        first, last = min(self._spans[name][0] for name in names), max(self._spans[name][1] for name in names)
        windows = defaultdict(list)  # a window's start -> its parts: the piece's number, and their ends in the buffer
        for number, name in enumerate(names):
            start, stop = self._spans[name]
            for low in range(start - (start - first) % self._window, stop, self._window):
                windows[low].append((number, max(start, low), min(stop, low + self._window)))

        staging = torch.empty(LANES, len(self._flat), self._window, device=self._device)
        for lane in self._lanes:
            lane.wait_stream(self._runtime.current_stream())  # for the gradients, and the staging memory's last user
        for turn, (low, parts) in enumerate(windows.items()):
            kept = self._flat[:, low : min(low + self._window, last)]
            visiting = staging[turn % LANES, :, : kept.shape[1]]
            tensors: list[list[Tensor]] = [[] for _ in others]
            for number, start, stop in parts:
                offset = self._spans[names[number]][0]
                for cut, whole in zip(tensors, others, strict=True):
                    cut.append(whole[number][start - offset : stop - offset])
            tensors += [[moment[start - low : stop - low] for _, start, stop in parts] for moment in visiting]
            with self._runtime.stream(self._lanes[turn % LANES]):
                _copy_rows(visiting, kept)
                rule(tensors)
                _copy_rows(kept, visiting)
        # The host reads the moments for a checkpoint, and the staging memory and gradients are about to be freed.
        self._runtime.synchronize()


def _copy_rows(target: Tensor, source: Tensor) -> None:
    """A copy that is not contiguous would pass through pageable memory, and block."""
    for to, row in zip(target, source, strict=True):
        to.copy_(row, non_blocking=True)
