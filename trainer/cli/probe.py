"""`trainer probe`"""

import json
from typing import TYPE_CHECKING

from trainer.cli.ranks import run_on_ranks
from trainer.config import Config
from trainer.errors import UserError

if TYPE_CHECKING:
    from trainer.distributed.job import Job


def main(argv: list[str]) -> None:
    run_on_ranks("probe", argv, _probe)


def _probe(config: Config, job: "Job") -> None:
    from trainer.cli.probe_checks import probe
    from trainer.resources.hub import model_folder

    model_folder(config)  # before the ranks connect, so that a long download times nothing out
    findings = probe(config, job.connect())
    if job.rank == 0:
        print(json.dumps(findings, indent=2), flush=True)
    if findings["failures"]:
        job.fail(UserError(f"The probe failed: {'; '.join(findings['failures'])}."))
