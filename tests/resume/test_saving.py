"""When checkpoints are written, which stay, and what a fault during a save leaves."""

import functools
import os
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

from bench.soak import soak
from tests.launching import start_training, train, wait_for
from tests.resume import faults, kit
from tests.resume.faults import at, stop_after
from trainer.checkpoint.store import Checkpoint
from trainer.cli import main
from trainer.distributed.stopping import STOPPED_EXIT_CODE as STOPPED

NO_EVAL = "data.eval_path=null"


def test_by_steps(job, run):
    train([*job, NO_EVAL, "checkpoint.every_steps=3", "checkpoint.keep=3"])
    assert kit.steps_saved(run) == [6, 9, 10]
    metrics = kit.metrics(run)
    assert len(metrics["resume_seconds"]) == len(metrics["resume_write_seconds"]) == 4
    assert min(*metrics["resume_seconds"], *metrics["resume_write_seconds"], metrics["backbone_save_seconds"]) > 0


def test_an_earlier_export_in_final_is_not_passed_off_as_the_result(job, run):
    train([*job, NO_EVAL], before=stop_after(3), code=STOPPED)
    main(["export", str(run), str(run / "final")])
    assert "final holds something else" in train([*job, NO_EVAL], code=1)
    assert not (run / "finished.json").exists()


def test_by_minutes(job, run, unbroken):
    train([*job, NO_EVAL, "checkpoint.every_minutes=1e-9", "checkpoint.keep=20"], 2)
    assert kit.steps_saved(run) == list(range(1, 11))
    assert Checkpoint(unbroken() / "checkpoint-10").config.checkpoint.every_minutes == 30


def test_training_goes_on_during_a_write_and_does_not_change_it(job, run, unbroken):
    gate = run / "open"
    held = at("trainer.checkpoint.state:write_chunks", faults.until(gate))
    job = [*job, NO_EVAL, "checkpoint.every_steps=6"]
    with start_training(job, before=held) as ranks:
        wait_for(lambda: "step 10/10" in ranks.output or not ranks.running)
        assert kit.steps_saved(run) == []
        gate.touch()
        assert ranks.wait() == [0]
    expected = unbroken(NO_EVAL, "checkpoint.every_steps=1", "checkpoint.keep=20") / "checkpoint-6"
    torch.testing.assert_close(kit.tensors(run / "checkpoint-6"), kit.tensors(expected), rtol=0, atol=0)


def test_early_stopping_keeps_the_best_and_counts_across_a_resume(job, run, tmp_path):
    # Learning these rows by heart soon makes the others less likely.
    settings = [f"data.path={kit.write_chats(tmp_path / 'two.jsonl', 2)}", "train.epochs=60", "adapter=none"]
    settings += ["optim.lr=0.02", "eval.every_steps=1", "eval.patience=3", "checkpoint.keep=1"]
    train([*job, *settings, f"run.dir={tmp_path / 'whole'}"])
    losses = {entry["step"]: entry["eval_loss"] for entry in kit.history(tmp_path / "whole") if "eval_loss" in entry}
    best = min(losses, key=losses.get)
    assert 0 < best == max(losses) - 3 < 50

    train([*job, *settings], before=stop_after(best + 2), code=STOPPED)
    assert f"lowest at step {best}" in train([*job, *settings])
    kit.assert_identical(run, tmp_path / "whole")
    assert kit.steps_saved(run) == [best, best + 3]
    state = kit.state(run)
    assert (state["best_global_step"], state["best_metric"]) == (best, losses[best])
    assert state["best_model_checkpoint"] == str(run / f"checkpoint-{best}")
    assert "finished already" in train([*job, *settings])


def test_a_snapshot_is_made_even_if_the_job_is_stopped_at_its_step(job, run, unbroken, tmp_path):
    job = [*job, NO_EVAL, "checkpoint.snapshots=[0.3]", "checkpoint.every_steps=1", "checkpoint.keep=1"]
    train(job, before=stop_after(3), code=STOPPED)
    train(job, before=functools.partial(os.chdir, kit.with_shadows(tmp_path)))
    assert kit.steps_saved(run) == [10]
    assert kit.metrics(run)["snapshots"] == [{"step": 3, "path": str(run / "snapshot-3")}]
    expected = kit.tensors(unbroken(NO_EVAL, "checkpoint.every_steps=1", "checkpoint.keep=20") / "checkpoint-3")
    found = load_file(run / "snapshot-3" / "adapter_model.safetensors")
    assert len(found) == 28
    for key, values in found.items():
        name = key.removeprefix("base_model.model.").removesuffix(".weight")
        assert torch.equal(values.flatten(), expected["weights", name])


