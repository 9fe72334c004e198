"""Examples -> micro-batches, balanced over ranks -> forests."""

from trainer.packing.balance import Cost, Packer
from trainer.packing.forest import Example, Forest, build_forest

__all__ = ["Cost", "Example", "Forest", "Packer", "build_forest"]
