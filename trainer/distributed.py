"""The ranks of a job: how they meet, agree and fail together."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from trainer.errors import UserError

T = TypeVar("T")
POLL_SECONDS = 0.2


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    control: Any = None  # a gloo group, for small objects that should not queue behind device work

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.control)
        return values

    def synchronize(self) -> None:
        """Wait for this rank's device."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


class Job:
    """The launcher's ranks, before and after they have a process group. With no launcher, one rank."""

    def __init__(self, timeout_minutes: float) -> None:
        self.timeout = timedelta(minutes=timeout_minutes)
        for key, alone in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}.items():
            os.environ.setdefault(key, alone)
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        if int(os.environ.get("LOCAL_WORLD_SIZE", os.environ.get("LOCAL_SIZE", 1))) == self.size:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        store = dist.HashStore() if self.size == 1 else next(dist.rendezvous("env://"))[0]
        self.store: Any = dist.PrefixStore(f"espalier/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)

    def meet(self, name: str) -> None:
        """Wait for all ranks, with no time limit: downloads and tokenizing take as long as they take."""
        self.store.add(name, 1)
        while self.store.add(name, 0) < self.size:
            time.sleep(POLL_SECONDS / 4)

    def connect(self) -> World:
        device = torch.device("cpu")
        if torch.cuda.is_available():
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(device)
        if not dist.is_initialized():
            self.meet("ready")
            backend, bound = ("nccl", device) if device.type == "cuda" else ("gloo", None)
            dist.init_process_group(
                backend,
                store=self.store,
                rank=self.rank,
                world_size=self.size,
                timeout=self.timeout,
                device_id=bound,
            )
        return World(self.rank, self.size, device, dist.new_group(backend="gloo", timeout=self.timeout))

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """An error on one rank ends all ranks, even those inside a collective, with that rank's message only."""
        if self.size == 1:
            yield
            return
        done = threading.Event()
        watcher = threading.Thread(target=self._watch, args=(self.store.clone(), done), daemon=True)
        watcher.start()
        try:
            yield
            self.meet("finished")
        except Exception as error:
            done.set()
            self._report(error)
            os._exit(1)  # an orderly exit would wait for collectives that cannot finish
        finally:
            done.set()
            watcher.join()

    def _report(self, error: Exception) -> None:
        message = f"error: {error}\n"
        if not isinstance(error, UserError):
            message = f"error on rank {self.rank}:\n{''.join(traceback.format_exception(error))}"
        try:
            if self.store.add("failures", 1) == 1:
                print(message, end="", file=sys.stderr, flush=True)
                self.store.set("reported", "")
            self.store.wait(["reported"], timedelta(seconds=10))
        except dist.DistError:
            pass  # the store went down with the rank that failed first

    @staticmethod
    def _watch(store: dist.Store, done: threading.Event) -> None:
        while not done.wait(POLL_SECONDS):
            try:
                if store.check(["reported"]):
                    os._exit(1)
            except dist.DistError:
                if not done.wait(5):  # rank 0 may host the store, and may just have finished
                    os._exit(1)
