"""The `trainer` command. Each command is a module with `main(argv)`, imported only when it runs."""

import argparse
import gc
import importlib
import logging
import os
import sys
from collections.abc import Sequence

from trainer.utils.terminal import Parser, reporting

COMMANDS = {
    "train": "train on every local GPU, or resume the run",
    "inspect": "show what would be trained, with no weights and no GPU",
    "prepare": "download the model and data, and tokenize",
    "plan": "say whether a job fits, and with which settings",
    "submit": "check a job and submit it to SLURM",
    "eval": "score a model or adapter on a data set",
    "probe": "check that training moves the model and that its export reloads",
    "export": "write an adapter or a model from a checkpoint",
    "report": "draw one or more runs as an HTML page",
}
ON_RANKS = ("train", "eval", "probe")  # these have `run(config, job, overrides)` in place of `main`


def command_parser(command: str, overrides: bool = True) -> argparse.ArgumentParser:
    """A command's argument parser. Read it with `parse_intermixed_args`, so that flags can stand anywhere."""
    parser = Parser(prog=f"trainer {command}", description=COMMANDS[command])
    return parser.with_overrides() if overrides else parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(
        prog="trainer",
        usage="trainer COMMAND [ARGUMENTS]",
        description="Espalier fine-tunes language models. `trainer COMMAND --help` describes a command.",
        epilog="commands:\n" + "\n".join(f"  {name:<9}{text}" for name, text in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, help=argparse.SUPPRESS)
    argv = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    command = parser.parse_args(argv[:1]).command

    # Full collections would walk PyTorch's objects again and again as it is imported.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)

    with reporting(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.WARNING):
        if command in ON_RANKS:
            importlib.import_module("trainer.cli.ranks").run_on_ranks(command, argv[1:])
        else:
            importlib.import_module(f"trainer.cli.{command}").main(argv[1:])
