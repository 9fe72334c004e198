"""Entry point for torchrun and deepspeed: `torchrun launch/train.py +exp=qwen9b_cot`."""

import sys

from trainer.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
