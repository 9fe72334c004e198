"""Users' text on a terminal: a command's output, and its log lines, warnings and errors, those of libraries too."""

import argparse
import logging
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn, Self

from trainer.errors import UserError
from trainer.utils.credentials import masked_text


class Parser(argparse.ArgumentParser):
    def with_overrides(self) -> Self:
        self.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides, e.g. +exp=demo")
        self.add_argument("--config-dir", help="a folder of your own configs, such as exp/mine.yaml")
        return self

    def error(self, message: str) -> NoReturn:
        super().error(for_terminal(message))


class _Record(logging.LogRecord):
    def getMessage(self) -> str:
        return for_terminal(super().getMessage())


@contextmanager
def reporting(level: int, log_format: str = "%(message)s") -> Iterator[None]:
    """Around a whole command: it takes over the process's logging."""
    logging.setLogRecordFactory(_Record)
    logging.captureWarnings(True)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(log_format, "%Y-%m-%d %H:%M:%S"))
    for log in map(logging.getLogger, ("trainer", "py.warnings")):
        log.handlers, log.propagate = [handler], False
        log.setLevel(level)
    sys.excepthook = lambda *error: print(for_terminal("".join(traceback.format_exception(*error))), file=sys.stderr)
    try:
        yield
    except UserError as error:
        sys.exit(for_terminal(f"error: {error}"))


def printable(text: str) -> str:
    """The text with control characters spelled out, so that none acts on the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def for_terminal(message: str) -> str:
    """A message of any number of lines, printable and with its credentials masked."""
    return "\n".join(map(printable, masked_text(message).split("\n")))


def show(*lines: str) -> None:
    """A command's output, where it is not JSON."""
    print(for_terminal("\n".join(lines)), flush=True)
