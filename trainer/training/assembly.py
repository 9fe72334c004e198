"""How every command and the API build a learner."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from trainer.checkpoint.base_model import BaseModel
from trainer.config import Config
from trainer.distributed.devices import lacks_bf16
from trainer.distributed.job import Job, World
from trainer.learner.learner import Learner
from trainer.model.build import open_model
from trainer.planner import Workload
from trainer.training.start import Origin, Start

log = logging.getLogger(__name__)


def default_precision(config: Config) -> Literal["bf16", "fp32", "fp8"]:
    """What a new run computes in."""
    if "precision" in config.model_fields_set or not lacks_bf16():
        return config.precision
    log.info("This CPU has no bf16 instructions, so the default precision is fp32.")
    return "fp32"


class StartedLearner(Learner):
    """Holds the weights of `start`. Those of `later` are for the caller to load.

    All that can be refused is, by `check` too, before a job's ranks connect and any weights load.
    """

    def __init__(
        self,
        config: Config,
        base: BaseModel,
        ranks: Job | World,
        workload: Workload | None,
        start: Origin | None,
        later: Origin | None = None,
        resuming: bool = False,
        check: Callable[[Start], None] | None = None,
    ) -> None:
        self.base, model = base, open_model(config, Path(base.folder), resuming)
        self.start, self.later = (Start(config, base, *model, each) if each else None for each in (start, later))
        if self.start and check:
            check(self.start)
        super().__init__(config, ranks.connect() if isinstance(ranks, Job) else ranks, workload, model)
        if self.start:
            self.start.load(self.engine)
