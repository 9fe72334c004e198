"""The hardware that a job is planned for, or finds itself on."""

import os
from dataclasses import dataclass, replace

import psutil
import torch

from trainer.config import Config
from trainer.config.plan import PlanConfig, size_in_bytes
from trainer.distributed.job import World
from trainer.utils.gpus import GPUS, Gpu, gpu_by_properties, gpu_by_size

# The share of memory that a plan leaves alone. On a GPU it is for the driver, NCCL and fragmentation;
# a CPU's memory also holds the interpreter, the page cache and other programs.
HEADROOM = {"cuda": 0.08, "cpu": 0.4}
CPU = Gpu("cpu", "", 0, 2e11, 2e10, 2e9)  # rates that only rank one choice against another
# The host memory that a node is taken to have for each GPU. Servers with 8 cards of 80 GB or more have about 2 TiB.
HOST_PER_CARD_BYTE, HOST_PER_GPU = 3.2, 250 * 2**30


def _host_total() -> int:
    """This machine's memory, or the part that SLURM gave the job."""
    total = psutil.virtual_memory().total
    return min(total, int(os.environ.get("SLURM_MEM_PER_NODE", 0)) * 2**20 or total)


@dataclass(frozen=True)
class Cluster:
    gpu: Gpu  # `memory_bytes` is what one rank may use
    ranks: int
    per_node: int

    @classmethod
    def planned(cls, plan: PlanConfig) -> Cluster:
        per_node = min(plan.gpus, plan.gpus_per_node)
        if plan.gpu == "cpu":
            gpu = replace(CPU, memory_bytes=(size_in_bytes(plan.host_memory or "") or _host_total()) // per_node)
        else:
            gpu = GPUS.get(plan.gpu) or gpu_by_size(plan.gpu, size_in_bytes(plan.gpu))
        return cls(gpu, plan.gpus, per_node)

    @classmethod
    def at_hand(cls, world: World) -> Cluster:
        """Collective. Every rank gets the view of the one with the least memory."""
        per_node = int(os.environ.get("LOCAL_WORLD_SIZE", world.size))
        if world.device.type == "cpu":  # the total, so that a resumed run chooses as the first one did
            gpu = replace(CPU, memory_bytes=_host_total() // per_node)
        else:
            free, total = torch.cuda.mem_get_info(world.device)
            ours = free + torch.cuda.memory_reserved(world.device)
            # The headroom covers the driver's own share, but not another program on the card.
            usable = min(total, int(ours / (1 - HEADROOM["cuda"] / 2)))
            gpu = replace(gpu_by_properties(torch.cuda.get_device_properties(world.device)), memory_bytes=usable)
        return min(world.gather(cls(gpu, world.size, per_node)), key=lambda each: each.gpu.memory_bytes)

    @property
    def device(self) -> str:
        return "cpu" if self.gpu.key == "cpu" else "cuda"

    @property
    def limit(self) -> int:
        """The bytes that a rank's peak should stay within."""
        return int(self.gpu.memory_bytes * (1 - HEADROOM[self.device]))

    def host_limit(self, config: Config) -> tuple[int, str | None]:
        """The bytes of host memory that a planned node has, and the key that says so, if one does."""
        if size := size_in_bytes(config.plan.host_memory or ""):
            return size, "plan.host_memory"
        if self.device == "cpu":
            return _host_total(), None
        if size := size_in_bytes(config.slurm.memory or "", bare="m"):
            return size, "slurm.memory"
        return self.per_node * min(int(HOST_PER_CARD_BYTE * self.gpu.memory_bytes), HOST_PER_GPU), None

    def shards(self, engine: str, config: Config) -> int:
        """Over how many ranks an engine spreads what it shards."""
        if engine == "hsdp":
            from trainer.engines.fsdp import shard_size

            return shard_size(engine, config.parallel.shard_size or self.per_node, self.ranks)
        return 1 if engine == "ddp" else self.ranks
