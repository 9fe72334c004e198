"""Users' text and credentials on their way to a terminal."""

import logging
import sys
import warnings

import pytest

from trainer.cli import main
from trainer.errors import UserError
from trainer.utils.terminal import reporting

ESCAPES = "\x1b]0;title\x07\x9b2J\r\u202e"
SPELLED = r"\x1b]0;title\x07\x9b2J\r\u202e"


@pytest.fixture(autouse=True)
def as_in_a_new_process(monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    logging.setLogRecordFactory(logging.LogRecord)
    logging.captureWarnings(False)


def test_log_lines_warnings_errors_and_tracebacks_are_printable_and_masked(capsys, monkeypatch):
    text, library = f"{ESCAPES}\nhttps://me:hunter2@example.com/a", logging.getLogger("some library")
    monkeypatch.setattr(library, "handlers", [logging.StreamHandler()])
    with pytest.raises(SystemExit) as stop, reporting(logging.INFO):
        logging.getLogger("trainer.data").info("%s", text)
        library.warning(text)
        warnings.warn(text, stacklevel=1)
        sys.excepthook(ValueError, ValueError(text), None)
        raise UserError(text)
    shown = capsys.readouterr().err + stop.value.code
    assert shown.count(f"{SPELLED}\nhttps://***(masked)@example.com/a") == 5
    assert shown.replace("\n", "").isprintable() and "hunter2" not in shown


def test_an_unknown_option_is_printable(capsys):
    with pytest.raises(SystemExit):
        main(["inspect", f"--{ESCAPES}"])
    assert f"unrecognized arguments: --{SPELLED}" in capsys.readouterr().err


def test_a_commands_error_is_printable(tmp_path):
    with pytest.raises(SystemExit) as stop:
        main(["report", str(tmp_path / ESCAPES)])
    assert SPELLED in stop.value.code and stop.value.code.isprintable()
