"""What the ranks of a command show, and how long they wait."""

import logging
import time
import warnings

import pytest
import torch
import torch.distributed as dist

from tests.launching import Ranks
from trainer.cli import main, train
from trainer.distributed.job import limit_waiting
from trainer.distributed.rank_warnings import HOLD_SECONDS
from trainer.errors import UserError

log = logging.getLogger("trainer.test")


def command(work):
    train.train = lambda config, job: work(config, job) or True
    main(["train"])


def run(ranks, work):
    with Ranks(ranks, command, work) as job:
        return job.wait(), job.output


def warn(config, job):
    log.info("Progress.")
    log.warning("All have %s.", "this")
    warnings.warn("A library's.", stacklevel=1)
    if job.rank % 2:
        log.warning("Two have this.")
    job.meet("warned")
    if job.rank == 3:
        log.warning("Early, at 100%.")
        time.sleep(2 * HOLD_SECONDS)
        print("Later.", flush=True)
        log.warning("At the very end.")


def test_any_ranks_warning_is_shown_once():
    codes, output = run(4, warn)
    assert codes == [0] * 4, output
    for text in ("Progress.", "All have this.", "UserWarning: A library's.", "Two have this."):
        assert output.count(text) == 1, output
    lines = output.splitlines()
    assert "On ranks 1, 3: Two have this." in lines
    assert (
        lines.index("On rank 3: Early, at 100%.") < lines.index("Later.") < lines.index("On rank 3: At the very end.")
    )


def warn_and_fail(config, job):
    if job.rank == 1:
        log.warning("The cause.")
    job.meet("warned")
    if job.rank == 0:
        raise UserError("The effect.")


def test_a_warning_is_not_lost_when_another_rank_fails():
    codes, output = run(2, warn_and_fail)
    assert codes == [1, 1]
    assert sorted(output.splitlines()) == ["On rank 1: The cause.", "error: The effect."]


def wait_alone(config, job):
    job.connect()
    group = dist.new_group()
    limit_waiting(group, 0.01)
    if job.rank == 0:
        with pytest.raises(RuntimeError, match="600ms"):
            dist.all_reduce(torch.ones(1), group=group)


def test_a_limit_that_is_set_afterwards_ends_a_collective():
    codes, output = run(2, wait_alone)
    assert codes == [0, 0], output
