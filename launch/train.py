"""Entry point for torchrun and deepspeed: `torchrun launch/train.py +exp=qwen9b_cot`."""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    # On several nodes, deepspeed puts the working folder on PYTHONPATH, where a trainer.py would shadow Espalier.
    if (here := Path.cwd()) != Path(__file__).resolve().parent.parent:
        inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        os.environ["PYTHONPATH"] = os.pathsep.join(entry for entry in inherited if Path(entry).resolve() != here)
        sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]

    from trainer.cli import main

    main(["train", *sys.argv[1:]])
