"""`python -m trainer.slurm.node RANKS OVERRIDES`: srun's one task on each node, which starts that node's ranks.

torchrun would hide the ranks' exit codes, and so the difference between a saved stop and a crash.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

from trainer.distributed.stopping import SIGNALS, STOPPED_EXIT_CODE
from trainer.utils.interpreter import module_command

# srun returns the highest of its tasks' codes, so a crash outranks a SIGTERM, which outranks any other stop.
TERMINATED_EXIT_CODE = STOPPED_EXIT_CODE + 1
CRASHED_EXIT_CODE = STOPPED_EXIT_CODE + 2
POLL_SECONDS = 0.1
LAST_WORDS_SECONDS = 10  # after one rank fails, the time that the others get to say why


def main(count: int, arguments: Sequence[str]) -> int:
    # The ranks inherit the block, so a signal waits until they are ready to save instead of killing them.
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    gpus = int(os.environ.get("SLURM_GPUS_ON_NODE", 0))
    if max(gpus, 1) != count:
        _say(f"its GPU count is {gpus}, not {count}. Ask with --gpus-per-node alone, without --gres or --gpus")
        return CRASHED_EXIT_CODE
    command = module_command("trainer", "train", *arguments)
    ranks = [subprocess.Popen(command, env=_environment(local, count)) for local in range(count)]
    try:
        _store = _host_store() if os.environ["SLURM_PROCID"] == "0" else None
        return _supervise(ranks)
    finally:
        for rank in ranks:
            rank.kill()


def _environment(local: int, count: int) -> dict[str, str]:
    node, nodes = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
    threads = {"OMP_NUM_THREADS": str(max(1, int(os.environ["SLURM_CPUS_ON_NODE"]) // count))}
    place = {
        "RANK": node * count + local,
        "WORLD_SIZE": nodes * count,
        "LOCAL_RANK": local,
        "LOCAL_WORLD_SIZE": count,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "PYTHONUNBUFFERED": 1,
    }
    return threads | os.environ | {name: str(value) for name, value in place.items()}


def _host_store() -> Any:
    """Where the ranks meet. It outlives rank 0, and is closed to the network when they meet on loopback."""
    from torch.distributed import TCPStore

    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    listener = socket.create_server((address, port)).detach() if address.startswith("127.") else None
    return TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener)


def _supervise(ranks: Sequence[subprocess.Popen[bytes]]) -> int:
    terminated, patience = False, float("inf")
    while None in (codes := [rank.poll() for rank in ranks]) and time.monotonic() < patience:
        if any(code not in (None, 0, STOPPED_EXIT_CODE) for code in codes):
            patience = min(patience, time.monotonic() + LAST_WORDS_SECONDS)
        if received := signal.sigtimedwait(SIGNALS, POLL_SECONDS):
            terminated |= received.si_signo != signal.SIGUSR1
            for rank in ranks:
                rank.send_signal(signal.SIGTERM if terminated else signal.SIGUSR1)
    for local, code in enumerate(codes):
        if code is not None and code < 0:
            hint = ", as when the job runs out of memory (slurm.memory)" if code == -signal.SIGKILL else ""
            _say(f"local rank {local} was killed by {signal.Signals(-code).name}{hint}")
    if not set(codes) <= {0, STOPPED_EXIT_CODE}:
        return CRASHED_EXIT_CODE
    if not any(codes):
        return 0
    return TERMINATED_EXIT_CODE if terminated else STOPPED_EXIT_CODE


def _say(problem: str) -> None:
    print(f"error on node {os.environ['SLURMD_NODENAME']}: {problem}.", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
