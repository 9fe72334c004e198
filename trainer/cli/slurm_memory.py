"""How much host memory `trainer submit` asks for, where the user has not said."""

import logging
import os
import re
from contextlib import suppress
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING

from trainer.config import Config
from trainer.errors import UserError
from trainer.slurm.commands import call
from trainer.utils.gpus import GIB, GPUS

if TYPE_CHECKING:
    from trainer.planner.report import Planner

log = logging.getLogger(__name__)

MARGIN = 1.1  # for the allocators' slack, and for pages of a checkpoint that are not on the disk yet
NODE_PROCESSES = 4 * GIB  # the launcher, tokenizer workers and a snapshot's export
MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
MEMORY_VARIABLES = ("SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU")


def is_memory_given(config: Config) -> bool:
    options = any(name in _options(config) for name in MEMORY_OPTIONS)
    return bool(config.slurm.memory) or options or any(name in os.environ for name in MEMORY_VARIABLES)


class MemoryRequests:
    """Plans the jobs of one submission. Those of a sweep share the model's trace."""

    def __init__(self) -> None:
        self._planners: dict[Path, Planner] = {}

    def for_job(self, config: Config, folder: Path) -> str | None:
        """sbatch's --mem. The data is not read: every sample is taken to be `data.max_length` long."""
        from trainer.planner import Workload
        from trainer.planner.cluster import HEADROOM
        from trainer.planner.report import Planner

        planner = self._planners.setdefault(folder, Planner(folder))
        job = planner.fit(_as_allocated(config), Workload(config.data.max_length))
        cluster, host = job.model.cluster, job.host
        # On a CPU, the job plans again within the memory that it was given, and should come to the same settings.
        rank = max(host.total, job.memory.total / (1 - HEADROOM["cpu"])) if cluster.device == "cpu" else host.total
        wanted = ceil((rank * cluster.per_node * MARGIN + NODE_PROCESSES) / GIB)
        largest = _largest_node(config)
        if largest is None or wanted * GIB <= largest:
            return f"{wanted}G"
        if largest < GIB:  # a cluster that does not count memory lists 1 MiB, and would refuse any request
            return None
        # The rest is an allowance, or depends on the data.
        certain = cluster.per_node * (host.checkpoint + host.state * (cluster.device == "cuda"))
        short = f"{wanted} GiB of host memory a node, and the largest node has {largest / GIB:.0f} GiB"
        if certain > largest:
            raise UserError(
                f"The job needs about {short}. Use more nodes or less offloading; `trainer plan` with "
                f"plan.host_memory={largest // GIB}GB says what would fit. To submit it anyway, set slurm.memory."
            )
        log.warning("The job may need %s. It asks for all of a node's memory; slurm.memory overrides that.", short)
        return "0"


def _options(config: Config) -> dict[str, str]:
    return {name: value for name, _, value in (option[2:].partition("=") for option in config.slurm.options)}


def _as_allocated(config: Config) -> Config:
    """With `plan.*` set to what the job asks SLURM for. `slurm.options` outrank the keys, here as there."""
    slurm, options = config.slurm, _options(config)
    count = re.match(r"\d+", options.get("nodes", ""))  # of a range, the least
    nodes, kind, gpus = int(count[0]) if count else slurm.nodes, slurm.gpu_type, slurm.gpus_per_node
    asked = f"gpu:{options['gpus-per-node']}" if "gpus-per-node" in options else options.get("gres", "")
    if found := re.search(r"(?:^|,)gpu(?::(?!\d+(?:,|$))([^:,]+))?(?::(\d+))?(?:,|$)", asked):
        kind, gpus = found[1], int(found[2] or 1)
    card = _card(kind or "") or config.plan.gpu if gpus else "cpu"
    plan = {"gpu": card, "gpus": nodes * max(gpus, 1), "gpus_per_node": max(gpus, 1)}
    return config.model_copy(update={"plan": config.plan.model_copy(update=plan)})


def _card(kind: str) -> str | None:
    """The table's card for a cluster's own name, such as `nvidia_a100_80gb`. If in doubt, the smallest."""
    words = set(re.split(r"[\W_]+", re.sub(r"(?<=\d)gb?(?![a-z\d])", "", kind.lower())))
    matches = [key for key in GPUS if key.split("-")[0] in words]
    return min(matches, key=lambda key: (-len(words & set(key.split("-"))), GPUS[key].memory_bytes), default=None)


def _largest_node(config: Config) -> int | None:
    """Bytes, in the job's partition if it names one. None where SLURM does not say."""
    partition = _options(config).get("partition") or config.slurm.partition or os.environ.get("SBATCH_PARTITION")
    with suppress(UserError):
        sizes = call(
            "sinfo", "--noheader", "--Node", "--format=%m", f"--partition={partition}" if partition else "--all"
        )
        return max((int(size) * 2**20 for size in re.findall(r"\d+", sizes)), default=None)
    return None
