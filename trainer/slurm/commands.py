"""Calls SLURM's own commands."""

import os
import subprocess
from dataclasses import dataclass

from trainer.errors import UserError

REACHING_THE_CLUSTER = ("SLURM_CONF", "SLURM_JWT")


def call(*command: str, text: str | None = None, variables: dict[str, str] | None = None) -> str:
    """A command's output. A refusal is raised with SLURM's own words."""
    # sbatch would hand this job's variables, such as its restart count, on to the next job.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("SLURM_", "SQUEUE_", "SINFO_")) or name.startswith(REACHING_THE_CLUSTER)
    } | (variables or {})
    if command[0] == "squeue":
        environment["SLURM_TIME_FORMAT"] = "%s"
    try:
        done = subprocess.run(command, input=text, env=environment, capture_output=True, text=True)
    except FileNotFoundError:
        raise UserError(f"There is no {command[0]} here. Run this on a login node of a SLURM cluster.") from None
    if done.returncode:
        raise UserError(f"{command[0]} failed: {' '.join(done.stderr.split())}")
    return done.stdout.rstrip("\n")


def job_fields(job: str, *names: str) -> list[str]:
    """Some of squeue's --Format fields, with times in seconds since 1970. A field that is not set is empty."""
    columns = ":\t,".join(names) + ":"
    line = call("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={columns}")
    return ["" if value in ("(null)", "N/A", "NONE", "None") else value for value in line.split("\t")]


@dataclass(frozen=True)
class Status:
    """What SLURM is doing with a job. Pre-emption and `scancel` send the same signal; only this tells them apart."""

    running: bool
    requeued: bool
    preempted: bool
    timed_out: bool

    @classmethod
    def of(cls, job: str) -> Status:
        state, reason, restarts, chosen, end = job_fields(
            job, "State", "Reason", "RestartCnt", "PreemptTime", "EndTime"
        )
        running = state == "RUNNING"
        return cls(
            running=running,
            requeued=int(restarts) > int(os.environ.get("SLURM_RESTART_COUNT", 0)),
            # A job that ends some time into its grace period may have been cancelled by its owner.
            preempted=chosen.isdigit() and (running or (end.isdigit() and int(end) - int(chosen) <= 1)),
            timed_out=reason == "TimeLimit",
        )
