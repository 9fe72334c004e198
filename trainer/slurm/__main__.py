"""`python -m trainer.slurm OVERRIDES`: what launch/train.sbatch and `trainer submit` run as the batch step."""

import logging
import sys

from trainer.slurm.job import BatchJob
from trainer.slurm.script import Request
from trainer.utils.terminal import Parser, reporting

with reporting(logging.INFO, "[%(asctime)s] %(message)s"):
    arguments = Parser(prog="trainer train").with_overrides().parse_intermixed_args()
    sys.exit(BatchJob(Request.load(arguments.overrides, arguments.config_dir)).run())
