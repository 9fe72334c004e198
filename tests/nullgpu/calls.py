"""Calls a function in new processes on the stand-in, and brings its results back.

Starting such a process takes seconds, so a test file makes one call in a module-scoped fixture and shares it.
"""

import functools
import pickle
import sys
import tempfile
import traceback
from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tests.launching import Launcher, Rendezvous, wait_for
from tests.nullgpu import environment

PATIENCE_SECONDS = 1200  # cold caches on a busy machine
# As `trainer train` does, it configures the environment before torch is imported.
CHILD = """
import pickle, sys
from pathlib import Path
from trainer.config import Config
from trainer.resources.environment import configure
configure(Config())
function, args = pickle.loads(Path(sys.argv[1]).read_bytes())
Path(sys.argv[2]).write_bytes(pickle.dumps(function(*args)))
import torch.distributed as dist
if dist.is_initialized():  # a group's threads can abort the interpreter as it exits
    dist.destroy_process_group()
"""


def call_on_ranks(ranks: int, function: Callable[..., Any], *args: Any, **machine: Any) -> list[Any]:
    """Each rank's `function(*args)`, in the environment that torchrun would give it, with one card for each.

    The function, arguments and results are pickled. `machine` is passed to `environment`.
    """
    machine.setdefault("count", ranks)
    rendezvous, base = Rendezvous(ranks), environment(**machine)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        request, results = Path(folder, "request"), [Path(folder, str(rank)) for rank in range(ranks)]
        request.write_bytes(pickle.dumps((function, args)))
        jobs = [
            stack.enter_context(Launcher(sys.executable, "-c", CHILD, request, result, env=base | variables))
            for result, variables in zip(results, rendezvous.variables, strict=True)
        ]

        def codes() -> list[int | None]:
            return [job.process.poll() for job in jobs]

        try:
            # The others would wait for a rank that failed.
            wait_for(lambda: any(codes()) or None not in codes(), PATIENCE_SECONDS)
        finally:
            for rank, job in enumerate(jobs):
                print(f"--- rank {rank}\n{job.output}")  # pytest shows it with a failure
        assert codes() == [0] * ranks, "\n".join([f"Exit codes {codes()}", *(job.output[-4000:] for job in jobs)])
        return [pickle.loads(result.read_bytes()) for result in results]


def call(function: Callable[..., Any], *args: Any, **machine: Any) -> Any:
    """`function(*args)` in one process."""
    return call_on_ranks(1, function, *args, **machine)[0]


class Cases:
    """Calls `function(case, *args)` for every case in one launch. An exception fails only that case's tests.

    `cases[case]` is rank 0's result, and `cases.on_ranks(case)` every rank's.
    """

    def __init__(
        self, function: Callable[..., Any], cases: Iterable[Hashable], *args: Any, ranks: int = 1, **machine: Any
    ) -> None:
        self._outcomes = call_on_ranks(ranks, functools.partial(_try_each, function), list(cases), args, **machine)

    def on_ranks(self, case: Hashable) -> list[Any]:
        results, errors = zip(*(outcomes[case] for outcomes in self._outcomes), strict=True)
        assert not any(errors), next(filter(None, errors))
        return list(results)

    def __getitem__(self, case: Hashable) -> Any:
        return self.on_ranks(case)[0]


def _try_each(function: Callable[..., Any], cases: list[Hashable], args: tuple[Any, ...]) -> dict[Hashable, Any]:
    outcomes: dict[Hashable, Any] = {}
    for case in cases:
        try:
            outcomes[case] = function(case, *args), None
        except Exception:
            outcomes[case] = None, traceback.format_exc()
    return outcomes
