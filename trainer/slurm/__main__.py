"""`python -m trainer.slurm OVERRIDES`: what launch/train.sbatch and `trainer submit` run as the batch step."""

import logging
import sys

from trainer.cli import command_parser
from trainer.errors import UserError
from trainer.slurm.job import BatchJob
from trainer.slurm.script import Request

logging.basicConfig(level=logging.INFO, format="[%(asctime)s] %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
arguments = command_parser("train").parse_intermixed_args()
try:
    sys.exit(BatchJob(Request.load(arguments.overrides, arguments.config_dir)).run())
except UserError as error:
    sys.exit(f"error: {error}")
