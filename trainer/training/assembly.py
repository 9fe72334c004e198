"""How every command and the API build a learner."""

import logging
from collections.abc import Callable
from pathlib import Path

from trainer.checkpoint.base_model import BaseModel
from trainer.config import Config
from trainer.config.compose import validate
from trainer.distributed.devices import lacks_bf16
from trainer.distributed.job import Job, World
from trainer.errors import UserError
from trainer.learner.learner import Learner
from trainer.model.build import open_model
from trainer.planner import Workload
from trainer.training.start import Origin, Start

log = logging.getLogger(__name__)


def default_precision() -> str:
    return "fp32" if lacks_bf16() else "bf16"


def settle_precision(config: Config, unless_given: str) -> None:
    if "precision" not in config.model_fields_set:
        try:
            config.precision = validate(config.model_dump() | {"precision": unless_given}).precision
        except UserError as error:
            raise UserError(f"This run's precision is {unless_given}, and {error}") from None
        if unless_given == "fp32" and lacks_bf16():
            log.info("This CPU has no bf16 instructions, so the default precision is fp32.")
    if config.precision != "fp32" and lacks_bf16():
        log.warning("This CPU has no bf16 instructions, so precision=%s is very slow.", config.precision)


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
