"""What a run's folder must not hold, and what it must not lose."""

import os
import shutil

import pytest

from tests.launching import train
from tests.resume import faults
from trainer.config import Config
from trainer.errors import UserError
from trainer.slurm.requeue import check_progress


def test_shell_lines_are_nowhere_in_the_folder(job, run):
    train([*job, "train.max_steps=1", "slurm.setup=['export ANY=opensesame']", "slurm.options=['--export=opensesame']"])
    files = [path for path in run.rglob("*") if path.is_file()]
    assert {"config.yaml", "finished.json", "state.json"} < {path.name for path in files}
    assert not [path for path in files if b"opensesame" in path.read_bytes()]


@pytest.mark.parametrize("name", ["config.yaml", "trainer_state.json"])
def test_another_programs_files_are_left_alone(job, run, name):
    run.mkdir()
    (run / name).write_text("{}")
    assert f"{name} is not from `trainer train`" in train(job, before=faults.no_weights, code=1)
    assert (run / name).read_text() == "{}"


def test_a_run_whose_result_is_gone_is_not_called_finished(job, run, unbroken):
    shutil.copytree(unbroken(), run, ignore=shutil.ignore_patterns("checkpoint-*", "final"))
    assert "checkpoints are gone" in train(job, code=1)


def test_scoring_the_reference_is_progress(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    config = Config(run={"dir": str(tmp_path)}, slurm={"max_stalled_starts": 1})
    (reference := tmp_path / "reference-0.npz").touch()
    for moment in (1, 2):
        os.utime(reference, (moment, moment))
        check_progress(config)
    with pytest.raises(UserError, match="still at step 0"):
        check_progress(config)
