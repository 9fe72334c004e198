"""`trainer train`"""

from typing import TYPE_CHECKING

from trainer.cli.ranks import run_on_ranks
from trainer.config import Config
from trainer.distributed.stopping import STOPPED_EXIT_CODE

if TYPE_CHECKING:
    from trainer.distributed.job import Job


def main(argv: list[str]) -> None:
    run_on_ranks("train", argv, _train)


def _train(config: Config, job: "Job") -> int:
    from trainer.loop import train

    return 0 if train(config, job) else STOPPED_EXIT_CODE
