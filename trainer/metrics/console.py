"""A progress bar on a terminal, and an occasional line in a log file."""

import contextlib
import logging
import math
import sys
import time
from collections import deque
from statistics import fmean

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from trainer.metrics.entries import Entry
from trainer.metrics.findings import Finding
from trainer.metrics.records import StepRecord
from trainer.utils.credentials import redact
from trainer.utils.terminal import printable

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 10


class Console:
    def __init__(self, step: int, total_steps: int) -> None:
        self._total = total_steps
        self._recent: deque[float] = deque(maxlen=20)
        self._first = True
        self._last_line = -math.inf
        self._stack = contextlib.ExitStack()
        self._bar = None
        if sys.stderr.isatty():
            shape = "{n_fmt}/{total_fmt} {bar} {desc}"
            bar = tqdm(initial=step, total=total_steps, bar_format=shape, dynamic_ncols=True, miniters=1)
            self._bar = self._stack.enter_context(bar)
            self._stack.enter_context(logging_redirect_tqdm(list(map(logging.getLogger, ("trainer", "py.warnings")))))

    def step(self, record: StepRecord) -> None:
        self._recent.append(record.seconds)
        left = tqdm.format_interval(fmean(self._recent) * (self._total - record.step))
        if self._first:  # a job's first step compiles and warms up, and says little about the rest
            self._first = False
            self._recent.clear()
        speed = record.tokens / record.seconds if record.seconds else 0
        status = f"loss {record.loss:.4f}  norm {record.grad_norm:.3g}  {speed:,.0f} tokens/s  {left} left"
        if self._bar is not None:
            self._bar.set_description_str(status, refresh=False)
            self._bar.update()
        elif time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES or record.step == self._total:
            self._last_line = time.monotonic()
            log.info("step %d/%d  %s", record.step, self._total, status)

    def evaluation(self, entry: Entry) -> None:
        names = [name for name in ("eval_loss", "eval_ppl", "eval_rewards/accuracies") if name in entry]
        scores = (f"{name} {math.nan if entry[name] is None else entry[name]:.4f}" for name in names)
        log.info("step %d/%d  %s", entry["step"], self._total, "  ".join(scores))

    def finding(self, finding: Finding) -> None:
        rows = f" Rows: {'; '.join(finding['rows'])}." if finding["rows"] else ""
        log.warning("Finding: %s", printable(redact(f"{finding['text']}{rows} {finding['advice']}")))

    def close(self) -> None:
        self._stack.close()
