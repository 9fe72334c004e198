"""A stand-in GPU that computes nothing, under the real CUDA build of torch. See docs/testing.md.

Importing this package does not import torch. `calls` and `weightless` do, so they are imported by name.
"""

from tests.nullgpu.counting import Counts, counts, measure
from tests.nullgpu.install import Unavailable
from tests.nullgpu.machine import CARDS, environment

__all__ = ["CARDS", "Counts", "Unavailable", "counts", "environment", "measure"]
