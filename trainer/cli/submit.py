"""`trainer submit`: checks the settings and that the files are there, and only then queues the job."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from trainer.cli import command_parser
from trainer.cli.slurm_memory import MemoryRequests, is_memory_given
from trainer.config.sweep import expand_sweep
from trainer.errors import UserError
from trainer.resources import environment
from trainer.resources.hub import model_folder
from trainer.slurm.script import Request
from trainer.training.inheritance import preview, run_heritage, with_heritage
from trainer.utils.credentials import holds_credential
from trainer.utils.terminal import printable

log = logging.getLogger(__name__)


def main(argv: list[str]) -> None:
    parser = command_parser("submit")
    parser.add_argument("--print", action="store_true", help="print the batch script, and submit nothing")
    parser.add_argument(
        "-m", "--multirun", action="store_true", help="one job for each value, as in optim.lr=1e-4,2e-4"
    )
    args = parser.parse_intermixed_args(argv)
    runs = expand_sweep(args.overrides, args.config_dir) if args.multirun else [args.overrides]
    requests = [Request.load(overrides, args.config_dir) for overrides in runs]
    if args.print:
        print(*(request.script() for request in _with_memory(requests)), sep="\n", end="")
        for request in requests:
            for name, override in request.withheld.items():
                log.warning("The script holds no credentials. Export %s='%s=...' for it.", name, override.split("=")[0])
            for option in filter(holds_credential, request.options()):
                log.warning("The script holds no credentials. Give sbatch %s=... yourself.", option.split("=")[0])
        return
    for request in requests:
        if request.config.data.path is None:
            raise UserError("data.path is not set, so there is nothing to train on. Give a file, a folder or a hub id.")
        with _own_environment():
            environment.configure(request.config)
            from trainer.data.lookup import check_local  # its libraries read the environment as they are imported

            check_local(with_heritage(request.config, run_heritage(request.config, download=False)))
    for request in list(_with_memory(requests)):
        print(printable(f"Submitted job {request.submit()}: {request.config.run_dir}"), flush=True)


def _with_memory(requests: list[Request]) -> Iterator[Request]:
    memory = MemoryRequests()
    for request in requests:
        if not is_memory_given(request.config):
            with _own_environment():
                environment.configure(request.config)
                config = preview(request.config, download=False)
                try:
                    folder = model_folder(config, weights=False, download=False)
                except UserError as error:  # only with --print, which needs no model
                    log.warning("The script asks for no memory, because the job cannot be planned: %s", error)
                else:
                    request = replace(request, planned_memory=memory.for_job(config, folder))
        yield request


@contextmanager
def _own_environment() -> Iterator[None]:
    """Jobs inherit this process's variables, and should get the user's, not those set for a check."""
    before = os.environ.copy()
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
