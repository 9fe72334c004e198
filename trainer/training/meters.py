"""Measurements taken on each rank: memory peaks and profiler traces."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.profiler import ProfilerActivity, profile

from trainer.config import Config

log = logging.getLogger(__name__)


class MemoryMeter:
    """Peak sizes between one reading and the next. It reads counters only, so the device never waits."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.read()

    def read(self) -> dict[str, Any]:
        """The four size fields of `RankStats`."""
        sizes = {"host_rss": _host_peak(), "allocated": None, "active": None, "reserved": None}
        if self._device.type == "cuda":
            stats = torch.cuda.memory_stats_as_nested_dict(self._device)
            torch.cuda.reset_peak_memory_stats(self._device)
            for name in ("allocated", "active", "reserved"):
                sizes[name] = stats[f"{name}_bytes"]["all"]["peak"] if stats else 0
        return sizes


def _host_peak() -> int:
    """The kernel's high-water mark, which this resets. Where there is none to reset, the present size."""
    with contextlib.suppress(OSError):
        if mark := re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes()):
            Path("/proc/self/clear_refs").write_bytes(b"5")
            return int(mark[1]) * 1024
    return psutil.Process().memory_info().rss


@contextlib.contextmanager
def profiled(config: Config, step: int, device: torch.device) -> Iterator[None]:
    """Writes this rank's trace of the enclosed work if `step` is in `profile.steps`."""
    rank = int(os.environ.get("RANK", "0"))
    if step not in config.profile.steps or rank not in config.profile.ranks:
        yield
        return
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if device.type == "cuda" else [])]
    with profile(activities=activities, acc_events=True) as profiler:
        yield
    path = config.run_dir / "profile" / f"step-{step}-rank{rank}.json.gz"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        profiler.export_chrome_trace(str(path))
    except OSError as error:
        log.error("Could not write the trace %s: %s", path, error)
    else:
        log.info("Wrote the trace %s", path)
