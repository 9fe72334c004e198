"""An ordered map over all cores, which holds only a few items in memory at a time."""

import itertools
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from trainer.errors import UserError

_work: Callable[[Any], Any]  # set in each worker


def map_on_cores[Item, Result](work: Callable[[Item], Result], items: Iterator[Item]) -> Iterator[Result]:
    first = list(itertools.islice(items, len(os.sched_getaffinity(0))))
    if len(first) < 2:
        yield from map(work, itertools.chain(first, items))
        return
    # Forked workers share the loaded tokenizer; spawned ones would each import and load for seconds.
    pool = ProcessPoolExecutor(len(first), multiprocessing.get_context("fork"), _start, (work,))
    pending: deque[Future[Result]] = deque()
    try:
        for item in itertools.chain(first, items):
            pending.append(pool.submit(_run, item))
            if len(pending) > 2 * len(first):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise UserError(
            "A tokenizing process was killed, most likely for its memory. "
            "Give the job more memory, or fewer cores (taskset -c 0-7 trainer prepare ...)."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_die_with_parent, daemon=True).start()


def _die_with_parent() -> None:
    """An orphan would wait for ever, with the cache's lock that it inherited."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _run(item: Any) -> Any:
    return _work(item)
