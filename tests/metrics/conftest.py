import logging

import pytest

from trainer.metrics.report import page


@pytest.fixture
def no_report(monkeypatch):
    """Drawing takes most of a short run's time, and test_report.py covers it."""
    monkeypatch.setattr(page, "write_report", lambda *_: None)


@pytest.fixture(autouse=True)
def trainer_log(monkeypatch, caplog):
    """The `trainer` command takes over this logger, also when a test runs it in this process."""
    log = logging.getLogger("trainer")
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "propagate", True)
    caplog.set_level(logging.INFO, "trainer")
