"""Runs a command on every rank: under torchrun or deepspeed as it is, and otherwise on every local GPU."""

import argparse
import os
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from trainer.cli import command_parser
from trainer.config import Config, load_config
from trainer.environment import configure
from trainer.errors import UserError

if TYPE_CHECKING:
    from trainer.distributed import Job


def run_on_ranks(command: str, argv: list[str], work: Callable[[Config, "Job"], None]) -> None:
    parser = command_parser(command)
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # the deepspeed launcher adds it
    arguments = parser.parse_intermixed_args(argv)
    try:
        config = load_config(arguments.overrides, arguments.config_dir)
    except UserError:
        if os.environ.get("RANK", "0") == "0":
            raise
        time.sleep(5)  # rank 0 says it once; a launcher would kill it if this rank ended first
        sys.exit(1)
    configure(config)

    import torch

    if "RANK" not in os.environ and torch.cuda.device_count() > 1:
        launch([command, *argv], torch.cuda.device_count())
        return

    from trainer.distributed import Job

    job = Job(config.parallel.timeout_minutes)
    with job.failing_together():
        work(config, job)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def launch(argv: list[str], ranks: int) -> None:
    """Start `trainer ARGV` on local ranks. The failing rank has said what went wrong, so this adds nothing."""
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import parse_args, run

    try:
        run(
            parse_args(
                [
                    "--standalone",
                    "--local-addr=127.0.0.1",
                    f"--nproc-per-node={ranks}",
                    "-m",
                    "trainer",
                    *argv,
                ]
            )
        )
    except ChildFailedError as failure:
        sys.exit(failure.get_first_failure()[1].exitcode)
