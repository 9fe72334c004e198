import functools

import pytest

from tests.launching import train
from tests.resume import faults, kit
from trainer.checkpoint.store import find_checkpoint
from trainer.distributed.stopping import STOPPED_EXIT_CODE
from trainer.training import assembly


def _pretend(lacks_bf16):
    assembly.lacks_bf16 = lambda: lacks_bf16


def cpu(lacks_bf16):
    return functools.partial(_pretend, lacks_bf16)


@pytest.mark.parametrize(("lacks_bf16", "expected"), [(True, "fp32"), (False, "bf16")])
def test_it_follows_the_cpu_and_a_resumed_run_keeps_its_own(job, run, lacks_bf16, expected):
    job = [word for word in job if not word.startswith("precision=")]
    output = train(job, 2, faults.both(cpu(lacks_bf16), faults.stop_after(2)), STOPPED_EXIT_CODE)
    assert output.count("the default precision is fp32") == lacks_bf16
    assert f"cpu, {expected}," in train(job, before=cpu(not lacks_bf16))
    assert kit.steps_saved(run)[-1] == 10
    assert find_checkpoint(run).config.precision == expected


def test_a_given_precision_stays(job, run):
    assert "is very slow" in train([*job, "precision=bf16", "train.max_steps=1"], before=cpu(lacks_bf16=True))
    assert find_checkpoint(run).config.precision == "bf16"


def test_a_runs_own_precision_is_checked_against_the_command(job, run):
    train([*job, "train.max_steps=1"])
    job = [word for word in job if not word.startswith("precision=")]
    output = train([*job, "train.max_steps=1", "kernels.attention=torch-varlen"], code=1)
    assert "error: This run's precision is fp32, and kernels.attention=torch-varlen computes in 16 bits" in output


def test_a_foreign_folder_is_refused_before_its_precision_is_read(job, run):
    run.mkdir()
    (run / "finished.json").write_text('{"ok": true}')
    job = [word for word in job if not word.startswith("precision=")]
    assert "finished.json is not from `trainer train`" in train(job, code=1)
