"""Where weights, gradients and optimizer state live, behind one interface."""

from trainer.engines.base import Engine, Setup
from trainer.engines.pieces import Piece

__all__ = ["Engine", "Piece", "Setup", "build_engine"]


def build_engine(setup: Setup) -> Engine:
    """Place the scorer's weights. Each engine's library is imported only when it is used."""
    if setup.name == "ddp":
        from trainer.engines.replicated import ReplicatedEngine

        return ReplicatedEngine(setup)
    if setup.name in ("fsdp", "hsdp"):
        from trainer.engines.fsdp import FsdpEngine

        return FsdpEngine(setup)
    from trainer.engines.deepspeed import ZeroEngine

    return ZeroEngine(setup)
