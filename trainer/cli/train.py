"""`trainer train`"""

from trainer.config import Config
from trainer.distributed.job import Job
from trainer.distributed.stopping import STOPPED_EXIT_CODE
from trainer.loop import train


def run(config: Config, job: Job, overrides: list[str]) -> int:
    return 0 if train(config, job) else STOPPED_EXIT_CODE
