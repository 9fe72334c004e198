"""bitsandbytes, imported without a request to the hub."""

import functools
import logging
import sys
from typing import Any


@functools.cache
def bnb_functional() -> Any:
    """On a CPU with bf16 instructions, its import downloads and runs a hub kernel, for a matmul that is not used here.

    It has no switch for that, but goes on without the kernel if the `kernels` package cannot be imported.
    """
    complaints, imported = logging.getLogger("bitsandbytes.backends.cpu.ops"), sys.modules.get("kernels")
    level = complaints.level
    complaints.setLevel(logging.ERROR)
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        import bitsandbytes.functional
    finally:
        complaints.setLevel(level)
        del sys.modules["kernels"]
        if imported:
            sys.modules["kernels"] = imported
    return bitsandbytes.functional
