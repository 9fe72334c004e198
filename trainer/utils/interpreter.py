"""How Espalier starts another Python process."""

import sys
from collections.abc import Sequence


def module_command(module: str, *arguments: str, python: Sequence[str] | None = None) -> list[str]:
    """`python -m MODULE`, with -P so that a trainer.py or datasets.py in the working folder shadows nothing."""
    return [*(python or [sys.executable]), "-P", "-m", module, *arguments]
