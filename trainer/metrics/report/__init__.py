"""One self-contained HTML page for one or more runs."""

from trainer.metrics.report.page import write_report

__all__ = ["write_report"]
