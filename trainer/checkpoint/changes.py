"""Which settings may differ between a run and the command that resumes it."""

import json
from collections.abc import Iterable
from typing import Any

from trainer.config import Config
from trainer.config.compose import flatten

# Any key that is not listed here must stay as it was.
FREE = (
    *("parallel", "packing", "compile", "kernels"),  # speed and memory
    *("checkpoint", "run", "cache", "wandb", "profile", "plan", "slurm"),
    *("train.extend", "train.max_skipped_steps", "eval.every_steps"),
)
BY_CONTENT = ("model.path", "model.revision", "data")  # judged by their digests, so files may move
LENGTH = ("train.epochs", "train.max_steps")
EARLY_STOPPING = ("eval.patience", "eval.threshold")


class Changes:
    def __init__(self, before: Config, now: Config) -> None:
        old, new = (dict(flatten(config.recorded())) for config in (before, now))
        self._pairs = {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}
        self._stops_early = bool(before.eval.patience or now.eval.patience)

    def within(self, *groups: str) -> list[str]:
        return [f"{key} was {_shown(old)} and is now {_shown(new)}" for key, (old, new) in self._matching(groups)]

    def forbidden(self) -> list[str]:
        allowed = dict(self._matching(FREE + BY_CONTENT + LENGTH + EARLY_STOPPING))
        if (moved := self._pairs.get("train.init_from")) and all(moved):  # judged by its digest too
            allowed["train.init_from"] = moved
        return self.within(*(key for key in self._pairs if key not in allowed))

    def of_early_stopping(self) -> list[str]:
        """Patience counts evaluations, so with it their spacing decides where the run ends."""
        return self.within(*EARLY_STOPPING, "eval.every_steps") if self._stops_early else []

    def _matching(self, groups: Iterable[str]) -> list[tuple[str, tuple[Any, Any]]]:
        prefixes = tuple(f"{group}." for group in groups)
        return [(key, pair) for key, pair in self._pairs.items() if f"{key}.".startswith(prefixes)]


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
