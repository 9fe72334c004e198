"""Dropout's random numbers, kept apart from the caller's."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class RandomStream:
    """Dropout takes no generator, so this stream's state replaces that of torch's default ones while a pass runs."""

    def __init__(self, device: torch.device, seed: int) -> None:
        self._defaults = {"cpu": torch.default_generator}
        if device.type == "cuda":
            self._defaults["cuda"] = torch.cuda.default_generators[device.index]
        self.states: dict[str, Tensor]  # by device type
        self.seed(seed)

    def seed(self, seed: int) -> None:
        self.states = {
            kind: torch.Generator(default.device).manual_seed(seed).get_state()
            for kind, default in self._defaults.items()
        }

    @contextmanager
    def drawing(self) -> Iterator[None]:
        callers = self._swap(self.states)
        try:
            yield
        finally:
            self.states = self._swap(callers)

    @contextmanager
    def rewinding(self) -> Iterator[None]:
        """What is drawn within is drawn again afterwards."""
        states = self.states
        try:
            yield
        finally:
            self.states = states

    def _swap(self, states: dict[str, Tensor]) -> dict[str, Tensor]:
        previous = {kind: default.get_state() for kind, default in self._defaults.items()}
        for kind, default in self._defaults.items():
            default.set_state(states[kind])
        return previous
