"""Starts the ranks of a job. `Ranks` forks them from a process that has done the slow imports once."""

import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import psutil
import torch.distributed as dist

from trainer.cli import main

BIN = Path(sys.executable).parent
ENTRY = Path(__file__).parent.parent / "launch" / "train.py"
PATIENCE_SECONDS = 300
PRELOADED = [
    "tests.launching",
    "trainer.loop",
    "trainer.data.build",
    "trainer.engines.deepspeed",
    "trainer.engines.fsdp",
    "trainer.metrics.report.page",
    "transformers.models.llama.modeling_llama",
]
LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE")  # a Learner in the test's own process sets these


def environment() -> dict[str, str]:
    inherited = {key: value for key, value in os.environ.items() if key not in LAUNCHER_VARIABLES}
    path = f"{BIN}{os.pathsep}{os.environ['PATH']}"  # DeepSpeed looks for ninja there
    return inherited | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "PATH": path}


def wait_for(condition: Callable[[], Any], seconds: float = PATIENCE_SECONDS) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("The condition never held.")
        time.sleep(0.002)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Rendezvous:
    """Does torchrun's part: hosts a store on loopback, and gives each rank the variables that lead to it."""

    def __init__(self, count: int) -> None:
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
        shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
        self.variables = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]


class _Output:
    def __init__(self) -> None:
        self._log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115

    @property
    def output(self) -> str:
        """All that was written to stdout and stderr so far."""
        return Path(self._log.name).read_text(errors="replace")

    def kill(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()


class Ranks(_Output):
    """Calls `function(*args)` on each rank, in the environment that torchrun would give it."""

    def __init__(self, count: int, function: Callable[..., Any], *args: Any, env: dict[str, str] | None = None) -> None:
        super().__init__()
        self._rendezvous = Rendezvous(count)
        shared = environment() | (env or {})
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        self.processes = [
            context.Process(target=_rank, args=(shared | variables, self._log.name, function, args))
            for variables in self._rendezvous.variables
        ]
        for process in self.processes:
            process.start()

    @property
    def running(self) -> bool:
        return any(process.is_alive() for process in self.processes)

    def wait(self) -> list[int | None]:
        """The ranks' exit codes."""
        try:
            wait_for(lambda: not self.running)
        except TimeoutError:
            self.kill()
            raise TimeoutError(f"The ranks hang. Their output:\n{self.output}") from None
        return [process.exitcode for process in self.processes]

    def kill(self) -> None:
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()


def _rank(env: dict[str, str], log: str, function: Callable[..., Any], args: Sequence[Any]) -> None:
    import torch

    os.environ.clear()
    os.environ.update(env)
    torch.set_num_threads(1)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    function(*args)


def _train(overrides: Sequence[str], before: Callable[[], None] | None) -> None:
    if before:
        before()
    main(["train", *overrides])


def start_training(
    overrides: Sequence[str], ranks: int = 1, before: Callable[[], None] | None = None, **env: str
) -> Ranks:
    """`trainer train`. Each rank first calls `before`, which must be picklable."""
    return Ranks(ranks, _train, overrides, before, env=env)


def train(
    overrides: Sequence[str], ranks: int = 1, before: Callable[[], None] | None = None, code: int = 0, **env: str
) -> str:
    """Run `trainer train` until all ranks have exited with `code`, and return its output."""
    with start_training(overrides, ranks, before, **env) as job:
        codes = job.wait()
    assert codes == [code] * ranks, f"{codes}\n{job.output}"
    return job.output


class Launcher(_Output):
    """A real launcher, such as `Launcher(BIN / "torchrun", ..., ENTRY, ...)`."""

    def __init__(self, *command: Any, env: dict[str, str] | None = None) -> None:
        super().__init__()
        env = env or environment()
        self.process = subprocess.Popen(list(map(str, command)), env=env, stdout=self._log, stderr=self._log)

    def wait(self) -> int:
        return self.process.wait(PATIENCE_SECONDS)

    def kill(self) -> None:
        if self.process.poll() is None:
            for child in psutil.Process(self.process.pid).children(recursive=True):
                child.kill()
            self.process.kill()
            self.process.wait()
