"""Things that befall a rank at a chosen moment. `at(...)` is passed as `before`, and takes effect in each rank."""

import functools
import importlib
import os
import resource
import signal
import time

from tests.launching import wait_for

STEP = "trainer.metrics.tracker:Tracker.step"  # call n comes after the job's n-th step
WEIGHTS = "trainer.learner.learner:Learner.__init__"


def at(place, action, call=1, rank=None):
    """Do `action` before that call of the function at `place`, on one rank or on all."""
    return functools.partial(_install, place, action, call, rank)


def both(*faults):
    return functools.partial(_each, faults)


def send(number):
    return functools.partial(_send, number)


def sleep(seconds):
    return functools.partial(time.sleep, seconds)


def until(path):
    return functools.partial(wait_for, path.exists)


def stop_after(steps, number=signal.SIGTERM, rank=None):
    return at(STEP, send(number), steps, rank)


def crash():
    raise RuntimeError("the fault that was planted")


def hang():
    print("hanging", flush=True)
    while True:
        time.sleep(0.01)


def fill_disk():
    """From now on the system refuses to write a file past 50 kB."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


def no_weights():
    """A `before` that fails the job if it comes as far as loading weights."""
    _install(WEIGHTS, crash, 1, None)


def _send(number):
    os.kill(os.getpid(), number)


def _each(faults):
    for fault in faults:
        fault()


def _install(place, action, call, rank):
    if rank not in (None, int(os.environ["RANK"])):
        return
    module, _, path = place.partition(":")
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, importlib.import_module(module))
    original, calls = getattr(owner, name), iter(range(1, 2**62))

    def wrapped(*args, **kwargs):
        if next(calls) == call:
            action()
        return original(*args, **kwargs)

    setattr(owner, name, wrapped)
