"""`python -m trainer.slurm OVERRIDES`: what launch/train.sbatch and `trainer submit` run as the batch step."""

import logging
import sys

from trainer.cli import command_parser
from trainer.cli.terminal import reporting
from trainer.slurm.job import BatchJob
from trainer.slurm.script import Request

with reporting(logging.INFO, "[%(asctime)s] %(message)s"):
    arguments = command_parser("train").parse_intermixed_args()
    sys.exit(BatchJob(Request.load(arguments.overrides, arguments.config_dir)).run())
