"""The ranks of a job: how they meet, agree and fail together."""

import json
import logging
import math
import os
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from typing import Any, NamedTuple, NoReturn, Self

import torch
import torch.distributed as dist

from trainer.distributed.devices import local_device
from trainer.distributed.rank_warnings import OncePerJob
from trainer.distributed.stopping import STOPPED_EXIT_CODE, StopRequests
from trainer.errors import UserError
from trainer.utils.terminal import for_terminal

POLL_SECONDS = 0.2
LEAVING_SECONDS = 3.0  # how long a rank that ends the job waits for the others to hear of it


def _exit(message: str) -> NoReturn:
    print(for_terminal(message), file=sys.stderr, flush=True)
    os._exit(1)


class Axis(NamedTuple):
    """One dimension of the mesh of ranks, as this rank sees it."""

    rank: int
    size: int
    group: Any = None  # the default group


@dataclass(frozen=True)
class World:
    """All ranks. Work is divided along named axes; `rank` and `size` are for files, logs and agreement."""

    rank: int
    size: int
    device: torch.device
    control: Any = None  # a gloo group, for small objects that should not queue behind device work
    abort: Callable[[str], NoReturn] = _exit  # ends the job with a message, from any thread

    @property
    def data(self) -> Axis:
        """The ranks that take different micro-batches, and whose gradients are summed."""
        return Axis(self.rank, self.size)

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.control)
        return values

    def gather_on_first[T](self, value: T) -> list[T]:
        """For large values: every rank's on rank 0, and none on the others."""
        values = [] if self.rank else [value] * self.size
        if self.size > 1:
            dist.gather_object(value, values or None, 0, self.control)
        return values

    @contextmanager
    def raising_together(self, kind: type[UserError]) -> Iterator[None]:
        """If the block raises that kind of error on any rank, it does on all."""
        failure = None
        try:
            yield
        except kind as error:
            failure = error
        if first := next(filter(None, self.gather(failure)), None):
            raise first

    def aside(self) -> Self:
        """The same ranks, for one thread that writes files. Its gathers cannot cross this one's.

        They wait as long as a slow disk takes, so use them under `ending_on_stall`.
        """
        return self._aside

    @cached_property
    def _aside(self) -> Self:
        return replace(self, control=dist.new_group(backend="gloo", timeout=timedelta(days=1)))

    def synchronize(self) -> None:
        """Wait for this rank's device."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def limit_waiting(group: dist.ProcessGroup, minutes: float) -> None:
    """For a group that a library has made: it gets PyTorch's default time limit, not the default group's."""
    if group is not dist.group.WORLD and dist.get_backend(group) != "fake":  # simulated ranks never wait
        group.set_timeout(timedelta(minutes=minutes))


class Job:
    """The launcher's ranks, before and after they have a process group. With no launcher, one rank."""

    def __init__(self, timeout_minutes: float, stops: StopRequests | None = None) -> None:
        self.timeout, self._stops = timedelta(minutes=timeout_minutes), stops
        self.has_work_to_save = False  # while it has none, a signal ends the job at once
        self._warnings: OncePerJob | None = None
        self._gathers = 0
        for key, alone in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}.items():
            os.environ.setdefault(key, alone)
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        if "LOCAL_SIZE" in os.environ:  # the deepspeed launcher's name for it
            os.environ.setdefault("LOCAL_WORLD_SIZE", os.environ["LOCAL_SIZE"])
        if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) == self.size:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        store = dist.HashStore() if self.size == 1 else next(dist.rendezvous("env://"))[0]
        self.store: Any = dist.PrefixStore(f"espalier/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)

    def meet(self, name: str) -> None:
        """Wait for all ranks, with no time limit: downloads and tokenizing take as long as they take."""
        self.store.add(name, 1)
        while self.store.add(name, 0) < self.size:
            time.sleep(POLL_SECONDS / 4)

    def share[T](self, name: str, value: T) -> T:
        """Rank 0's JSON value, on every rank."""
        if self.rank == 0:
            self.store.set(f"{name}/value", json.dumps(value))
        self.meet(name)
        return json.loads(self.store.get(f"{name}/value"))

    def gather[T](self, value: T) -> list[T]:
        """Every rank's JSON value, on every rank."""
        self._gathers += 1
        keys = [f"gather/{self._gathers}/{rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], json.dumps(value))
        self.meet(f"gather/{self._gathers}")
        return list(map(json.loads, self.store.multi_get(keys)))

    def warn_once(self, handler: logging.Handler) -> None:
        """Within `failing_together`, what several ranks log to their handler is shown by one of them."""
        if self.size > 1:
            self._warnings = OncePerJob(handler, self.store.clone(), self.rank, self.size)
            handler.addFilter(self._warnings)

    def stop_reason(self, seconds_needed: float) -> str | None:
        """This rank's alone."""
        return self._stops.reason(seconds_needed) if self._stops else None

    def fail(self, error: UserError) -> NoReturn:
        """For an error that all ranks found. Rank 0 raises it, and closes its files before the others are ended."""
        if self.rank:
            self.meet("never")
        raise error

    def connect(self) -> World:
        device = local_device()
        if device.type == "cuda":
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
        return World(self.rank, self.size, device, dist.new_group(backend="gloo", timeout=self.timeout), self.abort)

    def abort(self, message: str) -> NoReturn:
        # The store's host may be the rank that has stalled, and the log may be on the disk that has.
        threading.Timer(3 * LEAVING_SECONDS, os._exit, [1]).start()
        self._end(self.store, 1, message)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """An error on one rank ends all ranks, even those inside a collective, with that rank's message only."""
        done = threading.Event()
        store = self.store.clone() if self.size > 1 else self.store
        watcher = threading.Thread(target=self._watch, args=(store, done), daemon=True)
        watcher.start()
        try:
            yield
            self.has_work_to_save = True  # the outcome is settled, whatever signal comes now
            self.meet("finished")
            self._flush_warnings()
            self._leave()
        except Exception as error:
            if self.size == 1:
                raise
            done.set()
            message = f"error: {error}"
            if not isinstance(error, UserError):
                message = f"error on rank {self.rank}:\n{''.join(traceback.format_exception(error)).rstrip()}"
            self._end(self.store, 1, message)
        finally:
            done.set()
            watcher.join()

    def _flush_warnings(self) -> None:
        if self._warnings:
            self._warnings.flush()

    def _leave(self) -> None:
        """Rank 0 may host the store, so it stays until the others have no more to ask."""
        if self.rank == 0:
            self.meet("left")
        else:
            with suppress(dist.DistError):
                self.store.add("left", 1)

    def _watch(self, store: dist.Store, done: threading.Event) -> None:
        while not done.wait(POLL_SECONDS):
            if not self.has_work_to_save and (reason := self.stop_reason(-math.inf)):
                message = f"Stopped with nothing new to save, because {reason}. The same command carries on."
                self._end(store, STOPPED_EXIT_CODE, message)
            try:
                if store.check(["exit_code"]):
                    self._end(store, 1, "")
            except dist.DistError:
                if not done.wait(LEAVING_SECONDS):  # its host is gone, or has just finished
                    os._exit(1)

    def _end(self, store: dist.Store, code: int, message: str) -> NoReturn:
        """The first rank to come here gives its message, and its exit code to all."""
        self._flush_warnings()
        with suppress(dist.DistError):  # the store goes down with its host
            if store.add("endings", 1) == 1:
                print(for_terminal(message), file=sys.stderr, flush=True)
                store.set("exit_code", str(code))
            code = int(store.get("exit_code"))
            store.add("leaving", 1)
            deadline = time.monotonic() + LEAVING_SECONDS
            while store.add("leaving", 0) < self.size and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS / 4)
        os._exit(code)  # an orderly exit would wait for collectives that cannot finish


class Stop:
    """Agrees across ranks whether to save and stop. Once it says so, it keeps saying so."""

    def __init__(self, job: Job, world: World) -> None:
        self._job, self._world = job, world
        self.reason: str | None = None
        self.save_seconds = 0.0  # what stopping would take
        self._gaps = deque([0.0], maxlen=8)  # the time between the last few chances to stop
        self._asked: float | None = None

    def agreed(self) -> bool:
        now = time.monotonic()
        self._gaps.append(now - (self._asked or now))
        self._asked = now
        if not self.reason:
            ours = self._job.stop_reason(max(self._gaps) + self.save_seconds)
            self.reason = next(filter(None, self._world.gather(ours)), None)
        return self.reason is not None
