"""Why a run should save and stop before its last step: a signal, or the job's time limit."""

import os
import signal
import time
from types import FrameType
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from trainer.config import Config

STOPPED_EXIT_CODE = os.EX_TEMPFAIL  # 75: saved but not finished, so the same command again resumes
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
ECHO_SECONDS = 1.0  # one Ctrl-C can reach a rank twice: from the terminal, and from its launcher


class StopRequests:
    """Turns signals into a request that the loop reads between steps. Each rank sees only its own."""

    def __init__(self, config: Config) -> None:
        self._margin = config.slurm.margin_seconds
        self._deadline = float(os.environ.get("SLURM_JOB_END_TIME", "inf"))
        self._pid = os.getpid()
        self._received: dict[int, float] = {}  # when each signal first came
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        self._previous = {number: signal.signal(number, self._handle) for number in SIGNALS}
        held = signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)  # a launcher may have held them back until now
        # Such a launcher also repeats SLURM's signals. One that came after the save would make the exit a crash.
        self._previous |= {number: signal.SIG_IGN for number in SIGNALS if number in held}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def reason(self, seconds_needed: float) -> str | None:
        """Why to stop now, given how long it would take to reach the next chance and save there."""
        if self._received:
            return f"{signal.Signals(next(iter(self._received))).name} was received"
        left = self._deadline - time.time()
        if left < seconds_needed + self._margin:
            return f"the job's time limit is {max(left, 0):.0f} s away"
        return None

    def _handle(self, number: int, _: FrameType | None) -> None:
        now = time.monotonic()
        insisted = number == signal.SIGINT and now - self._received.get(number, now) > ECHO_SECONDS
        # A forked worker inherits this handler, but has nothing to save.
        if insisted or os.getpid() != self._pid:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if number == signal.SIGINT and number not in self._received and os.environ.get("RANK", "0") == "0":
            # Not through logging: the handler may have interrupted a write to the same stream.
            os.write(2, b"\nSaving and stopping after this step. Ctrl-C again stops at once.\n")
        self._received.setdefault(number, now)
