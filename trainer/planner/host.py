"""A rank's host memory: the process, a checkpoint on its way to the disk, and what is offloaded."""

from dataclasses import dataclass
from math import ceil

from torch import nn

from trainer.config import Config
from trainer.planner.cluster import Cluster
from trainer.planner.memory import MemoryModel, Settings
from trainer.planner.workload import Workload
from trainer.utils.gpus import GIB

# Allowed for the interpreter, PyTorch, the GPU libraries and the compiler. A CPU's rank loads far less.
PROCESS = {"cuda": 8 * GIB, "cpu": GIB}


@dataclass(frozen=True)
class Parameter:
    rows: int
    elements: int
    itemsize: int  # for compute
    trained: bool


@dataclass(frozen=True)
class HostMemory:
    """Bytes, at the peak."""

    process: float
    checkpoint: float
    state: float  # offloaded weights, gradients and moments; on a CPU, everything that a GPU would hold
    activations: float

    @property
    def total(self) -> float:
        return sum(vars(self).values())


def parameters_of(scorer: nn.Module) -> list[Parameter]:
    return [Parameter(len(p) if p.ndim else 1, p.numel(), p.itemsize, p.requires_grad) for p in scorer.parameters()]


def pinned(size: float) -> int:
    """What PyTorch's allocator of page-locked memory takes for a buffer: the next power of two."""
    return 1 << (ceil(size) - 1).bit_length() if size else 0


def checkpoint_bytes(config: Config, parameters: list[Parameter]) -> int:
    return (4 + _moment_bytes(config)) * sum(p.elements for p in parameters if p.trained)


def host_memory(model: MemoryModel, parameters: list[Parameter], settings: Settings, workload: Workload) -> HostMemory:
    config, cluster = model.config, model.cluster
    staged = checkpoint_bytes(config, parameters) / cluster.ranks  # each rank copies its share, and writes from there
    if config.optim.name == "adamw8bit":  # whose moments are first decoded on the host
        staged += 8 * sum(p.elements for p in parameters if p.trained) / cluster.shards(settings.engine, config)
    if cluster.device == "cpu":
        return HostMemory(PROCESS["cpu"], staged, model.peak(settings, workload).total, 0)
    block_input = model.load(settings.tokens, workload).tokens * model.anatomy.width * model.anatomy.itemsize
    # The memory trial recomputes every block. Smaller micro-batches leave cached buffers of 1/2, 1/4, ... the size.
    inputs = len(model.anatomy.blocks) * 2 * pinned(block_input) * settings.offload_activations
    return HostMemory(PROCESS["cuda"], staged, _offloaded(config, cluster, parameters, settings.engine), inputs)


def _moment_bytes(config: Config) -> int:
    return 0 if config.optim.name == "sgd" else 8


def _offloaded(config: Config, cluster: Cluster, parameters: list[Parameter], engine: str) -> float:
    """Our own buffers have their exact size. FSDP's and DeepSpeed's are pinned by PyTorch, and so are rounded."""
    offload, shards = config.parallel.offload, cluster.shards(engine, config)
    if offload == "none":
        return 0
    trained = [p for p in parameters if p.trained]
    share, largest = sum(ceil(p.elements / shards) for p in trained), max(p.elements for p in trained)
    moments = _moment_bytes(config) * share
    if engine in ("ddp", "zero2") or (engine in ("fsdp", "hsdp") and offload == "optimizer"):
        return moments

    def rows(p: Parameter) -> int:
        return ceil(p.rows / shards) * p.elements // p.rows

    itemsize = trained[0].itemsize
    if engine in ("fsdp", "hsdp"):  # a master and a gradient for each parameter
        buffers = [size for p in parameters for size in ([4 * rows(p)] * 2 if p.trained else [p.itemsize * rows(p)])]
    elif engine == "zero1":  # flat masters and gradients, compute weights on their way back, and one whole gradient
        buffers = [4 * share, 4 * share, itemsize * share, itemsize * largest]
    else:  # flat masters, the gradients' running sum, and the gradients for the update
        buffers = [4 * share] * 3
        if offload == "all":  # the trained compute weights move to a flat buffer, and their first ones stay cached
            buffers += [itemsize * share, *(p.itemsize * ceil(p.elements / shards) for p in parameters)]
    return moments + sum(map(pinned, buffers))