@pytest.mark.parametrize(
    ("place", "call", "rank", "left"),
    [
        ("torch.distributed.checkpoint.filesystem:_write_item", 84 + 40, 1, [2]),  # inside a rank's file
        ("trainer.checkpoint.store:_write_json", 4, 0, [2]),  # before the manifest
        ("trainer.training.saver:remove", 1, 0, [2, 4]),
        ("trainer.utils.files:shutil.rmtree", 1, 0, [4]),
    ],
)
def test_killed_while_saving_and_keeping_one(job, run, unbroken, place, call, rank, left):
    settings = [NO_EVAL, "parallel=fsdp", "checkpoint.every_steps=2", "checkpoint.keep=1"]
    with start_training([*job, *settings], 2, at(place, faults.send(signal.SIGKILL), call, rank)) as ranks:
        assert ranks.wait()[rank] == -signal.SIGKILL
    assert kit.steps_saved(run) == left

    assert f"at step {left[-1]} of 10" in train([*job, *settings], 2)
    kit.assert_identical(run, unbroken(*settings, ranks=2))
    assert kit.steps_saved(run) == [10]
    assert not list(run.glob(".*.draft"))


def test_a_full_disk(job, run, unbroken):
    job = [*job, "adapter=none", "checkpoint.keep=1"]
    train(job, 1, stop_after(3), STOPPED)
    before = {path: path.read_bytes() for path in (run / "checkpoint-3").iterdir()}

    output = train(job, 2, at(faults.STEP, faults.fill_disk, rank=1), code=1)
    assert output.count(f"error: Cannot write the checkpoint {run / 'checkpoint-4'}: File too large") == 1
    assert "Traceback" not in output
    assert kit.steps_saved(run) == [3]
    assert not list(run.glob(".*.draft"))
    assert all(path.read_bytes() == content for path, content in before.items())
    train(job)
    kit.assert_identical(run, unbroken("adapter=none"))


def test_a_damaged_checkpoint_falls_back_and_is_kept(job, run, unbroken):
    job = [*job, "checkpoint.every_steps=1", "checkpoint.keep=3"]
    train([*job, "parallel=fsdp"], 2, stop_after(7), STOPPED)
    (run / "checkpoint-7" / "state.json").write_text("")
    kit.flip_a_weight(run / "checkpoint-6", "__1_0.distcp")  # only rank 1 reads this

    output = train([*job, "parallel=fsdp"], 2)
    assert "checkpoint-7 is damaged: state.json" in output
    assert "checkpoint-6 is damaged: weights/" in output
    assert "at step 5 of 10" in output
    assert sorted(path.name for path in run.glob("*.damaged")) == ["checkpoint-6.damaged", "checkpoint-7.damaged"]
    kit.assert_identical(run, unbroken("parallel=fsdp", ranks=2))


def test_with_every_checkpoint_damaged_the_run_does_not_start_over(job, run):
    train(job, before=stop_after(3), code=STOPPED)
    kit.flip_a_weight(run / "checkpoint-3")
    assert f"No checkpoint in {run} is sound" in train(job, code=1)
    (run / "checkpoint-3" / "manifest.json").unlink()
    assert f"No checkpoint in {run} is sound" in train(job, before=faults.no_weights, code=1)
    assert kit.steps_saved(run) == [3]


def test_a_failed_export_can_be_run_alone_or_by_the_same_command(job, run, tmp_path, unbroken):
    output = train(job, 2, at("trainer.export.write:write_adapter", faults.crash), code=1)
    assert f"`trainer export {run / 'checkpoint-10'} {run / 'final'}`" in output
    assert not (run / "final").exists()

    main(["export", str(run), str(tmp_path / "alone")])
    assert "at step 10 of 10" in train(job, 2)
    kit.assert_identical(run, unbroken(ranks=2))
    name = "adapter_model.safetensors"
    assert (tmp_path / "alone" / name).read_bytes() == (run / "final" / name).read_bytes()


def test_a_result_outlives_its_checkpoints(job, run, unbroken):
    shutil.copytree(unbroken(), run, ignore=shutil.ignore_patterns("checkpoint-*"))
    assert "finished already" in train(job)
    assert "no checkpoint left to extend" in train([*job, "train.epochs=3", "train.extend=true"], code=1)
    (run / "finished.json").unlink()
    assert "would be overwritten" in train(job, code=1)


def test_a_short_soak(common, tmp_path):
    tally = soak([*common, "train.epochs=3", "parallel=fsdp"], tmp_path, ranks=2, kills=5, seed=0)
    assert tally["kills"] == 5
    assert tally["identical runs"] >= 1
    assert tally["different runs"] == 0
