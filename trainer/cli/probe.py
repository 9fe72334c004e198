"""`trainer probe`"""

import json
from typing import TYPE_CHECKING

from trainer.cli.ranks import run_on_ranks
from trainer.config import Config
from trainer.errors import UserError

if TYPE_CHECKING:
    from trainer.distributed import Job


def main(argv: list[str]) -> None:
    run_on_ranks("probe", argv, _probe)


def _probe(config: Config, job: "Job") -> None:
    from trainer.hub import model_folder
    from trainer.probe import probe

    model_folder(config)  # before the ranks connect, so that a long download times nothing out
    findings = probe(config, job.connect())
    if job.rank == 0:
        print(json.dumps(findings, indent=2), flush=True)
    if findings["failures"]:
        job.fail(UserError(f"The probe failed: {'; '.join(findings['failures'])}."))
