"""What `auto` stands for."""

from dataclasses import dataclass

from trainer.config import Config
from trainer.distributed import World
from trainer.model.scorer import Scorer


@dataclass(frozen=True)
class Workload:
    """What is known of the data before the first step."""

    longest: int  # tokens in the longest sample
    step_tokens: int | None = None  # in a typical step, over all ranks
    run_tokens: int | None = None  # in the whole run


@dataclass(frozen=True)
class Settings:
    engine: str
    tokens: int  # a micro-batch's budget
    recompute: int  # blocks
    offload_activations: bool


def choose_settings(config: Config, scorer: Scorer, world: World, workload: Workload) -> Settings:
    parallel = config.parallel
    engine = parallel.name
    if engine == "auto":
        sharded = parallel.offload == "all" or (world.size > 1 and config.adapter.name == "none")
        engine = "fsdp" if sharded else "ddp"
    recompute = {"auto": 0, "all": len(scorer.runner.blocks)}.get(str(parallel.recompute), parallel.recompute)
    tokens = max(workload.longest, 2048) if config.packing.tokens == "auto" else config.packing.tokens
    return Settings(engine, tokens, int(recompute), parallel.offload_activations == "on")
