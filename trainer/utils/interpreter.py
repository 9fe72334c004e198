"""How Espalier starts another Python process."""

import os
import subprocess
import sys
import threading
from collections.abc import Sequence


def module_command(module: str, *arguments: str, python: Sequence[str] | None = None) -> list[str]:
    """`python -m MODULE`, with -P so that a trainer.py or datasets.py in the working folder shadows nothing."""
    return [*(python or [sys.executable]), "-P", "-m", module, *arguments]


def run_aside(*arguments: str, abandoned: threading.Event, quiet: bool = False) -> int | None:
    """Run `trainer ARGUMENTS` with no GPU; if `quiet`, at low priority. Its exit code, or None if it was abandoned."""
    command, env = module_command("trainer", *arguments), os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    nowhere = subprocess.DEVNULL
    with subprocess.Popen(command, env=env, stdin=nowhere, stdout=nowhere, stderr=nowhere if quiet else None) as child:
        if quiet:
            os.setpriority(os.PRIO_PROCESS, child.pid, 19)
        while child.poll() is None:
            if abandoned.wait(0.1):
                child.kill()
                return None
    return child.returncode
