"""A save or an export that makes no progress ends the job. One that is only slow does not."""

import importlib
import signal
import time

import pytest

from tests.launching import start_training, train, wait_for
from tests.resume import faults, kit
from tests.resume.faults import at
from trainer.checkpoint import watchdog
from trainer.checkpoint.store import Checkpoint

LIMIT = 3  # seconds
SHORT = [f"parallel.timeout_minutes={LIMIT / 60}", "data.eval_path=null", "train.max_steps=2"]
WRITE = "trainer.checkpoint.state:write_chunks"


def _no_allowance():
    watchdog.EXPORT_START_MINUTES = 0


@pytest.mark.parametrize(
    ("ranks", "fault", "path", "saved"),
    [
        (2, at(WRITE, faults.hang, 2, rank=1), "checkpoint-2", [1]),
        # After an error, the exit waits for the save that has begun.
        (1, faults.both(at(WRITE, faults.hang), at(faults.STEP, faults.crash, 2)), "checkpoint-1", []),
        (2, faults.both(_no_allowance, at("trainer.training.saver:export", faults.hang)), "final", [1, 2]),
    ],
    ids=["one of two", "alone, after an error", "export"],
)
def test_a_stall_ends_every_rank_with_one_message(job, run, ranks, fault, path, saved):
    with start_training([*job, *SHORT, "checkpoint.every_steps=1"], ranks, fault) as training:
        wait_for(lambda: "hanging" in training.output or not training.running)
        wait_for(lambda: not training.running, 5 * LIMIT)
        assert training.wait() == [1] * ranks
    assert training.output.count("error") == training.output.count(f"Writing {run / path} made no progress") == 1
    assert kit.steps_saved(run) == saved
    for step in saved:
        Checkpoint(run / f"checkpoint-{step}").check_weights()


def test_a_frozen_rank_is_not_waited_for(job):
    with start_training([*job, *SHORT], 2, at(WRITE, faults.send(signal.SIGSTOP), rank=0)) as training:
        wait_for(lambda: not training.processes[1].is_alive(), 60)
        assert training.processes[1].exitcode == 1
    assert "made no progress" in training.output


def _slow_disk():
    """Each of a rank's 42 tensors takes a twentieth of the time limit."""
    module = importlib.import_module("torch.distributed.checkpoint.filesystem")
    write = module._write_item

    def slowly(*args, **kwargs):
        time.sleep(LIMIT / 20)
        return write(*args, **kwargs)

    module._write_item = slowly


def test_a_slow_save_is_waited_for(job, run):
    train([*job, *SHORT], 2, at(WRITE, _slow_disk, rank=1))
    assert kit.metrics(run)["resume_write_seconds"][0] > 1.5 * LIMIT
