"""The batch step: starts the nodes, passes signals on, and decides whether another job carries the run on."""

import logging
import os
import re
import shlex
import signal
import socket
import subprocess
import time

from trainer.distributed.stopping import SIGNALS, STOPPED_EXIT_CODE
from trainer.errors import UserError
from trainer.slurm.commands import Status, call, job_fields
from trainer.slurm.node import POLL_SECONDS, TERMINATED_EXIT_CODE
from trainer.slurm.requeue import carry_on, check_progress
from trainer.slurm.script import CHAIN_VARIABLE, Request
from trainer.utils.interpreter import module_command

log = logging.getLogger(__name__)
STRAGGLER_SECONDS = 120  # once one node has ended, srun kills those that are still there after this long


class BatchJob:
    def __init__(self, request: Request) -> None:
        if "SLURM_JOB_ID" not in os.environ:
            raise UserError("This runs inside a SLURM job. Use `sbatch launch/train.sbatch ...` or `trainer submit`.")
        self.request = request
        self.id = os.environ["SLURM_JOB_ID"]
        self.nodes = int(os.environ["SLURM_JOB_NUM_NODES"])
        self.ranks_per_node = max(1, int(os.environ.get("SLURM_GPUS_ON_NODE", 0)))
        self.signals: list[int] = []

    def run(self) -> int:
        """Train until the run ends or stops. The exit code is 0 only if it ended."""
        for number in SIGNALS:
            signal.signal(number, lambda received, _: self.signals.append(received))
        check_progress(self.request.config)
        log.info(
            "Job %s trains %s on %d ranks (%s).",
            self.id,
            self.request.config.run_dir,
            self.nodes * self.ranks_per_node,
            os.environ["SLURM_JOB_NODELIST"],
        )
        if CHAIN_VARIABLE not in os.environ:
            log.info("Its resources come from sbatch's options. Only `trainer submit` reads slurm.nodes and its like.")
        srun = subprocess.Popen(self._command(), env=os.environ | self._variables())
        seen = 0
        while srun.poll() is None:
            if len(self.signals) > seen:
                seen = len(self.signals)
                if not (status := Status.of(self.id)).running:
                    # SLURM has signalled the ranks too, and may kill this process before they have saved.
                    code = self._conclude(status, TERMINATED_EXIT_CODE)
                    srun.wait()
                    return code
                srun.send_signal(signal.SIGUSR1)  # srun hands this one on; on SIGTERM it would kill the ranks
            time.sleep(POLL_SECONDS)
        return srun.returncode and self._conclude(Status.of(self.id), srun.returncode)

    def _conclude(self, status: Status, code: int) -> int:
        terminated = code == TERMINATED_EXIT_CODE or any(number != signal.SIGUSR1 for number in self.signals)
        if status.requeued:
            log.info("SLURM has requeued the job.")
        elif status.preempted or status.timed_out:
            log.info("The job %s.", "was pre-empted" if status.preempted else "hit its time limit")
            carry_on(self.request, self.id)
        elif terminated or not status.running:
            log.info("The job was cancelled. The same command again resumes the run.")
        elif code == STOPPED_EXIT_CODE or self.signals:
            carry_on(self.request, self.id)
        else:
            raise UserError("Training failed, as shown above, so the job is not requeued.")
        return STOPPED_EXIT_CODE

    def _command(self) -> list[str]:
        slurm = self.request.config.slurm
        cpus = min(map(int, re.findall(r"(?:^|,)(\d+)", os.environ["SLURM_JOB_CPUS_PER_NODE"])))  # as in 16(x2),8
        srun = [
            "srun",
            f"--nodes={self.nodes}",
            f"--ntasks={self.nodes}",
            "--ntasks-per-node=1",
            f"--cpus-per-task={cpus}",
            "--cpu-bind=none",
            "--export=ALL",
            "--kill-on-bad-exit=0",  # a saved stop is not 0 either
            f"--wait={STRAGGLER_SECONDS}",
            *slurm.srun_options,
            *module_command("trainer.slurm.node", str(self.ranks_per_node), python=slurm.python),
            *self.request.arguments,
        ]
        return ["bash", "-ec", "\n".join([*slurm.setup, f"exec {shlex.join(srun)}"]), "slurm.setup"]

    def _variables(self) -> dict[str, str]:
        address = "127.0.0.1"
        if self.nodes > 1:
            first = call("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()[0]
            address = call("sinfo", "--all", "--noheader", "--Node", f"--nodes={first}", "--format=%o").split()[0]
        with socket.socket() as probe:  # the batch step runs on the first node
            probe.bind(("127.0.0.1" if address.startswith("127.") else "", 0))
            variables = {"MASTER_ADDR": address, "MASTER_PORT": str(probe.getsockname()[1])}
        # Older SLURM releases do not set it.
        [end] = job_fields(self.id, "EndTime")
        return variables | ({"SLURM_JOB_END_TIME": end} if end.isdigit() else {})
