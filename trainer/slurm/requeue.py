"""How a stopped run gets its next job, and the limits on that."""

import json
import logging
import os
import re
from dataclasses import replace

from trainer.config import Config
from trainer.config.sweep import quoted
from trainer.errors import UserError
from trainer.resources.run_paths import REFERENCE, checkpoint_paths
from trainer.slurm.commands import call, job_fields
from trainer.slurm.script import CHAIN_VARIABLE, MEMORY_VARIABLE, Request
from trainer.utils.files import read_note, write_atomically

log = logging.getLogger(__name__)
PROGRESS_FILE = "slurm_progress.json"
# sbatch's option -> squeue's field
RESOURCES = {
    "job-name": "Name",
    "account": "Account",
    "partition": "Partition",
    "qos": "QOS",
    "time": "TimeLimit",
    "constraint": "Feature",
    "reservation": "Reservation",
}


def carry_on(request: Request, job: str) -> None:
    """Requeue this job or, where that is forbidden, queue another behind it."""
    slurm = request.config.slurm
    if slurm.requeue:
        try:
            log.info("Requeueing the job.")
            call("scontrol", "requeue", job)
            return
        except UserError as refusal:
            log.info("%s", refusal)
    if _place() >= slurm.max_chained_jobs:
        raise UserError(
            f"The run is not finished, but this was the last of its slurm.max_chained_jobs={slurm.max_chained_jobs} "
            "jobs. The same command again resumes it."
        )
    if CHAIN_VARIABLE in os.environ:
        request = replace(request, planned_memory=os.environ.get(MEMORY_VARIABLE))
    else:
        request = Request.load([*request.overrides, *_resources(job)], request.config_dir)
    log.info("Job %s will carry the run on.", request.submit(_place() + 1, after=job))


def check_progress(config: Config) -> None:
    """Refuse to start once too many starts in a row have saved nothing new. A job that the user submits counts anew.

    This is counted at the start, as a job that SLURM kills and requeues has no say at its end.
    """
    path = config.run_dir / PROGRESS_FILE
    step, stalled = max(checkpoint_paths(config.run_dir), default=0), 0
    try:
        scored = sorted(file.stat().st_mtime_ns for file in config.run_dir.glob(REFERENCE.format("*")))
        progress = {"step": step, "reference": scored}
        if (_place() > 1 or int(os.environ.get("SLURM_RESTART_COUNT", 0))) and (before := read_note(path)):
            stalled = before["stalled"] + 1 if progress.items() <= before.items() else 0
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, [json.dumps(progress | {"stalled": stalled})])
    except OSError as error:
        raise UserError(f"Cannot write in {config.run_dir}: {error}. Set run.dir to a folder with room.") from None
    if stalled >= config.slurm.max_stalled_starts:
        raise UserError(
            f"The run is still at step {step} after {stalled} starts in a row, so it is not started again. "
            "Raise the time limit, lower checkpoint.every_minutes or raise slurm.max_stalled_starts, and submit it."
        )


def _place() -> int:
    return int(os.environ.get(CHAIN_VARIABLE, 1))


def _resources(job: str) -> list[str]:
    """Overrides that ask for what this job has, since the flags that were given to sbatch are not kept."""
    *values, gres = job_fields(job, *RESOURCES.values(), "tres-per-node")
    options = dict(zip(RESOURCES, values, strict=True)) | {
        "mem": os.environ.get("SLURM_MEM_PER_NODE"),
        "mem-per-cpu": os.environ.get("SLURM_MEM_PER_CPU"),
        "mem-per-gpu": os.environ.get("SLURM_MEM_PER_GPU"),
        "cpus-per-task": os.environ["SLURM_CPUS_ON_NODE"],
    }
    kind = re.search(r"gpu:([^:=,]+)[:=]\d", gres)
    return [
        f"slurm.nodes={os.environ['SLURM_JOB_NUM_NODES']}",
        f"slurm.gpus_per_node={os.environ.get('SLURM_GPUS_ON_NODE', 0)}",
        f"slurm.gpu_type={quoted(kind[1]) if kind else 'null'}",
        "slurm.memory=null",
        "slurm.requeue=false",
        f"slurm.options=[{','.join(quoted(f'--{name}={value}') for name, value in options.items() if value)}]",
    ]
