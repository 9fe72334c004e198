"""Runs a command on every rank: under torchrun or deepspeed as it is, and otherwise on every local GPU."""

import argparse
import json
import logging
import math
import os
import sys
import time
from importlib import import_module

from trainer.cli import command_parser
from trainer.config import Config, load_config
from trainer.distributed.stopping import SIGNALS, STOPPED_EXIT_CODE, StopRequests
from trainer.errors import UserError
from trainer.resources.environment import configure
from trainer.utils.interpreter import module_command

SHUTDOWN_SECONDS = 3600  # torchrun kills its workers this long after a signal; its own 30 s cuts a save short


def run_on_ranks(command: str, argv: list[str]) -> None:
    """The command's module loads PyTorch, so it is imported last. Its `run` may return an exit code."""
    argv = list(map(_spelled_out, argv, ["", *argv], strict=False)) if command == "eval" else argv
    config = _read_config(command, argv)
    with StopRequests(config) as stops:
        configure(config)
        import torch

        from trainer.distributed.devices import local_device, usable_gpus

        if "RANK" not in os.environ and usable_gpus() > 1 and not stops.reason(-math.inf):
            launch([command, *argv], usable_gpus())
            return

        from trainer.distributed.job import Job

        job = Job(config.parallel.timeout_minutes, stops)
        with job.failing_together():
            job.warn_once(*logging.getLogger("trainer").handlers)  # libraries' `warnings` go there too
            local_device()  # a refusal comes before any download
            code = import_module(f"trainer.cli.{command}").run(config, job, argv)
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
    if code:
        sys.exit(code)


def _spelled_out(word: str, before: str) -> str:
    """`trainer eval RUN` means `trainer eval model.path=RUN`."""
    bare = "=" not in word and not word.startswith(("-", "~")) and not (before.startswith("-") and "=" not in before)
    return f"model.path={json.dumps(word, ensure_ascii=False)}" if bare else word


def _read_config(command: str, argv: list[str]) -> Config:
    parser = command_parser(command)
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # the deepspeed launcher adds it
    arguments = parser.parse_intermixed_args(argv)
    try:
        return load_config(arguments.overrides, arguments.config_dir)
    except UserError:
        if os.environ.get("RANK", "0") == "0":
            raise
        time.sleep(5)  # rank 0 says it once; a launcher would kill it if this rank ended first
        sys.exit(1)


def launch(argv: list[str], ranks: int) -> None:
    """Start `trainer ARGV` on local ranks, and pass on their exit code. They say what went wrong themselves."""
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import parse_args, run

    # The variable form of --shutdown-timeout, which leaves a user's own value alone.
    os.environ.setdefault("PET_SHUTDOWN_TIMEOUT", str(SHUTDOWN_SECONDS))
    os.environ.setdefault("PYTHONUNBUFFERED", "1")
    signals = ",".join([*(number.name for number in SIGNALS), "SIGHUP", "SIGQUIT"])
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", f"--signals-to-handle={signals}"]
    logging.disable(logging.ERROR)
    try:
        run(parse_args([*options, "--no-python", *module_command("trainer", *argv)]))
    except SignalException as stopped:
        sys.exit(STOPPED_EXIT_CODE if stopped.sigval in SIGNALS else 128 + stopped.sigval)
    except ChildFailedError as failure:
        first = failure.get_first_failure()[1]
        if first.exitcode in (1, STOPPED_EXIT_CODE):
            sys.exit(first.exitcode)
        hint = " That is often the system running out of memory." if first.signal_name() == "SIGKILL" else ""
        cause = first.signal_name() if first.exitcode < 0 else f"exit code {first.exitcode}"
        raise UserError(f"Rank {first.local_rank} ended with {cause}.{hint} The same command resumes.") from None
